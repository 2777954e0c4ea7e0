"""The order in which a dynamic model's layers are promoted to more bits or to float, and the tensors that result."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...architectures.tables import BoundTable, inputs_of
from ...calibration.parts import Parts, in_memory
from ...calibration.solving import FLOAT_COPY, nearest
from ...checkpoints import encoding
from ...checkpoints.lazy_tensors import LazyTensor, QuantizedState
from ...manifest import Manifest
from ...numerics.weight import MIDDLE_GROUP_MULTIPLE, PER_CHANNEL, WeightFormat

# As a share of the noise at 4 bits. A bit leaves a quarter, but these lack zero points, and 8 bits lack groups too.
_NOISE = {5: 0.28, 6: 0.07, 8: 1 / 64}

Layers = tuple[str, ...]
Widths = tuple[int, ...]  # in bits, the narrowest first


@dataclass(frozen=True)
class Promotion:
    """To so many `bits`, or with None to float. `gain` is the error that it removes, for each byte that it adds."""

    layers: Layers
    bits: int | None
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


def ranked_promotions(manifest: Manifest, parts: Parts, groups: Sequence[Layers], widths: Widths) -> list[Promotion]:
    """The largest gain first."""
    promotions = [promotion for layers in groups for promotion in _promotions_of(layers, manifest, parts, widths)]
    return sorted(promotions, key=lambda promotion: -promotion.gain)


def _promotions_of(layers: Layers, manifest: Manifest, parts: Parts, widths: Widths) -> Iterator[Promotion]:
    """Those of them that have 4 bits go through the `widths`, and then all go to float."""
    specs = {name: manifest.layers[name] for name in layers}
    # Where only blocks were measured, the error of an embedding's or a head's weight stands in.
    harms = {name: parts.sensitivities.get(name, manifest.errors.get(name, 0.0) ** 2) for name in layers}
    narrow = {name: spec for name, spec in specs.items() if spec.format.bits == 4 and spec.kind != "convolution"}
    gain = math.inf  # it never rises, so that the steps keep their order
    noise = 1.0
    for bits in widths:
        if not narrow or not all(_can_have(spec.format, bits) for spec in narrow.values()):
            continue
        wider = {name: replace(spec, format=_widened(spec.format, bits)) for name, spec in narrow.items()}
        added_bytes = sum(wider[name].stored_bytes - specs[name].stored_bytes for name in narrow)
        share_left = _NOISE[bits] / noise
        gain = min(gain, sum(harms[name] for name in narrow) * (1 - share_left) / max(added_bytes, 1))
        yield Promotion(tuple(narrow), bits, added_bytes, gain)
        specs |= wider
        harms |= {name: harms[name] * share_left for name in narrow}
        noise = _NOISE[bits]

    float_bytes = sum(parts.tensors[encoding.weight_name(name) + FLOAT_COPY].read().nbytes for name in layers)
    added_bytes = float_bytes - sum(spec.stored_bytes for spec in specs.values())
    yield Promotion(layers, None, added_bytes, min(gain, sum(harms.values()) / max(added_bytes, 1)))


def _can_have(format: WeightFormat, bits: int) -> bool:
    return bits == 8 or format.group_size == PER_CHANNEL or format.group_size % MIDDLE_GROUP_MULTIPLE == 0


def _widened(format: WeightFormat, bits: int) -> WeightFormat:
    """Symmetric, since an export holds 5 and 6 bits as 8, where engines take no zero points."""
    return WeightFormat(8) if bits == 8 else WeightFormat(bits, format.group_size)


def affordable(promotions: Sequence[Promotion], room: float) -> list[Promotion]:
    """Those that fit into `room` bytes, in order. A layer that cannot take a step takes no later one."""
    taken = []
    refused: set[str] = set()
    for promotion in promotions:
        if promotion.added_bytes <= room and refused.isdisjoint(promotion.layers):
            taken.append(promotion)
            room -= promotion.added_bytes
        else:
            refused.update(promotion.layers)
    return taken


def promoted_bits(promotions: Sequence[Promotion]) -> dict[str, int | None]:
    """Where each promoted layer ends up."""
    return {layer: promotion.bits for promotion in promotions for layer in promotion.layers}


def promoted_contents(
    manifest: Manifest, solved: Mapping[str, LazyTensor], promotions: Sequence[Promotion]
) -> QuantizedState:
    tensors = {name: stored for name, stored in solved.items() if not name.endswith(FLOAT_COPY)}
    contents = QuantizedState(manifest.model_copy(deep=True), tensors)
    for layer, bits in promoted_bits(promotions).items():
        weight = encoding.weight_name(layer)
        del tensors[weight + encoding.SCALES]
        tensors.pop(weight + encoding.ZERO_POINTS, None)
        contents.manifest.errors.pop(layer, None)
        sharers = [name for name, spec in contents.manifest.layers.items() if layer in (name, spec.tied_to)]
        if bits is None:
            _to_float(contents, layer, sharers, solved[weight + FLOAT_COPY])
        else:
            _widen(contents, layer, sharers, solved[weight + FLOAT_COPY], bits)
    return contents


def _to_float(contents: QuantizedState, layer: str, sharers: list[str], float_copy: LazyTensor) -> None:
    contents.tensors[encoding.weight_name(layer)] = float_copy
    for name in sharers:
        del contents.manifest.layers[name]
        contents.manifest.batch_norms.pop(name, None)
        contents.manifest.float_layers[name] = "raised to float for the budget"
        contents.tensors.pop(encoding.input_step_name(name), None)


def _widen(contents: QuantizedState, layer: str, sharers: list[str], float_copy: LazyTensor, bits: int) -> None:
    specs = contents.manifest.layers
    for name in sharers:
        specs[name] = replace(specs[name], format=_widened(specs[name].format, bits))
    weight = float_copy.read().astype(np.float32)
    rounded = nearest(weight.T if specs[layer].transposed else weight, specs[layer]).weight
    contents.tensors |= in_memory(encoding.encode(layer, specs[layer], rounded))
