"""The folder of PaddleNLP's fused GPU inference, a8w8 and a8w8c8. Its scale files hold ranges, not steps."""

import json
from pathlib import Path

import numpy as np
import paddlenlp

from ...errors import QuantizationError
from ..documents import read_json, write_json
from ..folder import write_weights
from ..skeleton import stored_config
from .decoder import Decoder

FAMILIES = ("llama", "qwen2")
_TOP = 127
_READ_INPUTS = ("q_proj", "o_proj", "gate_proj", "down_proj")


def _check_fit(decoder: Decoder) -> bool:
    """Returns whether the cache is int8. A key that the host misses means float to it, without a word."""
    formats = decoder.family.base._fusion.cache_formats
    fits = all(
        x.activations == "static" and x.weight.format.bits == 8 and len(x.weight.grid.scales) == 1
        for x in decoder.layers.values()
    )
    if not fits or decoder.matrices.keys() - {"lm_head"}:
        raise QuantizationError(
            "PaddleNLP's fused inference takes every projection in int8 per channel, with static activations. "
            "Quantize again with --scheme w8a8 --static-activations, and no budget or exclusion."
        )
    if any(each.int8 for each in formats) and any(each.steps is None for each in formats):
        raise QuantizationError(
            "PaddleNLP's fused inference takes static KV scales in every layer. "
            "Quantize again with --scheme w8a8+kvint8 --static-activations --static-kv."
        )
    return formats[0].int8


def write_folder(decoder: Decoder, folder: Path) -> None:
    family, has_cache = decoder.family, _check_fit(decoder)
    layers = {family.prefix + name: layer for name, layer in decoder.layers.items()}
    tensors = {f"{name}.weight": (layer.weight.codes ^ 0x80).view(np.int8) for name, layer in layers.items()}
    tensors |= {family.prefix + name: values for name, values in decoder.others.items()}
    tensors["lm_head.weight"] = decoder.matrices.get("lm_head", decoder.others["embed_tokens.weight"].T)
    write_weights(folder, ({name: np.ascontiguousarray(each)} for name, each in tensors.items()), framework="np")
    weights = {f"{name}.weight_quanter": (_TOP * x.weight.grid.scales[0]).tolist() for name, x in layers.items()}
    write_json(folder / "weight_scales.json", weights)
    inputs = {f"{name}.activation_quanter": _TOP * x.step for name, x in layers.items() if name.endswith(_READ_INPUTS)}
    write_json(folder / "act_scales.json", inputs)
    if has_cache:
        ranges = {
            f"{name}.cache{letter}_matmul.activation_quanter": (_TOP * steps)
            .repeat(family.heads // family.kv_heads)
            .tolist()
            for name, format in zip(family.attention_names(), family.base._fusion.cache_formats, strict=True)
            for letter, steps in zip("kv", format.steps, strict=True)
        }
        write_json(folder / "cachekv_scales.json", ranges)
    changes = {
        "dtype": "float16",
        "tie_word_embeddings": False,
        "fuse_attention_qkv": False,
        "fuse_attention_ffn": False,
    }
    settings = {"quant_type": "a8w8c8" if has_cache else "a8w8"}
    write_json(folder / "config.json", stored_config(family.model) | changes | {"quantization_config": settings})


def check_scales(decoder: Decoder, folder: Path) -> None:
    """With the host's own loaders and key tables, which mark a key that they miss with -1."""
    from paddlenlp.experimental import model_utils as host

    family, count = decoder.family, len(decoder.family.block_names)
    keys = json.loads(
        Path(
            paddlenlp.__path__[0], f"experimental/transformers/{family.architecture.name}/ptq_scales_map.json"
        ).read_text()
    )
    loaded = [
        host.ActScalesLoader(folder / "act_scales.json", keys["act_scale"], count),
        host.WeightScalesLoader(folder / "weight_scales.json", keys["weight_scale"], count),
    ]
    if read_json(folder / "config.json")["quantization_config"]["quant_type"].endswith("c8"):
        loaded.append(
            host.CacheScaleLoader(
                folder / "cachekv_scales.json", keys["cachekv_scale"], count, family.heads, family.kv_heads
            )
        )
    if missed := next((name for each in loaded for name, scales in each.scale.items() if (scales < 0).any()), None):
        raise QuantizationError(f"This PaddleNLP does not find its {missed} in the export. Use paddlenlp 3.0.0b4.")
