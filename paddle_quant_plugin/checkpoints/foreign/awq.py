"""Reads and writes AWQ's GEMM format, which lmdeploy uses. Its matrices are [inputs, outputs]."""

from collections.abc import Iterable

import numpy as np

from ...errors import QuantizationError
from ...numerics.weight import QuantizedWeight
from ..encoding import Tensors
from . import common
from .common import ForeignLayer, PartReader, QuantizationConfig

METHOD = "awq"
MARK = "qweight"  # each quantized layer has this tensor
OWN_TENSORS = ("qweight", "qzeros", "scales")

_BITS = 4
_VERSION = "gemm"
# A word holds eight neighbouring columns, interleaved.
_COLUMNS_PER_WORD = 8
_COLUMN_OF_NIBBLE = np.array([0, 2, 4, 6, 1, 3, 5, 7])


def _pack(codes: np.ndarray) -> np.ndarray:
    by_word = codes.reshape(len(codes), -1, _COLUMNS_PER_WORD)
    return common.pack_words(by_word[:, :, _COLUMN_OF_NIBBLE].reshape(codes.shape), _BITS)


def _unpack(words: np.ndarray, outputs: int) -> np.ndarray:
    by_word = common.unpack_words(words, _BITS, outputs).reshape(len(words), -1, _COLUMNS_PER_WORD)
    return by_word[:, :, _COLUMN_OF_NIBBLE.argsort()].reshape(len(words), outputs)


def _why_unsupported(weight: QuantizedWeight, group_size: int) -> str | None:
    """Returns why the format cannot hold this weight in a model of this group size, or None if it can."""
    inputs, outputs = weight.codes.shape
    if weight.format.bits != _BITS or weight.format.group_size != group_size or not 0 < group_size <= inputs:
        return "it takes 4-bit weights in groups of one size"
    if outputs % _COLUMNS_PER_WORD:
        return f"its outputs are no multiple of {_COLUMNS_PER_WORD}"
    if weight.grid.scales.max() > np.finfo(np.float16).max:
        return "its scales overflow float16"
    return None


def settings(layers: dict[str, ForeignLayer], in_float: Iterable[str]) -> QuantizationConfig:
    """Returns a model's `quantization_config`. `layers` are quantized, and `in_float` names the float layers."""
    group_size = next(iter(layers.values())).weight.format.group_size
    for name, layer in layers.items():
        reason = _why_unsupported(layer.weight, group_size)
        if reason:
            raise QuantizationError(
                f"awq cannot hold {name}: {reason}. Quantize again with --scheme w4a16 and no budget, "
                "or export as compressed-tensors."
            )
    common.require_whole_groups(layers, METHOD)
    return {
        "quant_method": METHOD,
        "version": _VERSION,
        "bits": _BITS,
        "zero_point": True,
        "group_size": group_size,
        "modules_to_not_convert": list(in_float),
    }


def write(layer: ForeignLayer) -> Tensors:
    """Returns the tensors that store one layer, by the last part of their names."""
    grid = layer.weight.grid
    return {"qweight": _pack(layer.weight.codes), "qzeros": _pack(grid.zeros), "scales": grid.scales.astype(np.float16)}


def check(config: QuantizationConfig) -> None:
    """Raises a ValueError for a model that `read` would misread."""
    version = str(config.get("version", _VERSION)).lower()
    bits = config.get("bits", config.get("w_bit", _BITS))
    if version != _VERSION or bits != _BITS:
        raise ValueError(f"it is the {bits}-bit {version} kind, not 4-bit gemm")


def read(read_part: PartReader, config: QuantizationConfig) -> ForeignLayer:
    """Reads one layer. Raises a ValueError for one that is not supported."""
    codes, zeros, scales = map(read_part, OWN_TENSORS)
    if codes is None or zeros is None or scales is None:
        raise ValueError("it lacks its zero points or scales")
    outputs = scales.shape[1]
    return ForeignLayer(common.build_weight(_unpack(codes, outputs), scales, _unpack(zeros, outputs), _BITS))
