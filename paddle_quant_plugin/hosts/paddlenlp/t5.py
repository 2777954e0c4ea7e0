"""T5 runs layer by layer, where a token's time goes to the count of operators. These layers then take one or none."""

from collections.abc import Callable

import paddle
from paddle.nn import Dropout, Layer
from paddlenlp.transformers.activations import NewGELUActivation
from paddlenlp.transformers.t5.modeling import T5LayerNorm

from ... import plugins
from ...kernels.operands import Norm
from ...nn.fused.change_detection import is_users
from ...nn.surgery import override, own_method
from ...nn.tensors import is_dense, operand_of, to_tensor, view
from .transformer import HOST_PACKAGES


def _norm(layer: Layer, hidden: paddle.Tensor) -> paddle.Tensor:
    normalize = plugins.kernels()._normalize
    if paddle.is_grad_enabled() or not (normalize and is_dense(hidden) and is_dense(layer.weight)):
        return T5LayerNorm.forward(layer, hidden)
    return to_tensor(normalize(operand_of(layer, _operand, layer.variance_epsilon), hidden.numpy()))


def _operand(layer: Layer) -> Norm:
    return Norm(view(layer.weight), None, centered=False, epsilon=layer.variance_epsilon)


def _gelu(layer: Layer, input: paddle.Tensor) -> paddle.Tensor:
    return paddle.nn.functional.gelu(input, approximate=True)


def _dropout(layer: Layer, input: paddle.Tensor) -> paddle.Tensor:
    return Dropout.forward(layer, input) if layer.training else input


_FORWARDS: dict[type, Callable] = {T5LayerNorm: _norm, NewGELUActivation: _gelu, Dropout: _dropout}


def shorten_t5(model: Layer) -> None:
    layers = model.sublayers()
    if not any(type(layer) is T5LayerNorm for layer in layers):
        return
    for layer in layers:
        forward = _FORWARDS.get(type(layer))
        if forward and not (own_method(layer, "forward") or is_users(type(layer).forward, HOST_PACKAGES)):
            override(layer, "forward", forward)
