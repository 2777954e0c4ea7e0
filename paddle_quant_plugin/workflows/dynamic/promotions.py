"""Ranks the possible promotions of a dynamic-graph (eager) model's layers, and applies those that are chosen.

To promote a layer is to give it more bits, or to leave it in float, so as to meet the user's limit on loss or size.
Promoted weights are made from the float copies that the solver has kept.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from ...architectures.tables import BoundTable, table_inputs
from ...calibration.solved_tensors import FLOAT_COPY, SolvedPartStore, solve_without_data, to_lazy_tensors
from ...checkpoints import encoding
from ...checkpoints.lazy_tensors import LazyTensor, QuantizedState
from ...datasets.samples import TokenSample
from ...evaluation.tasks import LANGUAGE_MODEL
from ...manifest import Manifest
from ...nn.layers import QuantizedLayer
from ...nn.surgery import freeze, remove_overrides, replacing_forward
from ...nn.tensors import to_tensor
from ...numerics.schemes import LayerSpec
from ...numerics.weight import MIDDLE_BITS, MIDDLE_GROUP_MULTIPLE, PER_CHANNEL, WeightFormat
from ...runtime.progress import track
from ...runtime.threads import paddle_threads
from .runner import call_model
from .text_runner import TextRunner

# The squared rounding error at each bit width, relative to that at 4 bits. Each extra bit would leave a quarter of it,
# but these formats have no zero points, and the 8-bit format has no groups either.
_NOISE = {5: 0.28, 6: 0.07, 8: 1 / 64}

Layers = tuple[str, ...]

_PASS_TOKENS = 256  # the activations of one backward pass are all in memory at once
_TOTAL_TOKENS = 2048
_MAX_PASSES = 48


@dataclass(frozen=True)
class Promotion:
    """A move of some layers to more `bits`, or to float if `bits` is None.

    `gain` ranks it. It is about the `removed_error` for each of the `added_bytes`.
    """

    layers: Layers
    bits: int | None
    added_bytes: int
    removed_error: float
    gain: float


def _group_layers(manifest: Manifest, tables: Sequence[BoundTable]) -> list[Layers]:
    """Returns the groups that are promoted as one: each layer alone, but for a decoder's q, k and v, and gate and up.

    vLLM merges each such group into one matrix, so it loads an export only if the group's layers share a format.
    """
    decoder_inputs = [each for bound in tables if bound.table.causal for each in table_inputs(bound.table).items()]
    input_of_reader = {f".{reader}": name for name, each in decoder_inputs for reader in each.readers}
    groups = defaultdict(list)
    for layer, spec in manifest.layers.items():
        if spec.tied_to:
            continue
        reader = next(filter(layer.endswith, input_of_reader), "")
        block = layer.removesuffix(reader)
        groups[block, input_of_reader.get(reader)].append(layer)
    return list(map(tuple, groups.values()))


def rank_promotions(
    manifest: Manifest, store: SolvedPartStore, tables: Sequence[BoundTable], decodes: bool, widths: Collection[int]
) -> list[Promotion]:
    """Returns every possible promotion to one of the `widths` or to float, the largest gain first.

    Decoding is bound by memory bandwidth. Unless the model `decodes`, 5 and 6 bits multiply as fast as 8 only without
    groups.
    """
    groups = _group_layers(manifest, tables)
    promotions = [each for layers in groups for each in _list_promotions(layers, manifest, store, decodes, widths)]
    return sorted(promotions, key=lambda promotion: -promotion.gain)


def _list_promotions(
    layers: Layers, manifest: Manifest, store: SolvedPartStore, decodes: bool, widths: Collection[int]
) -> Iterator[Promotion]:
    """Yields one group's promotions: its 4-bit layers get more bits, and then all go to float."""
    specs = {name: manifest.layers[name] for name in layers}
    # If only the transformer blocks were measured, an embedding or a head is judged by its weight's error.
    layer_errors = {name: store.sensitivities.get(name, manifest.errors.get(name, 0.0) ** 2) for name in layers}
    narrow = {name: spec for name, spec in specs.items() if spec.format.bits == 4 and spec.kind != "convolution"}
    gain = math.inf  # it never rises, so that sorting by gain keeps a group's promotions in order
    noise = 1.0
    has_groups = any(spec.format.group_size != PER_CHANNEL for spec in narrow.values())
    for bits in (*MIDDLE_BITS, 8) if decodes or not has_groups or _is_looked_up(layers, manifest) else (8,):
        if bits not in widths or not narrow or not all(_can_widen(spec.format, bits) for spec in narrow.values()):
            continue
        wider = {name: replace(spec, format=_widen_format(spec.format, bits)) for name, spec in narrow.items()}
        added_bytes = sum(wider[name].stored_bytes - specs[name].stored_bytes for name in narrow)
        share_left = _NOISE[bits] / noise
        removed_error = sum(layer_errors[name] for name in narrow) * (1 - share_left)
        gain = min(gain, removed_error / max(added_bytes, 1))
        yield Promotion(tuple(narrow), bits, added_bytes, removed_error, gain)
        specs |= wider
        layer_errors |= {name: layer_errors[name] * share_left for name in narrow}
        noise = _NOISE[bits]

    float_bytes = sum(store.tensors[encoding.weight_name(name) + FLOAT_COPY].read().nbytes for name in layers)
    added_bytes = float_bytes - sum(spec.stored_bytes for spec in specs.values())
    removed_error = sum(layer_errors.values())
    yield Promotion(layers, None, added_bytes, removed_error, min(gain, removed_error / max(added_bytes, 1)))


