"""Raises the most sensitive layers to 8 bits or to float, until a loss budget holds or a size budget is spent."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from ..checkpoints import encoding
from ..checkpoints.assemble import assemble
from ..checkpoints.manifest import Manifest
from ..checkpoints.source import Source
from ..checkpoints.stored import Stored
from ..errors import BudgetError
from ..numerics.rounding import round_to_nearest
from ..numerics.weight import WeightFormat
from ..recipe import Recipe
from . import fidelity
from .data import Data
from .parts import Parts
from .reference import reference
from .solving import FLOAT_COPY

_log = logging.getLogger(__name__)
_AIM = 0.8  # of the budget, since the verdict comes from other data than the search
_HEADER_BYTES = 80  # of a tensor's entry in a file, besides its name
_NOISE_AT_8_BITS = 1 / 64  # of the noise at 4 bits, allowing for per-channel scales and rounded activations


@dataclass(frozen=True)
class Step:
    layer: str
    to_float: bool
    added_bytes: int


@dataclass
class Attempt:
    manifest: Manifest
    tensors: dict[str, Stored]


def _file_bytes(tensors: dict[str, Stored]) -> int:
    return sum(stored.read().nbytes + len(name) + _HEADER_BYTES for name, stored in tensors.items())


def _ranked_steps(manifest: Manifest, parts: Parts) -> list[Step]:
    """Most error removed per byte first. Embeddings and heads have no measured sensitivity, and come last."""
    scored = []
    for name, spec in manifest.layers.items():
        if spec.tied_to:
            continue
        harm, wide = parts.findings.sensitivities.get(name, 0.0), replace(spec, format=WeightFormat(8))
        to_float = parts.tensors[encoding.weight_name(name) + FLOAT_COPY].read().nbytes - wide.stored_bytes
        gain = np.inf
        if spec.format.bits == 4:
            added = wide.stored_bytes - spec.stored_bytes
            gain, harm = harm / max(added, 1), harm * _NOISE_AT_8_BITS
            scored.append((gain, Step(name, False, added)))
        scored.append((min(gain, harm / max(to_float, 1)), Step(name, True, to_float)))
    return [step for _, step in sorted(scored, key=lambda each: -each[0])]


def _within(steps: list[Step], room: float) -> list[Step]:
    taken, refused = [], set()
    for step in steps:
        if step.added_bytes <= room and step.layer not in refused:
            taken.append(step)
            room -= step.added_bytes
        else:
            refused.add(step.layer)
    return taken


def _attempt(manifest: Manifest, parts: Parts, steps: list[Step]) -> Attempt:
    manifest = manifest.model_copy(deep=True)
    tensors = {name: stored for name, stored in parts.tensors.items() if not name.endswith(FLOAT_COPY)}
    for layer, to_float in {step.layer: step.to_float for step in steps}.items():
        weight, spec = encoding.weight_name(layer), manifest.layers[layer]
        exact, sharers = (
            parts.tensors[weight + FLOAT_COPY],
            [name for name, each in manifest.layers.items() if layer in (name, each.tied_to)],
        )
        for suffix in (encoding.SCALES, encoding.ZERO_POINTS):
            tensors.pop(weight + suffix, None)
        manifest.errors.pop(layer, None)
        for name in sharers:
            if to_float:
                del manifest.layers[name]
                manifest.float_layers[name] = "raised to float for the budget"
                tensors.pop(encoding.input_step_name(name), None)
            else:
                manifest.layers[name] = replace(manifest.layers[name], format=WeightFormat(8))
        if to_float:
            tensors[weight] = exact
        else:
            values = exact.read().astype(np.float32)
            rounded = round_to_nearest(values.T if spec.transposed else values, WeightFormat(8))
            tensors |= {
                name: Stored(array.shape, array.view)
                for name, array in encoding.encode(layer, manifest.layers[layer], rounded).items()
            }
    return Attempt(manifest, tensors)


def spend(
    source: Source,
    recipe: Recipe,
    manifest: Manifest,
    parts: Parts,
    data: Data,
    fresh_model: Callable[[], paddle.nn.Layer],
    scratch: Path | None,
) -> tuple[Attempt, dict[str, Any]]:
    """The attempt to keep and its verdict. Raises BudgetError if the budget cannot hold."""
    smallest = _file_bytes(_attempt(manifest, parts, []).tensors)
    float_bytes = (
        source.files.weight_bytes if source.files else sum(4 * each.size for each in source.model.parameters())
    )
    limit = recipe.max_size if recipe.max_size is not None else float_bytes
    # The result stays smaller than its source, and keeps at least one quantized layer.
    steps = _within(_ranked_steps(manifest, parts)[:-1], min(limit, float_bytes) - smallest)

    def measure(count: int, exact: Any, description: str) -> dict[str, Any]:
        attempt = _attempt(manifest, parts, steps[:count])
        figures = fidelity.measure(assemble(fresh_model(), attempt.manifest, attempt.tensors), exact, description)
        _log.info("With %d layers raised, the drop is %.3f %s.", count, figures["drop"], figures["drop_unit"])
        return figures

    count, judged = len(steps), None
    if recipe.max_drop is not None:
        aim = _AIM * recipe.max_drop
        with reference(source, data.search, recipe.memory_budget, scratch) as exact:
            count = _fewest(count, lambda count: _pessimistic(measure(count, exact, f"Trying {count} raises")) <= aim)
        with reference(source, data.evaluation, recipe.memory_budget, scratch) as exact:
            judged = measure(count, exact, "Judging on held-out data")
    attempt = _attempt(manifest, parts, steps[:count])
    size = _file_bytes(attempt.tensors)
    raised = {step.layer: "float" if step.to_float else "8 bits" for step in steps[:count]}
    failure = None
    if recipe.max_size is not None and size > recipe.max_size:
        failure = (
            f"The smallest result takes {size / 1e6:.2f} MB, over --max-size {recipe.max_size / 1e6:.2f} MB. "
            "Allow more, or use w4a16 with a larger group size."
        )
    elif judged and round(judged["drop"], 9) > recipe.max_drop:
        failure = (
            f"The best attempt ({size / 1e6:.1f} MB, {len(raised)} layers raised) loses {judged['drop']:.3g} "
            f"{judged['drop_unit']}, over --max-drop {recipe.max_drop:g}. "
            "Loosen the budget, or calibrate on data more like the evaluation data."
        )
    verdict = {
        "max_drop": recipe.max_drop,
        "max_size": recipe.max_size and int(recipe.max_size),
        "met": not failure,
        "raised": raised,
        "drop": judged and judged["drop"],
    }
    if failure:
        raise BudgetError(
            failure,
            {
                "recipe": manifest.recipe,
                "size": {"bytes": size, "float_bytes": float_bytes, "ratio": size / float_bytes},
                "fidelity": judged,
                "budget": verdict,
            },
        )
    return attempt, verdict


def _pessimistic(figures: dict[str, Any]) -> float:
    """On few samples a drop is often lucky. KL is steadier, and is the expected rise of the log-perplexity."""
    if figures["task"] == "language model":
        return max(figures["drop"], 100 * float(np.expm1(figures["kl"])))
    return max(figures["drop"], 100 * (1 - figures.get("agreement", 1)))


def _fewest(most: int, holds: Callable[[int], bool]) -> int:
    """The fewest steps that hold, to within a sixteenth; all of them if nothing does."""
    if not most or holds(0):
        return 0
    low, high = 0, most
    while high - low > max(1, high // 16):
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
