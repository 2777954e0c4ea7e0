"""Quantized layers on an accelerator, in Paddle's own operators. Their weights stay integers there too."""

from typing import Any

import numpy as np
import paddle

from ..kernels import cuda_layout
from ..numerics.spec import LayerSpec
from ..numerics.weight import QuantizedWeight, grouped


def _cuda_architecture(place: Any) -> int | None:
    if not place.is_gpu_place() or paddle.is_compiled_with_rocm():
        return None
    major, minor = paddle.device.cuda.get_device_capability(place.gpu_device_id())
    return 10 * major + minor


class DeviceWeight:
    def __init__(self, weight: QuantizedWeight, spec: LayerSpec, place: Any) -> None:
        def placed(values: np.ndarray) -> paddle.Tensor:
            return paddle.to_tensor(np.ascontiguousarray(values), place=place)

        self.spec, self.architecture, scales = spec, _cuda_architecture(place), weight.grid.scales
        self.is_fused = (
            self.architecture in cuda_layout.ARCHITECTURES
            and spec.kind != "embedding"
            and cuda_layout.fits(spec.inputs, spec.outputs, spec.format)
            and scales.max() < np.finfo(np.float16).max
        )
        if self.is_fused:
            self.codes = placed(cuda_layout.pack(weight))
            self.scales = placed((scales if spec.format.group_size > 0 else scales[0]).astype(np.float16))
            return
        # By output, so that a lookup restores only its rows. Two 4-bit codes share a byte: low half, then high half.
        codes = grouped(weight.codes, spec.format).transpose(2, 0, 1)
        self.length = codes.shape[2]
        if spec.format.bits == 4:
            low, high = np.split(np.pad(codes, ((0, 0), (0, 0), (0, self.length % 2))), 2, 2)
            codes = low | high << 4
        self.codes, self.scales = placed(codes), placed(scales.T[:, :, None])
        self.zeros = placed(weight.grid.zeros.T[:, :, None].astype(np.float32))

    def rows(self, chosen: paddle.Tensor | None = None) -> paddle.Tensor:
        """[outputs, inputs] in float32."""
        codes, zeros, scales = (x if chosen is None else x[chosen] for x in (self.codes, self.zeros, self.scales))
        codes = codes.astype("float32")
        if self.spec.format.bits == 4:
            high = (codes / 16).floor()
            codes = paddle.concat([codes - 16 * high, high], 2)[:, :, : self.length]
        return ((codes - zeros) * scales).flatten(1)[:, : self.spec.inputs]

    def multiply(self, input: paddle.Tensor) -> paddle.Tensor:
        if not self.is_fused:
            return paddle.matmul(input, self.rows().astype(input.dtype), transpose_y=True)
        format = self.spec.format
        # The kernel takes float16, so each row is scaled into its range.
        sizes = input.detach().abs().max(-1, keepdim=True).clip(1e-6)
        options = f"int{format.bits}", self.architecture, format.group_size
        output = paddle.nn.quant.weight_only_linear(
            (input / sizes).astype("float16"), self.codes, None, self.scales, *options
        )
        return output.astype(input.dtype) * sizes
