"""AWQ's GEMM format, which lmdeploy writes and reads. Its matrices are [inputs, outputs]."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ...errors import QuantizationError
from ..encoding import Tensors
from .layers import ForeignLayer, pack_words, require_whole_groups, unpack_words, weight_from

METHOD = "awq"
MARK = "qweight"
OWN_TENSORS = (MARK, "qzeros", "scales")
_COLUMN_OF_NIBBLE = np.array([0, 2, 4, 6, 1, 3, 5, 7])


def _reordered(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1, 8)[:, :, order].reshape(values.shape)


def _misfit(layer: ForeignLayer, group_size: int) -> str | None:
    weight = layer.weight
    if weight.format.bits != 4 or not 0 < weight.format.group_size == group_size <= len(weight.codes):
        return "it takes 4-bit weights in groups of one size"
    if weight.codes.shape[1] % 8:
        return "its outputs are no multiple of 8"
    return "its scales overflow float16" if weight.grid.scales.max() > np.finfo(np.float16).max else None


def settings(layers: dict[str, ForeignLayer], in_float: Iterable[str]) -> dict[str, Any]:
    size = next(iter(layers.values())).weight.format.group_size
    for name, layer in layers.items():
        if reason := _misfit(layer, size):
            raise QuantizationError(
                f"awq cannot hold {name}: {reason}. Quantize again with --scheme w4a16 and no budget, "
                "or export as compressed-tensors."
            )
    require_whole_groups(layers, METHOD)
    fixed = {"quant_method": METHOD, "version": "gemm", "bits": 4, "zero_point": True}
    return fixed | {"group_size": size, "modules_to_not_convert": list(in_float)}


def write(layer: ForeignLayer) -> Tensors:
    codes, grid = layer.weight.codes, layer.weight.grid
    words = [pack_words(_reordered(each, _COLUMN_OF_NIBBLE), 4) for each in (codes, grid.zeros)]
    return dict(zip(OWN_TENSORS, [*words, grid.scales.astype(np.float16)], strict=True))


def check(config: Mapping[str, Any]) -> None:
    version, bits = str(config.get("version", "gemm")).lower(), config.get("bits", config.get("w_bit", 4))
    if (version, bits) != ("gemm", 4):
        raise ValueError(f"it is the {bits}-bit {version} kind, not 4-bit gemm")


def read(tensor: Callable[[str], np.ndarray | None], config: Mapping[str, Any]) -> ForeignLayer:
    packed, points, scales = map(tensor, OWN_TENSORS)
    if packed is None or points is None or scales is None:
        raise ValueError("it lacks its zero points or scales")
    codes, zeros = (
        _reordered(unpack_words(x, 4, scales.shape[1]), _COLUMN_OF_NIBBLE.argsort()) for x in (packed, points)
    )
    return ForeignLayer(weight_from(codes, scales, zeros, 4))
