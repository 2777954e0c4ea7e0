"""Quantized layers on an accelerator, in Paddle's own operators. Their weights stay integers there too."""

import numpy as np
import paddle
from paddle.base.core import Place

from ..kernels import cuda_layout
from ..numerics import rotation
from ..numerics.schemes import LayerSpec
from ..numerics.weight import QuantizedWeight, split_groups

_NIBBLE_VALUES = 16
_MIN_ROW_PEAK = 1e-6  # keeps a row of zeros from being divided by zero


def _cuda_architecture(place: Place) -> int | None:
    """Returns an NVIDIA card's architecture as Paddle numbers it: 80 for compute capability 8.0."""
    if not place.is_gpu_place() or paddle.is_compiled_with_rocm():
        return None
    major, minor = paddle.device.cuda.get_device_capability(place.gpu_device_id())
    return 10 * major + minor


def _to_device(values: np.ndarray, place: Place) -> paddle.Tensor:
    return paddle.to_tensor(np.ascontiguousarray(values), place=place)


class DeviceWeight:
    """A quantized weight on a device.

    Attributes:
        uses_cuda_kernel: Whether matmuls use Paddle's `weight_only_linear`. If not, the weight is dequantized for each
            call.
    """

    def __init__(self, weight: QuantizedWeight, spec: LayerSpec, place: Place, with_gradient: bool) -> None:
        self.spec = spec
        self.architecture = _cuda_architecture(place)
        self.uses_cuda_kernel = (
            cuda_layout.runs_on(self.architecture, spec.format, with_gradient)
            and spec.kind != "embedding"
            and cuda_layout.fits(spec.inputs, spec.outputs, spec.format)
            and weight.grid.scales.max() < np.finfo(np.float16).max
        )
        if self.uses_cuda_kernel:
            scales = weight.grid.scales if spec.format.group_size > 0 else weight.grid.scales[0]
            self.codes = _to_device(cuda_layout.pack(weight), place)
            self.scales = _to_device(scales.astype(np.float16), place)
            return

        # As [outputs, groups, group length], so that a look-up dequantizes only its own rows.
        codes = split_groups(weight.codes, spec.format).transpose(2, 0, 1)
        self.group_length = codes.shape[2]
        if spec.format.bits == 4:  # a group's first half goes in the low nibbles, and its second in the high ones
            low, high = np.split(np.pad(codes, ((0, 0), (0, 0), (0, self.group_length % 2))), 2, axis=2)
            codes = low | (high << 4)
        self.codes = _to_device(codes, place)
        self.scales = _to_device(weight.grid.scales.T[:, :, None], place)
        self.zeros = _to_device(weight.grid.zeros.T[:, :, None].astype(np.float32), place)

    def dequantize(self, chosen: paddle.Tensor | None = None) -> paddle.Tensor:
        """Returns the float32 weight [outputs, inputs], or only its `chosen` outputs.

        It must not be called if `uses_cuda_kernel` is set, since that kernel's layout is not unpacked here.
        """
        parts = (self.codes, self.zeros, self.scales)
        codes, zeros, scales = parts if chosen is None else (part[chosen] for part in parts)

        codes = codes.astype("float32")
        if self.spec.format.bits == 4:
            high = (codes / _NIBBLE_VALUES).floor()
            low = codes - _NIBBLE_VALUES * high
            codes = paddle.concat([low, high], axis=2)[:, :, : self.group_length]
        values = (codes - zeros) * scales
        return values.flatten(1)[:, : self.spec.inputs]

    def multiply(self, input: paddle.Tensor) -> paddle.Tensor:
        """Returns input @ weight."""
        if not self.uses_cuda_kernel:
            return paddle.matmul(input, self.dequantize().astype(input.dtype), transpose_y=True)
        format = self.spec.format
        # The kernel takes float16, so each row is scaled into its range.
        peaks = input.detach().abs().max(-1, keepdim=True).clip(_MIN_ROW_PEAK)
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
    """Applies the Hadamard rotation of `numerics.rotation` to the last axis of a tensor."""
    inputs = values.shape[-1]
    whole = inputs // rotation.WIDTH * rotation.WIDTH
    matrix = paddle.to_tensor(rotation.matrix(), place=values.place)
    rotation_groups = values[..., :whole].reshape([-1, rotation.WIDTH])
    rotated = paddle.matmul(rotation_groups, matrix).reshape([*values.shape[:-1], whole])
    return rotated if whole == inputs else paddle.concat([rotated, values[..., whole:]], -1)
