"""The quantized linear layer and embedding, and functions that compute them, or their float forms, on arrays."""

import dis
import functools
import math
import sys
import warnings
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple, NoReturn

import numpy as np
import paddle
from paddle._typing import DTypeLike
from paddle.autograd import PyLayer, PyLayerContext
from paddle.base.core import Place
from paddle.base.data_feeder import convert_dtype
from paddle.nn import Layer

from .. import plugins
from ..kernels.layout import PackedLayout
from ..kernels.operands import Matrix, are_indices
from ..numerics.schemes import LayerSpec
from .accelerated import DeviceWeight, rotate_inputs
from .tensors import CPU, CachedValue, is_cpu, is_dense, to_array, to_tensor, view
from .vocabulary_head import is_output_head, is_transposed_head

INPUT_STEP = "input_step"  # the buffer that holds the static scale of a layer's input
ROTATED = "rotated"  # a buffer that marks a weight of `--rotate` in a state dict, since nothing else shows it


class _WeightMetadata(NamedTuple):
    """Stands in for a weight tensor when a caller reads only its metadata."""

    dtype: paddle.dtype
    shape: list[int]
    place: Place
    ndim: int = 2
    stop_gradient: bool = True


@functools.lru_cache(maxsize=256)
def _next_attribute(code: CodeType, offset: int) -> str | None:
    """Returns the attribute that the instruction after `offset` loads, if it loads one.

    This tells whether a caller only wants something like `layer.weight.dtype`, as T5 and PaddleOCR-VL do of their
    embedding for each token. Paddle's operators take only real tensors, so no proxy could dequantize lazily instead.
    """
    for instruction in dis.get_instructions(code):
        if instruction.offset > offset and instruction.opname != "EXTENDED_ARG":
            return instruction.argval if instruction.opname == "LOAD_ATTR" else None
    return None


def _refuse_change(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError("A quantized layer's weight cannot be changed. Change the float model, and quantize it again.")


class _ReadOnlyWeight(paddle.Tensor):
    """A quantized layer's dequantized weight. A write would never reach the layer, so the usual writes are refused."""

    set_value = copy_ = __setitem__ = _refuse_change
    zero_ = fill_ = add_ = subtract_ = multiply_ = scale_ = uniform_ = normal_ = _refuse_change


class QuantizedLayer(Layer):
    """A layer whose weight is integers.

    Attributes:
        qweight: The integer codes, scales and zero points, in the kernels' layout. Tied layers share it.
        input_step: The static scale of its input, if `spec.activations` is "static". The constructor takes it as
            `step`.
        is_accelerated: Whether it computes in Paddle's operators on its input's device, and not in the CPU kernels.
        float_type: The type of its inputs and outputs, which a cast of the model changes. It computes in float32.
    """

    def __init__(
        self, spec: LayerSpec, qweight: paddle.Tensor, bias: paddle.Tensor | None = None, step: float = 0.0
    ) -> None:
        super().__init__()
        self.spec = spec
        self.bias = bias
        self.register_buffer("qweight", qweight)
        if spec.activations == "static":
            self.register_buffer(INPUT_STEP, paddle.to_tensor([step], "float32", place=CPU))
        if spec.rotated:
            self.register_buffer(ROTATED, paddle.to_tensor([1], "int32", place=CPU))
        self._matrix = CachedValue()
        self._on_device = CachedValue()
        self._passes_gradients = False
        self.is_accelerated = False
        self.float_type = "float32"

    @property
    def step(self) -> float:
        """Returns the static scale of its input, or 0 if it has none."""
        return self._buffers[INPUT_STEP].item() if INPUT_STEP in self._buffers else 0.0

    def _apply(self, transform: Callable, device: Place | None, dtype: DTypeLike | None, *options: Any) -> None:
        """Notes a cast or a move of the model. Paddle's own method would cast the packed codes."""
        if dtype is not None:
            name = convert_dtype(dtype).replace("uint16", "bfloat16")
            if "float" not in name:
                raise TypeError(f"a quantized layer cannot be cast to {name}")
            self.float_type = name
        if device is not None:
            self.is_accelerated = not is_cpu(device)
            if self.bias is not None:
                transform(self.bias, device, None, True)

    def _state_dict_impl(self, *args: Any, **kwargs: Any) -> dict[str, paddle.Tensor]:
        """Drops the device's copy of the weight, which would miss what `set_state_dict` writes into these tensors."""
        self._on_device = CachedValue()
        return super()._state_dict_impl(*args, **kwargs)

    def matrix(self) -> Matrix:
        """Returns the layer as the kernels take it, cached until a tensor's memory or the input scale changes."""
        qweight = self._buffers["qweight"]  # quicker than Layer.__getattr__, and this runs for every call
        bias = self.bias
        key = (qweight.data_ptr(), None if bias is None else bias.data_ptr(), self.step)
        if key != self._matrix.key or self.is_accelerated:  # its bias is then a copy
            self._matrix.value = self._build_matrix()
            self._matrix.key = key
        return self._matrix.value

    def _build_matrix(self) -> Matrix:
        spec = self.spec
        if self.qweight.dtype != paddle.int32:
            raise TypeError(f"a quantized layer's packed weight was cast to {self.qweight.dtype}, which destroyed it")
        words = view(self.qweight).view(np.uint32)
        bias = None if self.bias is None else view(self.bias.cpu() if self.is_accelerated else self.bias)
        layout = PackedLayout(spec.inputs, spec.outputs, spec.format)
        return Matrix(words, bias, layout, spec.activations, self.step, spec.weight_only, spec.rotated)

    def on_device(self, place: Place, with_gradient: bool = False) -> DeviceWeight:
        """Returns the weight on the device `place`, copying it there on first use.

        Once a call has set `with_gradient`, the weight stays in a layout that has a backward pass.
        """
        self._passes_gradients |= with_gradient
        key = (str(place), self.qweight.data_ptr(), self._passes_gradients)
        if key != self._on_device.key:
            self._on_device.value = DeviceWeight(self.matrix().unpack(), self.spec, place, self._passes_gradients)
            self._on_device.key = key
        return self._on_device.value

    @property
    def weight(self) -> paddle.Tensor:
        """Returns a float copy of the weight, for code that reads it instead of calling the layer."""
        spec = self.spec
        place = paddle.base.framework._current_expected_place_() if self.is_accelerated else self.qweight.place
        caller = sys._getframe(1)
        if _next_attribute(caller.f_code, caller.f_lasti) in _WeightMetadata._fields:
            shape = [spec.outputs, spec.inputs] if spec.transposed else [spec.inputs, spec.outputs]
            return _WeightMetadata(getattr(paddle, self.float_type), shape, place)
        warnings.warn(
            "Reading `weight` of a quantized layer builds a float copy each time; exclude the layer if a model "
            "does so as it runs.",
            stacklevel=2,
        )
        values = self.matrix()._float_weight()
        return _ReadOnlyWeight(to_tensor(values.T if spec.transposed else values).to(place, self.float_type))

    @weight.setter
    def weight(self, value: object) -> None:
        _refuse_change()

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name != "weight"]  # introspection must not dequantize

    def extra_repr(self) -> str:
        spec = self.spec
        return f"{spec.inputs}, {spec.outputs}, bits={spec.format.bits}, group_size={spec.format.group_size}"


