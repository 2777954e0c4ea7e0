"""compressed-tensors, which vLLM, transformers and lmdeploy read. Its matrices are [outputs, inputs]."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ..encoding import Tensors
from .layers import ForeignLayer, pack_words, require_whole_groups, unpack_words, weight_from

METHOD = "compressed-tensors"
MARK = "weight_scale"  # each quantized layer has this tensor
OWN_TENSORS = ("weight", "weight_packed", "weight_shape", MARK, "weight_zero_point", "input_scale", "input_zero_point")
_PACKED, _PLAIN = "pack-quantized", "int-quantized"


def _group(layer: ForeignLayer) -> dict[str, Any]:
    format, is_grouped = layer.weight.format, len(layer.weight.grid.scales) > 1
    weights = {"num_bits": format.bits, "type": "int", "symmetric": format.symmetric, "dynamic": False}
    weights |= {"strategy": "group", "group_size": format.group_size} if is_grouped else {"strategy": "channel"}
    if layer.activations == "float":
        return {"format": _PACKED, "weights": weights, "input_activations": None}
    dynamic = layer.activations != "static"
    inputs = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": dynamic}
    return {
        "format": _PLAIN,
        "weights": weights,
        "input_activations": inputs | {"strategy": "token" if dynamic else "tensor"},
    }


def settings(layers: dict[str, ForeignLayer], in_float: Iterable[str]) -> dict[str, Any]:
    require_whole_groups(layers, METHOD)
    targets: dict[str, list[str]] = {}
    for name, layer in layers.items():
        targets.setdefault(json.dumps(_group(layer)), []).append(name)
    groups = [
        json.loads(group) | {"targets": names if len(targets) > 1 else ["Linear"]} for group, names in targets.items()
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": METHOD,
        "format": min(formats) if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": list(in_float),
        "kv_cache_scheme": None,
    }


def write(layer: ForeignLayer) -> Tensors:
    weight, bits = layer.weight, layer.weight.format.bits
    tensors, middle = {MARK: weight.grid.scales.T}, np.int16(1 << bits - 1)
    if layer.activations == "float":
        tensors |= {
            "weight_packed": pack_words(weight.codes.T, bits),
            "weight_shape": np.array(weight.codes.shape[::-1]),
        }
        zeros = pack_words(weight.grid.zeros, bits).T
    else:
        tensors["weight"], zeros = ((each.T - middle).astype(np.int8) for each in (weight.codes, weight.grid.zeros))
    if layer.activations == "static":
        tensors["input_scale"] = np.array([layer.step], np.float32)
    return tensors | ({} if weight.format.symmetric else {"weight_zero_point": zeros})


def check(config: Mapping[str, Any]) -> None:
    for group in config["config_groups"].values():
        weights = group["weights"]
        if weights["type"] != "int" or weights["num_bits"] not in (4, 8) or weights["strategy"] == "block":
            raise ValueError(f"it has {weights['num_bits']}-bit {weights['type']} weights by {weights['strategy']}")
        if (format := group.get("format") or config["format"]) not in (_PACKED, _PLAIN, "naive-quantized"):
            raise ValueError(f"its format is {format}")
    if config.get("transform_config") or (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("it has transforms or sparse weights")


def read(tensor: Callable[[str], np.ndarray | None], config: Mapping[str, Any]) -> ForeignLayer:
    scales, zeros, packed = tensor(MARK), tensor("weight_zero_point"), tensor("weight_packed")
    if (order := tensor("weight_g_idx")) is not None and (np.diff(order) < 0).any():
        raise ValueError("its groups are in activation order (actorder: group)")
    assert scales is not None
    scales = scales.reshape(len(scales) if scales.ndim else 1, -1)
    if packed is None:
        codes, bits = tensor("weight"), 8
        if codes is None or codes.dtype != np.int8:
            raise ValueError("its weight is neither packed nor int8")
        codes = codes.view(np.uint8) ^ 0x80
    else:
        outputs, inputs = map(int, tensor("weight_shape"))  # type: ignore[arg-type]
        bits = 4 if packed.shape[1] == -(-inputs // 8) else 8
        codes = unpack_words(packed, bits, inputs)
    if zeros is not None and zeros.dtype == np.int32:
        zeros = unpack_words(zeros.T, bits, outputs)
    elif zeros is not None:
        zeros = (zeros.reshape(scales.shape).T.astype(np.int16) + (1 << bits - 1)).astype(np.uint8)
    weight, step, offset = (
        weight_from(codes.T, scales.T, zeros, bits),
        tensor("input_scale"),
        tensor("input_zero_point"),
    )
    if step is not None and step.size == 1 and (offset is None or not offset.any()):
        return ForeignLayer(weight, "static", float(step.item()))
    rounds_inputs = packed is None and any(each.get("input_activations") for each in config["config_groups"].values())
    return ForeignLayer(weight, "int8" if rounds_inputs else "float")
