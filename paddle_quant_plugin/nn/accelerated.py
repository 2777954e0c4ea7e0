"""Quantized layers on an accelerator, in Paddle's own operators. Their weights stay integers there too."""

import numpy as np
import paddle
from paddle.base.core import Place

from ..kernels import cuda_layout
from ..numerics import rotation
from ..numerics.spec import LayerSpec
from ..numerics.weight import QuantizedWeight, grouped

_NIBBLE_VALUES = 16
_SMALLEST_ROW_PEAK = 1e-6  # keeps a row of zeros from being divided by zero


def _cuda_architecture(place: Place) -> int | None:
    """As Paddle numbers it: 80 for compute capability 8.0."""
    if not place.is_gpu_place() or paddle.is_compiled_with_rocm():
        return None
    major, minor = paddle.device.cuda.get_device_capability(place.gpu_device_id())
    return 10 * major + minor


def _send(values: np.ndarray, place: Place) -> paddle.Tensor:
    return paddle.to_tensor(np.ascontiguousarray(values), place=place)


def _pack_nibbles(codes: np.ndarray) -> np.ndarray:
    """The first half of each group goes in the low bits of its bytes, and the second half in the high bits."""
    padding = codes.shape[2] % 2
    even = np.pad(codes, ((0, 0), (0, 0), (0, padding)))
    low, high = np.split(even, 2, axis=2)
    return low | (high << 4)


class DeviceWeight:
    """A quantized weight on a device.

    Attributes:
        is_fused: It goes through Paddle's weight-only CUDA kernel. Otherwise it is dequantized for each call.
    """

    def __init__(self, weight: QuantizedWeight, spec: LayerSpec, place: Place, with_gradient: bool) -> None:
        self.spec = spec
        self.architecture = _cuda_architecture(place)
        self.is_fused = (
            cuda_layout.runs_on(self.architecture, spec.format, with_gradient)
            and spec.kind != "embedding"
            and cuda_layout.fits(spec.inputs, spec.outputs, spec.format)
            and weight.grid.scales.max() < np.finfo(np.float16).max
        )
        if self.is_fused:
            self._send_in_cuda_layout(weight, place)
        else:
            self._send_by_output(weight, place)

    def _send_in_cuda_layout(self, weight: QuantizedWeight, place: Place) -> None:
        has_groups = self.spec.format.group_size > 0
        scales = weight.grid.scales if has_groups else weight.grid.scales[0]
        self.codes = _send(cuda_layout.pack(weight), place)
        self.scales = _send(scales.astype(np.float16), place)

    def _send_by_output(self, weight: QuantizedWeight, place: Place) -> None:
        """As [outputs, groups, group length], so that a lookup dequantizes only its own rows."""
        codes = grouped(weight.codes, self.spec.format).transpose(2, 0, 1)
        self.group_length = codes.shape[2]
        if self.spec.format.bits == 4:
            codes = _pack_nibbles(codes)
        self.codes = _send(codes, place)
        self.scales = _send(weight.grid.scales.T[:, :, None], place)
        self.zeros = _send(weight.grid.zeros.T[:, :, None].astype(np.float32), place)

    def rows(self, chosen: paddle.Tensor | None = None) -> paddle.Tensor:
        """The float32 weight [outputs, inputs], or its `chosen` outputs. Not for a fused weight."""
        codes = self.codes
        zeros = self.zeros
        scales = self.scales
        if chosen is not None:
            codes = codes[chosen]
            zeros = zeros[chosen]
            scales = scales[chosen]

        codes = codes.astype("float32")
        if self.spec.format.bits == 4:
            high = (codes / _NIBBLE_VALUES).floor()
            low = codes - _NIBBLE_VALUES * high
            codes = paddle.concat([low, high], axis=2)[:, :, : self.group_length]
        values = (codes - zeros) * scales
        return values.flatten(1)[:, : self.spec.inputs]

    def multiply(self, input: paddle.Tensor) -> paddle.Tensor:
        """input @ weight."""
        if not self.is_fused:
            return paddle.matmul(input, self.rows().astype(input.dtype), transpose_y=True)
        format = self.spec.format
        # The kernel takes float16, so each row is scaled into its range.
        peaks = input.detach().abs().max(-1, keepdim=True).clip(_SMALLEST_ROW_PEAK)
        output = paddle.nn.quant.weight_only_linear(
            (input / peaks).astype("float16"),
            self.codes,
            weight_scale=self.scales,
            weight_dtype=f"int{format.bits}",
            arch=self.architecture,
            group_size=format.group_size,
        )
        return output.astype(input.dtype) * peaks


def rotate_inputs(values: paddle.Tensor) -> paddle.Tensor:
    inputs = values.shape[-1]
    whole = inputs // rotation.WIDTH * rotation.WIDTH
    matrix = paddle.to_tensor(rotation.matrix(), place=values.place)
    runs = values[..., :whole].reshape([-1, rotation.WIDTH])
    turned = paddle.matmul(runs, matrix).reshape([*values.shape[:-1], whole])
    return turned if whole == inputs else paddle.concat([turned, values[..., whole:]], -1)


def rotate_weight(weight: paddle.Tensor) -> paddle.Tensor:
    return rotate_inputs(weight.T).T