def _can_widen(format: WeightFormat, bits: int) -> bool:
    return bits == 8 or format.group_size == PER_CHANNEL or format.group_size % MIDDLE_GROUP_MULTIPLE == 0


def _widen_format(format: WeightFormat, bits: int) -> WeightFormat:
    """Returns a wider format.

    It is symmetric, because an export stores 5 and 6 bits as 8, and inference engines take no zero points at 8 bits.
    """
    return WeightFormat(8) if bits == 8 else WeightFormat(bits, format.group_size)


def _is_looked_up(layers: Layers, manifest: Manifest) -> bool:
    """Returns whether these are embeddings that no head shares, whose format has no effect on speed."""
    return all(spec.kind == "embedding" for name, spec in manifest.layers.items() if (spec.tied_to or name) in layers)


def computes_in_float(promotion: Promotion, manifest: Manifest) -> bool:
    return promotion.bits is None and not _is_looked_up(promotion.layers, manifest)


def select_affordable(promotions: Sequence[Promotion], room: float) -> list[Promotion]:
    """Returns the promotions that fit into `room` bytes, in order.

    Once a layer's promotion does not fit, its later promotions are skipped too.
    """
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
    """Returns the bits at which each promoted layer ends up, or None for float."""
    return {layer: promotion.bits for promotion in promotions for layer in promotion.layers}


def apply_promotions(
    manifest: Manifest, solved: Mapping[str, LazyTensor], promotions: Sequence[Promotion]
) -> QuantizedState:
    """Returns a solved model with these promotions and no float copies. Wider layers are rounded to nearest."""
    manifest = manifest.model_copy(deep=True)
    specs = manifest.layers
    tensors = {name: stored for name, stored in solved.items() if not name.endswith(FLOAT_COPY)}
    for layer, bits in promoted_bits(promotions).items():
        weight = encoding.weight_name(layer)
        del tensors[weight + encoding.SCALES]
        tensors.pop(weight + encoding.ZERO_POINTS, None)
        manifest.errors.pop(layer, None)
        sharers = [name for name, spec in specs.items() if layer in (name, spec.tied_to)]
        if bits is None:
            tensors[weight] = solved[weight + FLOAT_COPY]
            for name in sharers:
                del specs[name]
                manifest.batch_norms.pop(name, None)
                manifest.float_layers[name] = "raised to float for the budget"
                tensors.pop(encoding.input_scale_name(name), None)
        else:
            specs |= {name: replace(specs[name], format=_widen_format(specs[name].format, bits)) for name in sharers}
            tensors |= _requantize(layer, specs[layer], solved[weight + FLOAT_COPY])
    return QuantizedState(manifest, tensors)


def _requantize(layer: str, spec: LayerSpec, float_copy: LazyTensor) -> dict[str, LazyTensor]:
    weight = float_copy.read().astype(np.float32)
    solved = solve_without_data(weight.T if spec.transposed else weight, spec)
    return to_lazy_tensors(encoding.encode(layer, spec, solved.weight))


