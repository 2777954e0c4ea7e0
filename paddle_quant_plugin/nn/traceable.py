"""A quantized model in plain Paddle operators, which `jit.save` can trace. Its weights stay integers."""

import numpy as np
import paddle
from paddle.nn import Layer

from ..numerics.activations import SYMMETRIC_ZERO, ByteGrid
from ..numerics.weight import QuantizedWeight, signed_groups
from .convolution import StaticFakeQuant
from .copying import copy_model
from .layers import QuantizedLayer, zero_padding_rows
from .surgery import remove_overrides, replace_everywhere


class _IntegerWeight(Layer):
    """An integer weight that is dequantized by a cast and a product, which Paddle Inference folds as it loads."""

    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__()
        self.inputs, self.outputs = weight.codes.shape
        codes = signed_groups(weight)
        self.register_buffer("codes", paddle.to_tensor(np.ascontiguousarray(codes)))
        self.register_buffer("scales", paddle.to_tensor(np.ascontiguousarray(weight.grid.scales[:, None])))
        groups, group_length, _ = codes.shape
        self.is_ragged = groups * group_length != self.inputs

    def forward(self) -> paddle.Tensor:
        values = self.codes.astype("float32") * self.scales
        matrix = values.reshape([-1, self.outputs])
        return matrix[: self.inputs] if self.is_ragged else matrix


class _TraceableLayer(Layer):
    """The replacement of a quantized linear layer or embedding, in plain operators."""

    def __init__(self, layer: QuantizedLayer, integers: _IntegerWeight, rounds: bool) -> None:
        super().__init__()
        self.integers = integers
        self.bias = layer.bias
        self.is_table = layer.spec.kind == "embedding"
        self._padding_idx = getattr(layer, "_padding_idx", None)
        self._outputs = layer.spec.outputs
        is_static = rounds and layer.spec.activations == "static"
        self.rounding = StaticFakeQuant(ByteGrid(layer.step, SYMMETRIC_ZERO), symmetric=True) if is_static else None

    @property
    def weight(self) -> paddle.Tensor:
        return self.integers().transpose([1, 0]) if self.is_table else self.integers()

    def forward(self, x: paddle.Tensor, tensor_parallel_output: bool | None = None) -> paddle.Tensor:
        if not self.is_table:
            output = paddle.matmul(x if self.rounding is None else self.rounding(x), self.weight)
            return output if self.bias is None else output + self.bias
        rows = paddle.nn.functional.embedding(x, self.weight)  # with padding_idx, paddle2onnx edits the weight
        return zero_padding_rows(rows, x, self._padding_idx, self._outputs)


def make_traceable(model: Layer, for_onnx: bool) -> Layer:
    """Returns a copy of the model that can be traced, in eval mode. Tied layers still share their integers.

    If it is `for_onnx`, linear layers do not round their inputs, since the ONNX writer does.
    """
    model = copy_model(model)
    remove_overrides(model)  # removes the fused path, whose native calls cannot be traced
    integers: dict[int, _IntegerWeight] = {}
    replacements = {}
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, QuantizedLayer):
            if id(layer.qweight) not in integers:
                integers[id(layer.qweight)] = _IntegerWeight(layer.matrix().unpack())
            replacements[layer] = _TraceableLayer(layer, integers[id(layer.qweight)], rounds=not for_onnx)
    model = replace_everywhere(model, replacements)
    for layer in model.sublayers():
        if isinstance(layer, StaticFakeQuant):
            layer.for_onnx = for_onnx
    model.eval()
    return model
