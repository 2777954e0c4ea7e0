"""Reads and writes compressed-tensors, which vLLM, transformers and lmdeploy load. Matrices are [outputs, inputs]."""

import json
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ...numerics.weight import QuantizedWeight
from ..encoding import Tensors, unsigned_codes
from . import common
from .common import ForeignLayer, PartReader, QuantizationConfig

METHOD = "compressed-tensors"
MARK = "weight_scale"  # each quantized layer has this tensor
OWN_TENSORS = ("weight", "weight_packed", "weight_shape", MARK, "weight_zero_point", "input_scale", "input_zero_point")

_PACKED = "pack-quantized"  # unsigned integer codes in int32 words
_UNPACKED = "int-quantized"  # signed codes in int8
_READABLE_FORMATS = (_PACKED, _UNPACKED, "naive-quantized")


def _describe_scheme(layer: ForeignLayer) -> dict[str, object]:
    """Returns the entry of `config_groups` that describes this layer, without its targets."""
    format = layer.weight.format
    weights = {"num_bits": format.bits, "type": "int", "symmetric": format.symmetric, "dynamic": False}
    is_grouped = len(layer.weight.grid.scales) > 1
    weights |= {"strategy": "group", "group_size": format.group_size} if is_grouped else {"strategy": "channel"}
    if layer.activations == "float":
        return {"format": _PACKED, "weights": weights, "input_activations": None}
    dynamic = layer.activations != "static"
    strategy = "token" if dynamic else "tensor"
    inputs = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": dynamic, "strategy": strategy}
    return {"format": _UNPACKED, "weights": weights, "input_activations": inputs}


def settings(layers: dict[str, ForeignLayer], in_float: Iterable[str]) -> QuantizationConfig:
    """Returns a model's `quantization_config`. `layers` are quantized, and `in_float` names the float layers."""
    common.require_whole_groups(layers, METHOD)
    names_by_scheme: dict[str, list[str]] = defaultdict(list)
    for name, layer in layers.items():
        names_by_scheme[json.dumps(_describe_scheme(layer))].append(name)
    config_groups = {}
    for index, (scheme, names) in enumerate(names_by_scheme.items()):
        targets = names if len(names_by_scheme) > 1 else ["Linear"]
        config_groups[f"group_{index}"] = json.loads(scheme) | {"targets": targets}
    formats = {group["format"] for group in config_groups.values()}
    return {
        "quant_method": METHOD,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": config_groups,
        "ignore": list(in_float),
        "kv_cache_scheme": None,
    }


def _to_signed(codes: np.ndarray, bits: int) -> np.ndarray:
    return (codes - np.int16(common.middle_code(bits))).astype(np.int8)


def write(layer: ForeignLayer) -> Tensors:
    """Returns the tensors that store one layer, by the last part of their names."""
    weight = layer.weight
    bits = weight.format.bits
    is_packed = layer.activations == "float"
    tensors: Tensors = {"weight_scale": weight.grid.scales.T}
    if is_packed:
        tensors["weight_packed"] = common.pack_words(weight.codes.T, bits)
        tensors["weight_shape"] = np.array(weight.codes.T.shape, np.int64)
    else:
        tensors["weight"] = _to_signed(weight.codes.T, bits)
    if layer.activations == "static":
        tensors["input_scale"] = np.array([layer.step], np.float32)
    if not weight.format.symmetric:
        encode = common.pack_words if is_packed else _to_signed  # zero points are packed along the outputs
        tensors["weight_zero_point"] = encode(weight.grid.zeros, bits).T
    return tensors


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


def _read_required(read_part: PartReader, name: str) -> np.ndarray:
    values = read_part(name)
    if values is None:
        raise ValueError(f"it lacks its {name}")
    return values


def _read_weight(read_part: PartReader, packed: np.ndarray | None) -> QuantizedWeight:
    """Reads a layer's weight from the int32 words in `packed`, or if that is None from its int8 `weight` tensor."""
    scales = np.atleast_1d(_read_required(read_part, "weight_scale"))
    scales = scales.reshape(len(scales), -1)  # [outputs, groups], or [1, 1] for a scale per tensor
    if packed is None:
        signed = read_part("weight")
        if signed is None or signed.dtype != np.int8:
            raise ValueError("its weight is neither packed nor int8")
        outputs = len(signed)
        bits = 8
        codes = unsigned_codes(signed)
    else:
        outputs, inputs = map(int, _read_required(read_part, "weight_shape"))
        bits = 4 if packed.shape[1] == common.word_count(inputs, 4) else 8
        codes = common.unpack_words(packed, bits, inputs)

    zeros = read_part("weight_zero_point")
    if zeros is not None and zeros.dtype == np.int32:
        zeros = common.unpack_words(zeros.T, bits, outputs)
    elif zeros is not None:
        zeros = (zeros.reshape(scales.shape).T.astype(np.int16) + common.middle_code(bits)).astype(np.uint8)
    return common.build_weight(codes.T, scales.T, zeros, bits)


def read(read_part: PartReader, config: QuantizationConfig) -> ForeignLayer:
    """Reads one layer. Raises a ValueError for one that is not supported."""
    group_of_input = read_part("weight_g_idx")
    if group_of_input is not None and (np.diff(group_of_input) < 0).any():
        raise ValueError("its groups are in activation order (actorder: group)")
    packed = read_part("weight_packed")
    weight = _read_weight(read_part, packed)

    # A static activation scale is imported only if it is symmetric and per-tensor.
    scale = read_part("input_scale")
    zero_point = read_part("input_zero_point")
    if scale is not None and scale.size == 1 and (zero_point is None or not zero_point.any()):
        return ForeignLayer(weight, "static", float(scale.item()))
    if packed is None and any(group.get("input_activations") for group in config["config_groups"].values()):
        return ForeignLayer(weight, "int8")
    return ForeignLayer(weight, "float")
