"""Finds what follows each convolution, by running the model once. Every finding is tried before it is believed."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import paddle
from paddle.nn import Layer
from paddle.nn.layer.norm import _BatchNormBase

from .surgery import hooked, own_method
from .tensors import flat_outputs

_CEILINGS = (np.inf, 6)  # ReLU and ReLU6
_TOLERANCE = 1e-4  # as a share of an output's largest magnitude


@dataclass(frozen=True)
class ConvFusion:
    """`norm` folds into the convolution. `reader` takes the result through a ReLU, so one grid serves both."""

    norm: str | None = None
    reader: str | None = None


class NormTerms(NamedTuple):
    """A batch norm on its running statistics is input × factor + shift, channel by channel."""

    factor: paddle.Tensor
    shift: paddle.Tensor


class _Call(NamedTuple):
    """One call of a layer. A later operator may work in place on `output`, so its first sample is copied."""

    name: str
    input: paddle.Tensor
    output: paddle.Tensor
    first_sample: np.ndarray


def is_norm(layer: Layer) -> bool:
    """Whether it is a batch norm and nothing more."""
    has_plain_forward = type(layer).forward in (_BatchNormBase.forward, paddle.nn.BatchNorm.forward)
    return has_plain_forward and not getattr(layer, "_act", None) and not own_method(layer, "forward")


def norm_terms(norm: Layer) -> NormTerms:
    weight = 1 if norm.weight is None else norm.weight
    bias = 0 if norm.bias is None else norm.bias
    factor = (norm._variance.detach() + norm._epsilon).rsqrt() * weight
    return NormTerms(factor, bias - norm._mean.detach() * factor)


def along_channels(convolution: Layer, values: paddle.Tensor) -> paddle.Tensor:
    """Shapes a value for each channel so that it broadcasts over the convolution's output."""
    return values.reshape([-1, 1, 1]) if convolution._data_format == "NCHW" else values


def find_conv_fusions(model: Layer, run: Callable[[], object], names: list[str]) -> dict[str, ConvFusion]:
    """The wire of each convolution that is called exactly once.

    Hooks cannot see a tensor's other readers. So a wire is kept only if the model's outputs stay the same with it.

    Args:
        model: In eval mode.
        run: Calls the model, and returns its output.
        names: The convolutions.
    """
    layers = dict(model.named_sublayers(include_self=True))
    expected = flat_outputs(run())

    def keeps_outputs(wires: Mapping[str, ConvFusion]) -> bool:
        with hooked(_hooks_that_fold(layers, wires)):
            outputs = flat_outputs(run())
        if not expected:
            return False
        return all(_is_close(output, exact) for output, exact in zip(outputs, expected, strict=True))

    def safe_part(name: str, wire: ConvFusion) -> ConvFusion:
        if keeps_outputs({name: wire}):
            return wire
        norm_alone = replace(wire, reader=None)
        return norm_alone if keeps_outputs({name: norm_alone}) else ConvFusion()

    guesses = _guess_wires(run, layers, names)
    if keeps_outputs(guesses):
        return guesses
    return {name: safe_part(name, wire) for name, wire in guesses.items()}


def _is_close(output: np.ndarray, exact: np.ndarray) -> bool:
    if output.shape != exact.shape:
        return False
    return np.allclose(output, exact, rtol=0, atol=_TOLERANCE * np.abs(exact).max(initial=0))


def _guess_wires(run: Callable[[], object], layers: Mapping[str, Layer], names: list[str]) -> dict[str, ConvFusion]:
    watched = {name: layer for name, layer in layers.items() if name in names or is_norm(layer)}
    calls = _single_calls(run, watched)
    convolutions = [call for call in calls if call.name in names]
    norms = [call for call in calls if call.name not in names]

    wires = {}
    for convolution in convolutions:
        norm = next((call for call in norms if call.input is convolution.output), None)
        reader = _reader_through_relu(norm or convolution, convolutions)
        wires[convolution.name] = ConvFusion(norm.name if norm else None, reader)
    return wires


def _single_calls(run: Callable[[], object], layers: Mapping[str, Layer]) -> list[_Call]:
    """In order, the calls of those `layers` that are called exactly once."""
    calls: list[_Call] = []

    def record(name: str, layer: Layer, inputs: Sequence[paddle.Tensor], output: paddle.Tensor) -> None:
        if inputs:
            calls.append(_Call(name, inputs[0], output, output[:1].numpy()))

    with hooked([(layer, partial(record, name)) for name, layer in layers.items()]):
        run()
    counts = Counter(call.name for call in calls)
    return [call for call in calls if counts[call.name] == 1]


def _reader_through_relu(producer: _Call, candidates: Sequence[_Call]) -> str | None:
    """The first candidate whose input is the producer's output after a ReLU or a ReLU6."""
    for candidate in candidates:
        if candidate.input.shape != producer.output.shape:
            continue
        received = candidate.input[:1].numpy()
        if not received.any():  # zeros could have come from anywhere
            continue
        if any(np.array_equal(received, producer.first_sample.clip(0, ceiling)) for ceiling in _CEILINGS):
            return candidate.name
    return None


def _hooks_that_fold(layers: Mapping[str, Layer], wires: Mapping[str, ConvFusion]) -> list[tuple[Layer, Callable]]:
    """With these, each convolution does the work of its norm and its ReLU, and the norm does nothing."""

    def fold(wire: ConvFusion, layer: Layer, inputs: Sequence[paddle.Tensor], output: paddle.Tensor) -> paddle.Tensor:
        if wire.norm:
            terms = norm_terms(layers[wire.norm])
            output = output * along_channels(layer, terms.factor) + along_channels(layer, terms.shift)
        return output.clip(0) if wire.reader else output

    def bypass(layer: Layer, inputs: Sequence[paddle.Tensor], output: paddle.Tensor) -> paddle.Tensor:
        return inputs[0]

    hooks: list[tuple[Layer, Callable]] = []
    for name, wire in wires.items():
        hooks.append((layers[name], partial(fold, wire)))
        if wire.norm:
            hooks.append((layers[wire.norm], bypass))
    return hooks