class QuantizedLinear(QuantizedLayer):
    """A linear layer or output head with an integer weight."""

    # PaddleNLP and PaddleX pass the second argument to an output head. It is ignored.
    def forward(self, input: paddle.Tensor, tensor_parallel_output: bool | None = None) -> paddle.Tensor:
        if self.float_type == "float32":
            return self._multiply(input)
        return self._multiply(input.astype("float32")).astype(self.float_type)

    def _multiply(self, input: paddle.Tensor) -> paddle.Tensor:
        if self.is_accelerated:
            with_gradient = paddle.is_grad_enabled() and not input.stop_gradient
            weight = self.on_device(input.place, with_gradient)
            output = weight.multiply(rotate_inputs(input) if self.spec.rotated else input)
            return output if self.bias is None else output + self.bias
        if paddle.is_grad_enabled() and isinstance(input, paddle.Tensor):
            if self.bias is not None and not self.bias.stop_gradient:
                return _StraightThroughMatmul.apply(self.matrix(), input, self.bias)
            if not input.stop_gradient:
                return _StraightThroughMatmul.apply(self.matrix(), input)
        return quantized_matmul(self.matrix(), input)


def quantized_matmul(matrix: Matrix, input: paddle.Tensor) -> paddle.Tensor:
    """Returns input @ weight + bias from the CPU kernels, without gradients."""
    kernels = plugins.kernels()
    if kernels._matmul_at and is_dense(input) and input.shape[-1] == matrix.inputs:
        # Going through NumPy would cost more than a small model's matmul for one token.
        *batch, _ = input.shape
        product = paddle._C_ops.empty([*batch, matrix.outputs], paddle.float32, CPU)  # a third of paddle.empty's time
        kernels._matmul_at(matrix, input.data_ptr(), math.prod(batch), product.data_ptr())
        return product

    rows = to_array(input, "a quantized layer's input", integers=False)
    if rows.shape[-1:] != (matrix.inputs,):
        raise ValueError(
            f"a quantized layer takes {matrix.inputs} features, but its input has shape {list(rows.shape)}"
        )
    output = kernels._product(matrix, rows.reshape(-1, matrix.inputs))
    return to_tensor(output.reshape(*rows.shape[:-1], matrix.outputs))


