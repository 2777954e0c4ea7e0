"""Finds the batch norm and the ReLU that can be fused into each convolution, by running the model."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import paddle
from paddle.nn import Layer
from paddle.nn.layer.norm import _BatchNormBase

from .surgery import adding_hooks, users_instance_method
from .tensors import flatten_outputs

_RELU_CEILINGS = (np.inf, 6)  # ReLU and ReLU6
_TOLERANCE = 1e-4  # as a share of an output's largest magnitude


@dataclass(frozen=True)
class ConvFusion:
    """What is fused into one convolution, by the layers' names.

    Attributes:
        norm: The batch norm that folds into it.
        reader: The next convolution, if it reads this convolution's output through a ReLU. One scale and zero point
            then serve this output and that input.
    """

    norm: str | None = None
    reader: str | None = None


class _LayerCall(NamedTuple):
    """One call of a layer. A later operator may work in place on `output`, so its first sample is copied."""

    name: str
    input: paddle.Tensor
    output: paddle.Tensor
    first_sample: np.ndarray


def is_batch_norm(layer: Layer) -> bool:
    """Returns whether the layer is a batch norm and nothing more."""
    has_plain_forward = type(layer).forward in (_BatchNormBase.forward, paddle.nn.BatchNorm.forward)
    return has_plain_forward and not getattr(layer, "_act", None) and not users_instance_method(layer, "forward")


def batch_norm_terms(norm: Layer) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Returns the factor and the shift of each channel: on its running statistics, a norm is input × factor + shift."""
    weight = 1 if norm.weight is None else norm.weight
    bias = 0 if norm.bias is None else norm.bias
    factor = (norm._variance.detach() + norm._epsilon).rsqrt() * weight
    return factor, bias - norm._mean.detach() * factor


def find_conv_fusions(model: Layer, run: Callable[[], object], names: list[str]) -> dict[str, ConvFusion]:
    """Returns what can be fused into each convolution that is called exactly once.

    Hooks cannot see a tensor's other readers. So a fusion is kept only if the model's outputs stay the same with it.

    Args:
        model: The model, in eval mode.
        run: Calls the model, and returns its output.
        names: The names of the convolutions.
    """
    layers = dict(model.named_sublayers(include_self=True))
    expected = flatten_outputs(run())

    def keeps_outputs(fusions: Mapping[str, ConvFusion]) -> bool:
        hooks: list[tuple[Layer, Callable]] = []
        for name, fusion in fusions.items():
            hooks.append((layers[name], partial(_apply_fusion, layers, fusion)))
            if fusion.norm:
                hooks.append((layers[fusion.norm], lambda norm, inputs, output: inputs[0]))
        with adding_hooks(hooks):
            outputs = flatten_outputs(run())
        return bool(expected) and all(_is_close(*pair) for pair in zip(outputs, expected, strict=True))

    def safe_part(name: str, fusion: ConvFusion) -> ConvFusion:
        """Returns the whole fusion if it keeps the model's outputs, or else its norm alone if that does, or nothing."""
        options = (fusion, ConvFusion(fusion.norm))
        return next((option for option in options if keeps_outputs({name: option})), ConvFusion())

    guesses = _guess_fusions(run, layers, names)
    return guesses if keeps_outputs(guesses) else {name: safe_part(name, each) for name, each in guesses.items()}


def _is_close(output: np.ndarray, reference: np.ndarray) -> bool:
    tolerance = _TOLERANCE * np.abs(reference).max(initial=0)
    return output.shape == reference.shape and np.allclose(output, reference, rtol=0, atol=tolerance)


def _apply_fusion(
    layers: Mapping[str, Layer], fusion: ConvFusion, convolution: Layer, inputs: object, output: paddle.Tensor
) -> paddle.Tensor:
    """Does the work of a convolution's batch norm and ReLU, as a hook on the convolution."""
    if fusion.norm:
        shape = [-1, 1, 1] if convolution._data_format == "NCHW" else [-1]
        factor, shift = batch_norm_terms(layers[fusion.norm])
        output = output * factor.reshape(shape) + shift.reshape(shape)
    return output.clip(0) if fusion.reader else output


def _guess_fusions(run: Callable[[], object], layers: Mapping[str, Layer], names: list[str]) -> dict[str, ConvFusion]:
    """Runs the model once, and matches each convolution's output with the inputs of the norms and convolutions."""
    calls: list[_LayerCall] = []

    def record(name: str, layer: Layer, inputs: Sequence[paddle.Tensor], output: paddle.Tensor) -> None:
        if inputs:
            calls.append(_LayerCall(name, inputs[0], output, output[:1].numpy()))

    with adding_hooks(
        (each, partial(record, name)) for name, each in layers.items() if name in names or is_batch_norm(each)
    ):
        run()
    counts = Counter(call.name for call in calls)
    convolutions = [call for call in calls if counts[call.name] == 1 and call.name in names]
    norms = [call for call in calls if counts[call.name] == 1 and call.name not in names]

    fusions = {}
    for convolution in convolutions:
        norm = next((call for call in norms if call.input is convolution.output), None)
        reader = next((call.name for call in convolutions if _reads_through_relu(call, norm or convolution)), None)
        fusions[convolution.name] = ConvFusion(norm.name if norm else None, reader)
    return fusions


def _reads_through_relu(reader: _LayerCall, producer: _LayerCall) -> bool:
    """Returns whether the reader's input is the producer's output after a ReLU or a ReLU6."""
    if reader.input.shape != producer.output.shape:
        return False
    received = reader.input[:1].numpy()
    activated = (producer.first_sample.clip(0, ceiling) for ceiling in _RELU_CEILINGS)
    # An input of zeros could have come from anywhere.
    return bool(received.any()) and any(np.array_equal(received, each) for each in activated)
