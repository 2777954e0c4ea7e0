"""compressed-tensors, which vLLM, transformers and lmdeploy read. Its matrices are [outputs, inputs]."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ...numerics.weight import QuantizedWeight
from ..encoding import Tensors, unsigned_codes
from .layers import (
    ForeignLayer,
    QuantizationConfig,
    TensorReader,
    middle_code,
    pack_words,
    require_whole_groups,
    unpack_words,
    weight_from,
    word_count,
)

METHOD = "compressed-tensors"
MARK = "weight_scale"  # each quantized layer has this tensor
OWN_TENSORS = ("weight", "weight_packed", "weight_shape", MARK, "weight_zero_point", "input_scale", "input_zero_point")

_PACKED = "pack-quantized"  # unsigned codes in int32 words
_UNPACKED = "int-quantized"  # signed codes in int8
_READABLE_FORMATS = (_PACKED, _UNPACKED, "naive-quantized")


class _Scheme(NamedTuple):
    """What the layers of one config group share. `group_size` is None for a scale per channel."""

    bits: int
    symmetric: bool
    group_size: int | None
    activations: str

    @property
    def format(self) -> str:
        return _PACKED if self.activations == "float" else _UNPACKED


def _scheme_of(layer: ForeignLayer) -> _Scheme:
    format = layer.weight.format
    is_grouped = len(layer.weight.grid.scales) > 1
    return _Scheme(format.bits, format.symmetric, format.group_size if is_grouped else None, layer.activations)


def _weight_settings(scheme: _Scheme) -> dict[str, object]:
    common = {"num_bits": scheme.bits, "type": "int", "symmetric": scheme.symmetric, "dynamic": False}
    if scheme.group_size is None:
        return common | {"strategy": "channel"}
    return common | {"strategy": "group", "group_size": scheme.group_size}


def _input_settings(scheme: _Scheme) -> dict[str, object] | None:
    if scheme.activations == "float":
        return None
    dynamic = scheme.activations != "static"
    strategy = "token" if dynamic else "tensor"
    return {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": dynamic, "strategy": strategy}


def settings(layers: dict[str, ForeignLayer], in_float: Iterable[str]) -> QuantizationConfig:
    """For a model with these quantized `layers`, and with those named by `in_float` left as they were."""
    require_whole_groups(layers, METHOD)
    names_by_scheme: dict[_Scheme, list[str]] = defaultdict(list)
    for name, layer in layers.items():
        names_by_scheme[_scheme_of(layer)].append(name)
    config_groups = {}
    for index, (scheme, names) in enumerate(names_by_scheme.items()):
        config_groups[f"group_{index}"] = {
            "format": scheme.format,
            "weights": _weight_settings(scheme),
            "input_activations": _input_settings(scheme),
            "targets": names if len(names_by_scheme) > 1 else ["Linear"],
        }
    formats = {scheme.format for scheme in names_by_scheme}
    return {
        "quant_method": METHOD,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": config_groups,
        "ignore": list(in_float),
        "kv_cache_scheme": None,
    }


def _packed_tensors(weight: QuantizedWeight) -> Tensors:
    bits = weight.format.bits
    shape = np.array(weight.codes.T.shape, np.int64)
    tensors = {"weight_packed": pack_words(weight.codes.T, bits), "weight_shape": shape}
    if not weight.format.symmetric:
        tensors["weight_zero_point"] = pack_words(weight.grid.zeros, bits).T  # packed along the outputs
    return tensors


def _signed(codes: np.ndarray, bits: int) -> np.ndarray:
    return (codes - np.int16(middle_code(bits))).astype(np.int8)


def _unpacked_tensors(layer: ForeignLayer) -> Tensors:
    weight = layer.weight
    tensors = {"weight": _signed(weight.codes.T, weight.format.bits)}
    if layer.activations == "static":
        tensors["input_scale"] = np.array([layer.step], np.float32)
    if not weight.format.symmetric:
        tensors["weight_zero_point"] = _signed(weight.grid.zeros.T, weight.format.bits)
    return tensors


def write(layer: ForeignLayer) -> Tensors:
    tensors = {"weight_scale": layer.weight.grid.scales.T}
    if _scheme_of(layer).format == _PACKED:
        return tensors | _packed_tensors(layer.weight)
    return tensors | _unpacked_tensors(layer)


def check(config: QuantizationConfig) -> None:
    """Raises a ValueError for a model that `read` would misread."""
    for group in config["config_groups"].values():
        weights = group["weights"]
        if weights["type"] != "int" or weights["num_bits"] not in (4, 8) or weights["strategy"] == "block":
            raise ValueError(f"it has {weights['num_bits']}-bit {weights['type']} weights by {weights['strategy']}")
        format = group.get("format") or config["format"]
        if format not in _READABLE_FORMATS:
            raise ValueError(f"its format is {format}")
    sparsity = config.get("sparsity_config") or {}
    if config.get("transform_config") or sparsity.get("format", "dense") != "dense":
        raise ValueError("it has transforms or sparse weights")


class _Codes(NamedTuple):
    """`values` are unsigned, [outputs, inputs]. `outputs` is their number as the file states it."""

    values: np.ndarray
    bits: int
    outputs: int
    was_packed: bool


def _required(tensor: TensorReader, name: str) -> np.ndarray:
    values = tensor(name)
    if values is None:
        raise ValueError(f"it lacks its {name}")
    return values


def _read_codes(tensor: TensorReader) -> _Codes:
    packed = tensor("weight_packed")
    if packed is None:
        signed = tensor("weight")
        if signed is None or signed.dtype != np.int8:
            raise ValueError("its weight is neither packed nor int8")
        return _Codes(unsigned_codes(signed), bits=8, outputs=len(signed), was_packed=False)
    outputs, inputs = map(int, _required(tensor, "weight_shape"))
    bits = 4 if packed.shape[1] == word_count(inputs, 4) else 8
    return _Codes(unpack_words(packed, bits, inputs), bits, outputs, was_packed=True)


def _read_scales(tensor: TensorReader) -> np.ndarray:
    """[groups, outputs], or [1, 1] for a scale per tensor."""
    scales = np.atleast_1d(_required(tensor, "weight_scale"))
    return scales.reshape(len(scales), -1).T


def _read_zeros(tensor: TensorReader, codes: _Codes, scales: np.ndarray) -> np.ndarray | None:
    """Unsigned, and in the shape of the scales. A symmetric weight has none."""
    zeros = tensor("weight_zero_point")
    if zeros is None:
        return None
    if zeros.dtype == np.int32:
        return unpack_words(zeros.T, codes.bits, codes.outputs)
    signed = zeros.reshape(scales.T.shape).T.astype(np.int16)
    return (signed + middle_code(codes.bits)).astype(np.uint8)


def _read_input_step(tensor: TensorReader) -> float | None:
    """The step of static activations, if they are symmetric and have one for the whole tensor."""
    step = tensor("input_scale")
    if step is None or step.size != 1:
        return None
    zero_point = tensor("input_zero_point")
    if zero_point is not None and zero_point.any():
        return None
    return float(step.item())


def read(tensor: TensorReader, config: QuantizationConfig) -> ForeignLayer:
    group_of_input = tensor("weight_g_idx")
    if group_of_input is not None and (np.diff(group_of_input) < 0).any():
        raise ValueError("its groups are in activation order (actorder: group)")
    scales = _read_scales(tensor)
    codes = _read_codes(tensor)
    zeros = _read_zeros(tensor, codes, scales)
    weight = weight_from(codes.values.T, scales, zeros, codes.bits)

    step = _read_input_step(tensor)
    if step is not None:
        return ForeignLayer(weight, "static", step)
    if not codes.was_packed and any(group.get("input_activations") for group in config["config_groups"].values()):
        return ForeignLayer(weight, "int8")
    return ForeignLayer(weight, "float")