class _StraightThroughMatmul(PyLayer):
    """A quantized matmul whose gradients pass as if its input were not quantized."""

    @staticmethod
    def forward(
        context: PyLayerContext, matrix: Matrix, input: paddle.Tensor, trained_bias: paddle.Tensor | None = None
    ) -> paddle.Tensor:
        """Multiplies by `matrix`, which has the bias already. `trained_bias` is passed only to get a gradient."""
        context.matrix = matrix
        context.input_needs_gradient = not input.stop_gradient
        context.bias_needs_gradient = trained_bias is not None
        return quantized_matmul(matrix, input)

    @staticmethod
    def backward(context: PyLayerContext, gradient: paddle.Tensor) -> paddle.Tensor | tuple[paddle.Tensor | None, ...]:
        """Returns a gradient for each tensor that `forward` was given, as Paddle expects."""
        matrix = context.matrix
        input_gradient = None
        if context.input_needs_gradient:
            weight = to_tensor(matrix._float_weight())
            input_gradient = paddle.matmul(gradient, weight, transpose_y=True)
        if not context.bias_needs_gradient:
            return input_gradient
        return input_gradient, gradient.reshape([-1, matrix.outputs]).sum(0)


class QuantizedEmbedding(QuantizedLayer):
    """A quantized embedding. Its matrix is the transposed embedding table, so each id is one of `spec.outputs`."""

    _padding_idx: int | None = None

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        if self.is_accelerated:
            rows = self.on_device(x.place).dequantize(x.flatten()).reshape([*x.shape, -1])
            rows = zero_padding_rows(rows, x, self._padding_idx, self.spec.outputs)
        else:
            rows = to_tensor(look_up(self, to_array(x, "token ids", integers=True)))
        return rows if self.float_type == "float32" else rows.astype(self.float_type)


def zero_padding_rows(rows: paddle.Tensor, ids: paddle.Tensor, padding_id: int | None, count: int) -> paddle.Tensor:
    """Returns an embedding's `rows` with zeros for the padding id, which may count back from the table's `count`."""
    return rows if padding_id is None else rows * (ids != padding_id % count).astype("float32").unsqueeze(-1)


def look_up(embedding: Layer, ids: np.ndarray) -> np.ndarray:
    """Returns the rows of a quantized or float embedding for these ids."""
    table = embedding.matrix() if isinstance(embedding, QuantizedLayer) else view(embedding.weight)
    row_count, width = (table.outputs, table.inputs) if isinstance(table, Matrix) else table.shape
    if not ids.size:
        return np.zeros((*ids.shape, width), np.float32)

    flat_ids = np.ascontiguousarray(ids.ravel(), np.int64)
    if not are_indices(flat_ids, row_count):
        bad_id = ids.min() if ids.min() < 0 else ids.max()
        raise ValueError(f"token or position id {bad_id} is out of range: the embedding has {row_count} rows")

    if not isinstance(table, Matrix):
        rows = table[flat_ids]
    elif native_look_up := plugins.kernels()._look_up:
        rows = native_look_up(table, flat_ids)
    else:
        rows = np.ascontiguousarray(table.unpack(flat_ids).dequantize().T)
    if embedding._padding_idx is not None:
        rows[flat_ids == embedding._padding_idx % row_count] = 0
    return rows.reshape(*ids.shape, width)


def is_plain(layer: Layer, kind: type[Layer]) -> bool:
    """Returns whether the layer is a `kind` with a weight, whose class overrides neither `forward` nor `__call__`."""
    has_its_methods = type(layer).forward is kind.forward and type(layer).__call__ is kind.__call__
    return isinstance(layer, kind) and has_its_methods and "weight" in layer._parameters


def is_linear(layer: Layer) -> bool:
    """Returns whether the layer is a quantized linear layer or a plain float one."""
    return isinstance(layer, QuantizedLinear) or is_plain(layer, paddle.nn.Linear)


def linear_operand(layer: Layer) -> Matrix:
    """Returns a quantized or float linear layer as the kernels take it."""
    if isinstance(layer, QuantizedLinear):
        return layer.matrix()
    return Matrix(view(layer.weight), None if layer.bias is None else view(layer.bias))


def is_plain_head(head: Layer) -> bool:
    """Returns whether `compute_logits` can stand in for this layer."""
    is_plain_linear = is_plain(head, paddle.nn.Linear) and head.bias is None
    return isinstance(head, QuantizedLinear) or is_output_head(head) or is_plain_linear


def compute_logits(head: Layer, rows: np.ndarray) -> np.ndarray:
    """Computes a language model's head, quantized or float, on arrays."""
    rows = np.ascontiguousarray(rows)
    if isinstance(head, QuantizedLinear):
        return plugins.kernels()._product(head.matrix(), rows)
    weight = view(head.weight)
    if is_transposed_head(head):
        return rows @ weight.T
    is_plugin = plugins.kernels()._stack is None  # a plugin's matmul need not take float weights
    return rows @ weight if is_plugin else plugins.kernels().matmul(Matrix(weight), rows)