def measure_effects(
    runner: TextRunner, tensors: Mapping[str, LazyTensor], samples: Sequence[TokenSample], seed: int
) -> dict[str, float]:
    """Returns what quantizing each weight adds to a language model's KL divergence, in nats per token.

    One backward pass serves all layers. Let δ be what quantization takes from a layer's output, and g the gradient
    there of the log-probability of tokens that are drawn from the model itself. To second order, δ costs
    ½ E[(g · δ)²] nats. Output channels are quantized apart from each other, so their terms can be squared one by one,
    which leaves far less noise than one square for a text.

    For any other text model, g is the gradient of its outputs times random signs, which gives their squared error.

    Martens, "New Insights and Perspectives on the Natural Gradient Method", arXiv:1412.1193, sections 5 and 6.

    Args:
        runner: The runner of a quantized model, which cannot be used afterwards.
        tensors: The tensors that the model was built from, with the float copies.
    """
    model = runner.model
    remove_overrides(model)  # the fused path has no gradients
    freeze(model)
    layers = {name: layer for name, layer in model.named_sublayers() if isinstance(layer, QuantizedLayer)}
    random = np.random.default_rng(seed)
    windows = _draw_windows(samples, random)
    tokens = sum(len(window.ids) for window in windows)

    effects: dict[str, float] = defaultdict(float)
    for window in track(windows, "Ranking the layers"):
        probes = {}
        forwards: dict[Layer, Callable] = {}
        for name, layer in layers.items():
            width = layer.spec.inputs if layer.spec.kind == "embedding" else layer.spec.outputs
            probes[name] = paddle.to_tensor(np.zeros(width, np.float32), stop_gradient=False)
            float_copy = tensors[encoding.weight_name(layer.spec.tied_to or name) + FLOAT_COPY]
            forwards[layer] = partial(_forward_with_probe, layer, layer.forward, float_copy, probes[name])
        with replacing_forward(forwards), paddle.enable_grad(), paddle_threads():
            if runner.task is LANGUAGE_MODEL:
                sampled_loss(_first_output(call_model(model, runner.padded([window]))), random).backward()
            else:
                random_projection(_pool(_first_output(runner.call([window])), runner), random).backward()
        for name, probe in probes.items():
            squares = 0.0 if probe.grad is None else float(probe.grad.square().sum())
            effects[layers[name].spec.tied_to or name] += squares / 2 / tokens
    return dict(effects) if any(effects.values()) else {}


def _draw_windows(samples: Sequence[TokenSample], random: np.random.Generator) -> list[TokenSample]:
    """Returns the first tokens of a few random samples."""
    ordered = sorted(samples, key=lambda sample: sample.key)  # the result must not depend on their order
    windows: list[TokenSample] = []
    for index in random.permutation(len(ordered))[:_MAX_PASSES]:
        if sum(len(window.ids) for window in windows) < _TOTAL_TOKENS:
            windows.append(TokenSample(ordered[index].ids[:_PASS_TOKENS], ordered[index].token_type_ids[:_PASS_TOKENS]))
    return windows


def _forward_with_probe(
    layer: QuantizedLayer,
    forward: Callable,
    float_copy: LazyTensor,
    probe: paddle.Tensor,
    input: paddle.Tensor,
    *args: Any,
    **kwargs: Any,
) -> paddle.Tensor:
    """Returns the layer's output plus `probe` × δ, where δ is the float output minus the quantized output.

    The probe is zero, so the output is unchanged, and the probe's gradient is g · δ for each channel (see
    `measure_effects`).
    """
    output = forward(input, *args, **kwargs)
    with paddle.no_grad():
        if layer.spec.kind == "embedding":
            lost = to_tensor(float_copy.read()[input.numpy()].astype(np.float32)) - output
        else:
            weight = to_tensor(float_copy.read().astype(np.float32))
            lost = paddle.matmul(input, weight, transpose_y=layer.spec.transposed) - output
            lost = lost if layer.bias is None else lost + layer.bias
    return output + probe * lost


def _first_output(output: Any) -> paddle.Tensor:
    return (output if isinstance(output, paddle.Tensor) else output[0]).astype("float32")


def _pool(values: paddle.Tensor, runner: TextRunner) -> paddle.Tensor:
    """Returns the embedding that a text embedder makes of these hidden states. Other outputs stay as they are."""
    pool = runner.text_model.pool
    return values if pool is None else pool(values, paddle.ones(values.shape[:2]))


def random_projection(values: paddle.Tensor, random: np.random.Generator) -> paddle.Tensor:
    """Returns the sum of the values, with random signs."""
    return (values * paddle.to_tensor(random.choice(np.array([-1, 1], np.float32), values.shape))).sum()


def sampled_loss(logits: paddle.Tensor, random: np.random.Generator) -> paddle.Tensor:
    """Returns the cross-entropy of tokens that are drawn from the model's own predictions."""
    logits = logits.reshape([-1, logits.shape[-1]])
    cumulative = paddle.nn.functional.softmax(logits.detach()).numpy().cumsum(-1)
    drawn = (cumulative < random.random((len(cumulative), 1)) * cumulative[:, -1:]).sum(-1)
    return paddle.nn.functional.cross_entropy(logits, paddle.to_tensor(drawn), reduction="sum")
