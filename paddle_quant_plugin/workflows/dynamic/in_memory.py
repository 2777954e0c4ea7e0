"""The sequence without a folder, for `quantize` and `from_pretrained(quantize=...)`: it builds where it would write."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle.nn import Layer
from paddle.nn.utils.weight_norm_hook import WeightNorm, remove_weight_norm

from ...checkpoints.contents import Contents
from ...evaluation.fidelity import measure
from ...evaluation.report import Size
from ...nn.state import state_of
from ...nn.tensors import move
from ...recipe import Recipe, has_budget, needs_calibration, recipe_of_call
from ...runtime.disks import scratch_folder
from ...runtime.ranks import Ranks
from ...runtime.threads import computing
from ..backend import Promoted
from ..budget import judge, spend_budget
from ..data import Data, choose_data
from .backend import DynamicBackend, without_data
from .building import build, built_for_caller
from .origin import LiveOrigin, Origin, float32_model
from .plan import warn_of_float_layers
from .result import dynamic_facts
from .solution import DynamicSolution

_log = logging.getLogger(__name__)


def quantize(
    layer: Layer,
    scheme: str | Mapping[str, Any] | Recipe = "w8a8",
    calib: Any = None,
    *,
    tokenizer: Any = None,
    inplace: bool = False,
    **options: Any,
) -> Layer:
    """Returns a model whose linear layers, embeddings and convolutions hold integer weights, in eval mode.

    Args:
        layer: Any dynamic model.
        scheme: The name of a scheme, such as "w4a16", or a whole recipe as a dict or a `Recipe`.
        calib: An iterable of the model's input batches, each an array, a tuple or a dict. A text model also takes
            texts, token ids or a path. Without it, weights are rounded to nearest.
        tokenizer: The model's own, if `calib` or `eval` holds text.
        inplace: Changes `layer` itself, which saves a copy of it.
        **options: Further fields of `Recipe`.

    Raises:
        QuantizationError: The model, the recipe or the data is unfit.
        BudgetError: `max_drop` or `max_size` cannot be met.
    """
    recipe = recipe_of_call(scheme, calib, options)
    model = float32_model(layer, inplace)
    _fold_weight_norms(model)
    model.eval()
    move(model, "cpu")
    quantized = quantize_in_memory(LiveOrigin(model, tokenizer), recipe)
    state_of(quantized).keep_tokenizer(tokenizer)
    return quantized


def _fold_weight_norms(model: Layer) -> None:
    """Only training needs a weight's direction and length apart."""
    for layer in model.sublayers(include_self=True):
        for hook in list(layer._forward_pre_hooks.values()):
            if isinstance(hook, WeightNorm):
                remove_weight_norm(layer, hook.name)


def quantize_in_memory(origin: Origin, recipe: Recipe) -> Layer:
    if recipe.eval is not None and recipe.max_drop is None:
        _log.warning("`eval` goes unused without `max_drop`. For a report on that data, use the command.")
    return built_for_caller(lambda: _quantized_model(origin, without_data(recipe)))


def _quantized_model(origin: Origin, recipe: Recipe) -> Layer:
    with computing(), scratch_folder() as scratch:
        backend = DynamicBackend(origin, recipe, scratch, needs_tokenizer=needs_calibration(recipe))
        contents = solve_in_memory(backend, scratch)
        model = build(backend.float_model.model, contents, origin.companions)
    for note in contents.manifest.notes:
        _log.warning(note)
    warn_of_float_layers(contents.manifest)
    return model


def solve_in_memory(backend: DynamicBackend, scratch: Path) -> Contents:
    """The tensors may lie in `scratch`."""
    backend.plan()
    recipe = backend.recipe
    data = choose_data(backend.reader(), verify=False) if needs_calibration(recipe) else Data()
    # A budget keeps a float copy of each layer, so its parts go to disk.
    solution = backend.solve_into(scratch / "parts" if has_budget(recipe) else None, data, Ranks(), scratch)
    if has_budget(recipe):
        _judge(backend, solution, spend_budget(solution, recipe, data), data)
    return solution.contents


def _judge(backend: DynamicBackend, solution: DynamicSolution, promoted: Promoted, data: Data) -> None:
    """On a trial, so that a budget that fails leaves the caller's model as it was."""
    size = Size.of(solution.contents.file_bytes(), backend.origin.weight_bytes)
    report = dynamic_facts(solution.contents.manifest, size)
    measured = None
    if data.evaluation:
        with contextlib.closing(solution.reference(data.evaluation)) as reference:
            measured = measure(reference, solution.trial(), "Judging on held-out data")
        report.fidelity = measured.fidelity
    judge(report, backend.recipe, promoted, measured, data)
