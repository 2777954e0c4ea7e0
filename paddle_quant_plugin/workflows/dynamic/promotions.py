"""The order in which a dynamic model's layers are promoted to 8 bits or to float, and the tensors that result."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...architectures.tables import BoundTable, inputs_of
from ...calibration.parts import Parts, in_memory
from ...calibration.solving import FLOAT_COPY, nearest
from ...checkpoints import encoding
from ...checkpoints.contents import Contents
from ...checkpoints.manifest import Manifest
from ...checkpoints.stored import Stored
from ...numerics.weight import WeightFormat

_INT8 = WeightFormat(8)
_NOISE_AT_8_BITS = 1 / 64  # of the noise at 4 bits, allowing for per-channel scales and rounded activations


Layers = tuple[str, ...]


@dataclass(frozen=True)
class Promotion:
    """`gain` is the error that it removes, for each byte that it adds."""

    layers: Layers
    to_float: bool
    added_bytes: int
    gain: float


def promoted_together(manifest: Manifest, tables: Sequence[BoundTable]) -> list[Layers]:
    """Each layer alone, but for a decoder's q, k and v, and its gate and up.

    vLLM joins those into one matrix, so it loads an export only if they have one format.
    """
    decoder_inputs = [each for bound in tables if bound.table.causal for each in inputs_of(bound.table).items()]
    input_of_reader = {f".{reader}": name for name, each in decoder_inputs for reader in each.readers}
    groups = defaultdict(list)
    for layer, spec in manifest.layers.items():
        if spec.tied_to:
            continue
        reader = next(filter(layer.endswith, input_of_reader), "")
        block = layer.removesuffix(reader)
        groups[block, input_of_reader.get(reader)].append(layer)
    return list(map(tuple, groups.values()))


def ranked_promotions(manifest: Manifest, parts: Parts, groups: Sequence[Layers]) -> list[Promotion]:
    """The largest gain first."""
    promotions = [promotion for layers in groups for promotion in _promotions_of(layers, manifest, parts)]
    return sorted(promotions, key=lambda promotion: -promotion.gain)


def _promotions_of(layers: Layers, manifest: Manifest, parts: Parts) -> Iterator[Promotion]:
    """To 8 bits, if any of them has 4, and then to float."""
    specs = {name: manifest.layers[name] for name in layers}
    # Where only blocks were measured, the error of an embedding's or a head's weight stands in.
    harms = {name: parts.sensitivities.get(name, manifest.errors.get(name, 0.0) ** 2) for name in layers}
    narrow = tuple(name for name, spec in specs.items() if spec.format.bits == 4 and spec.kind != "convolution")
    earlier_gain = math.inf
    if narrow:
        wide = {name: replace(specs[name], format=_INT8) for name in narrow}
        added_bytes = sum(wide[name].stored_bytes - specs[name].stored_bytes for name in narrow)
        earlier_gain = sum(harms[name] for name in narrow) / max(added_bytes, 1)
        yield Promotion(narrow, False, added_bytes, earlier_gain)
        specs |= wide
        harms |= {name: harms[name] * _NOISE_AT_8_BITS for name in narrow}

    float_bytes = sum(parts.tensors[encoding.weight_name(name) + FLOAT_COPY].read().nbytes for name in layers)
    added_bytes = float_bytes - sum(spec.stored_bytes for spec in specs.values())
    yield Promotion(layers, True, added_bytes, min(earlier_gain, sum(harms.values()) / max(added_bytes, 1)))


def affordable(promotions: Sequence[Promotion], room: float) -> list[Promotion]:
    """Those that fit into `room` bytes, in order. A layer that cannot have 8 bits cannot be float either."""
    taken = []
    refused: set[str] = set()
    for promotion in promotions:
        if promotion.added_bytes <= room and refused.isdisjoint(promotion.layers):
            taken.append(promotion)
            room -= promotion.added_bytes
        else:
            refused.update(promotion.layers)
    return taken


def goes_to_float(promotions: Sequence[Promotion]) -> dict[str, bool]:
    """For each promoted layer. Any other stops at 8 bits."""
    return {layer: promotion.to_float for promotion in promotions for layer in promotion.layers}


def promoted_contents(manifest: Manifest, solved: Mapping[str, Stored], promotions: Sequence[Promotion]) -> Contents:
    tensors = {name: stored for name, stored in solved.items() if not name.endswith(FLOAT_COPY)}
    contents = Contents(manifest.model_copy(deep=True), tensors)
    for layer, to_float in goes_to_float(promotions).items():
        weight = encoding.weight_name(layer)
        del tensors[weight + encoding.SCALES]
        tensors.pop(weight + encoding.ZERO_POINTS, None)
        contents.manifest.errors.pop(layer, None)
        sharers = [name for name, spec in contents.manifest.layers.items() if layer in (name, spec.tied_to)]
        promote = _to_float if to_float else _to_8_bits
        promote(contents, layer, sharers, solved[weight + FLOAT_COPY])
    return contents


def _to_float(contents: Contents, layer: str, sharers: list[str], float_copy: Stored) -> None:
    contents.tensors[encoding.weight_name(layer)] = float_copy
    for name in sharers:
        del contents.manifest.layers[name]
        contents.manifest.batch_norms.pop(name, None)
        contents.manifest.float_layers[name] = "raised to float for the budget"
        contents.tensors.pop(encoding.input_step_name(name), None)


def _to_8_bits(contents: Contents, layer: str, sharers: list[str], float_copy: Stored) -> None:
    specs = contents.manifest.layers
    for name in sharers:
        specs[name] = replace(specs[name], format=_INT8)
    weight = float_copy.read().astype(np.float32)
    rounded = nearest(weight.T if specs[layer].transposed else weight, specs[layer]).weight
    contents.tensors |= in_memory(encoding.encode(layer, specs[layer], rounded))
