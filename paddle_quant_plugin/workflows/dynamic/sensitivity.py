"""What each layer's rounding adds to a language model's KL divergence, from one backward pass for all layers.

Let δ be what rounding takes from a layer's output, and g the gradient there of the log-probability of tokens that are
drawn from the model itself. To second order, δ costs ½ E[(g · δ)²] nats. Output channels are rounded apart from each
other, so their terms can be squared one by one, which leaves far less noise than one square for a text.

Martens, "New Insights and Perspectives on the Natural Gradient Method", arXiv:1412.1193, sections 5 and 6.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from ...calibration.solving import FLOAT_COPY
from ...checkpoints import encoding
from ...checkpoints.lazy_tensors import LazyTensor
from ...datasets.samples import TokenSample
from ...nn.layers import QuantizedLayer
from ...nn.surgery import remove_overrides, replacing_forward
from ...nn.tensors import to_tensor
from ...runtime.progress import track
from ...runtime.threads import paddle_threads
from .runner import call
from .text_runner import TextRunner

_WINDOW = 256  # tokens in a pass, whose activations are all in memory at once
_TOKENS = 2048
_MOST_PASSES = 16


def effects_on_kl(
    runner: TextRunner, tensors: Mapping[str, LazyTensor], samples: Sequence[TokenSample], seed: int
) -> dict[str, float]:
    """In nats a token, by the layer that owns the weight.

    Args:
        runner: Of a quantized model, which is spent afterwards.
        tensors: Those that it was built from, with the float copies.
    """
    model = runner.model
    remove_overrides(model)  # the fused path has no gradients
    for parameter in model.parameters():
        parameter.stop_gradient = True
    layers = {name: layer for name, layer in model.named_sublayers() if isinstance(layer, QuantizedLayer)}
    random = np.random.default_rng(seed)
    windows = list(_windows(samples, random))
    tokens = sum(len(window.ids) for window in windows)

    effects: dict[str, float] = defaultdict(float)
    for window in track(windows, "Ranking the layers"):
        gates = {
            name: paddle.to_tensor(np.zeros(_width(layer), np.float32), stop_gradient=False)
            for name, layer in layers.items()
        }
        forwards: dict[Layer, Callable] = {}
        for name, layer in layers.items():
            exact = tensors[encoding.weight_name(layer.spec.tied_to or name) + FLOAT_COPY]
            forwards[layer] = partial(_gated, layer, layer.forward, exact, gates[name])
        with replacing_forward(forwards), paddle.enable_grad(), paddle_threads():
            _drawn_loss(call(model, runner.padded([window])), random).backward()
        for name, gate in gates.items():
            squares = 0.0 if gate.grad is None else float(gate.grad.square().sum())
            effects[layers[name].spec.tied_to or name] += squares / 2 / tokens
    return dict(effects)


def _windows(samples: Sequence[TokenSample], random: np.random.Generator) -> Iterator[TokenSample]:
    ordered = sorted(samples, key=lambda sample: sample.key)  # the result must not depend on their order
    tokens = 0
    for place in random.permutation(len(ordered))[:_MOST_PASSES]:
        window = TokenSample(ordered[place].ids[:_WINDOW], ordered[place].segments[:_WINDOW])
        yield window
        tokens += len(window.ids)
        if tokens >= _TOKENS:
            return


def _width(layer: QuantizedLayer) -> int:
    return layer.spec.inputs if layer.spec.kind == "embedding" else layer.spec.outputs


def _gated(
    layer: QuantizedLayer,
    forward: Callable,
    exact: LazyTensor,
    gate: paddle.Tensor,
    input: paddle.Tensor,
    *args: Any,
    **kwargs: Any,
) -> paddle.Tensor:
    """The gate is zero, and its gradient is g · δ for each channel."""
    output = forward(input, *args, **kwargs)
    with paddle.no_grad():
        if layer.spec.kind == "embedding":
            lost = to_tensor(exact.read()[input.numpy()].astype(np.float32)) - output
        else:
            weight = to_tensor(exact.read().astype(np.float32))
            lost = paddle.matmul(input, weight, transpose_y=layer.spec.transposed) - output
            lost = lost if layer.bias is None else lost + layer.bias
    return output + gate * lost


def _drawn_loss(output: Any, random: np.random.Generator) -> paddle.Tensor:
    logits = output if isinstance(output, paddle.Tensor) else output[0]
    logits = logits.reshape([-1, logits.shape[-1]])
    cumulative = paddle.nn.functional.softmax(logits.detach()).numpy().cumsum(-1)
    drawn = (cumulative < random.random((len(cumulative), 1)) * cumulative[:, -1:]).sum(-1)
    return paddle.nn.functional.cross_entropy(logits, paddle.to_tensor(drawn), reduction="sum")
