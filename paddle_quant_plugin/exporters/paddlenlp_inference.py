"""Exports the format paddlenlp: a folder for PaddleNLP's fused GPU inference, in its modes a8w8 and a8w8c8.

The scale files hold 127 × scale. In the code, a `step` is a static scale of an activation or of the KV cache.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddlenlp
import paddlenlp.transformers as zoo

from ..checkpoints.encoding import Tensors
from ..errors import QuantizationError
from ..importers.hugging_face.attention import find_attention_layers
from ..nn.surgery import join_path
from ..numerics.activations import INT8_MAX
from ..plugin_api import Export, ModelView
from ..result_files import CONFIG_NAME
from ..runtime.model_folders import copy_files, read_json, write_json
from ..runtime.staging import scratch_folder
from ..workflows.dynamic.adapter import get_adapter
from .decoder import EMBEDDING, HEAD, DecoderWeights, split_decoder, write_tensors

_FIRST_READERS = ("q_proj", "o_proj", "gate_proj", "down_proj")  # PaddleNLP reads each input's scale from these
_WEIGHT_SCALES = "weight_scales.json"
_INPUT_SCALES = "act_scales.json"
_CACHE_SCALES = "cachekv_scales.json"
_CONFIG_CHANGES = {
    "dtype": "float16",
    "tie_word_embeddings": False,
    "fuse_attention_qkv": False,
    "fuse_attention_ffn": False,
}


def write_fused_inference(job: Export) -> dict[str, Any]:
    """Writes the weights, scale files and config, checks that PaddleNLP finds every scale, and returns the report."""
    view = job.quantized
    decoder = split_decoder(view, "paddlenlp")
    _check_supported(view, decoder, any(getattr(layer, "window", None) for layer in find_attention_layers(job.model)))
    tensors = _tensors(view, decoder)
    size = write_tensors(job.folder, ({name: array} for name, array in tensors.items()), framework="np")
    _write_scales(view, decoder, job.folder)
    settings = {"quant_type": "a8w8c8" if view.kv_cache else "a8w8"}
    get_adapter(job.model).write_config(job.folder)
    config = read_json(job.folder / CONFIG_NAME)
    write_json(job.folder / CONFIG_NAME, config | _CONFIG_CHANGES | {"quantization_config": settings})
    _check_scales(view, job.folder)
    copy_files(job.companions, job.folder)
    note = "PaddleNLP's loaders read its scales. Running it takes a GPU and paddlenlp_ops."
    return {"bytes": size, "notes": [note], "warnings": list(_warnings(job.folder))}


def _warnings(folder: Path) -> Iterator[str]:
    """Yields the reasons why the export would not run as it is in this environment."""
    if not hasattr(paddle.incubate.nn.functional, "fused_moe"):
        yield (
            f"PaddleNLP's fused inference imports fused_moe, which Paddle {paddle.__version__} lacks. "
            "Run the export in an environment of its own, with Paddle 3.0."
        )
    if not _opens_with_auto_tokenizer(folder):
        yield (
            "PaddleNLP's fused inference opens the tokenizer with AutoTokenizer, which fails on this model's files. "
            "Save a PaddleNLP tokenizer into the export."
        )


def _check_supported(view: ModelView, decoder: DecoderWeights, has_window: bool) -> None:
    """Refuses a model that the fused inference would run wrongly. It silently treats a missing scale as float."""
    is_static_int8 = all(
        layer.activations == "static" and layer.weight.format.bits == 8 and len(layer.weight.grid.scales) == 1
        for layer in decoder.layers.values()
    )
    if not is_static_int8 or decoder.float_matrices.keys() - {HEAD}:
        raise QuantizationError(
            "PaddleNLP's fused inference takes every projection in int8 per channel, with static activations. "
            "Quantize again with --scheme w8a8 --static-activations, and no budget or exclusion."
        )
    config = view.config
    if config["head_dim"] * config["num_attention_heads"] != config["hidden_size"] or has_window:
        raise QuantizationError(
            "PaddleNLP's fused inference has no sliding window, and takes head_dim to be hidden_size / "
            "num_attention_heads, so it would run this model wrong. Export it as compressed-tensors."
        )
    scaling = config.get("rope_scaling") or {}
    if scaling.get("rope_type") in ("linear", "dynamic", "ntk") and scaling.get("factor") != 1:
        raise QuantizationError(
            f"PaddleNLP's fused inference ignores this model's {scaling['rope_type']} rotary scaling, and would run "
            "it wrong. Export it as compressed-tensors."
        )
    static_caches = sum(steps is not None for steps in view.kv_cache.values())
    if view.kv_cache and static_caches < config["num_hidden_layers"]:
        raise QuantizationError(
            "PaddleNLP's fused inference takes static KV scales in every layer. "
            "Quantize again with --scheme w8a8+kvint8 --static-activations --static-kv."
        )


def _tensors(view: ModelView, decoder: DecoderWeights) -> Tensors:
    """Returns the tensors under PaddleNLP's names, with the projections as signed int8 and an untied head."""
    tensors = {f"{name}.weight": (layer.weight.codes ^ 0x80).view(np.int8) for name, layer in decoder.layers.items()}
    in_base = {join_path(view.base_path, name): values for name, values in (tensors | decoder.others).items()}
    return in_base | {f"{HEAD}.weight": decoder.float_matrices.get(HEAD, decoder.others[f"{EMBEDDING}.weight"].T)}


def _write_scales(view: ModelView, decoder: DecoderWeights, folder: Path) -> None:
    weights = {}
    inputs = {}
    for name, layer in decoder.layers.items():
        path = join_path(view.base_path, name)
        weights[f"{path}.weight_quanter"] = (INT8_MAX * layer.weight.grid.scales[0]).tolist()
        if name.endswith(_FIRST_READERS):
            inputs[f"{path}.activation_quanter"] = INT8_MAX * layer.step
    write_json(folder / _WEIGHT_SCALES, weights)
    write_json(folder / _INPUT_SCALES, inputs)

    caches = {}
    queries_per_key = view.config["num_attention_heads"] // view.config["num_key_value_heads"]
    for attention, steps in view.kv_cache.items():
        assert steps is not None
        key_ranges, value_ranges = (INT8_MAX * steps).repeat(queries_per_key, axis=1).tolist()
        caches[f"{attention}.cachek_matmul.activation_quanter"] = key_ranges
        caches[f"{attention}.cachev_matmul.activation_quanter"] = value_ranges
    if caches:
        write_json(folder / _CACHE_SCALES, caches)


def _check_scales(view: ModelView, folder: Path) -> None:
    """Reads the scales back with PaddleNLP's own loaders and key tables, which give -1 for a key that they miss."""
    from paddlenlp.experimental import model_utils as host

    blocks = view.config["num_hidden_layers"]
    keys = read_json(Path(paddlenlp.__path__[0], f"experimental/transformers/{view.family}/ptq_scales_map.json"))
    loaders = [
        host.ActScalesLoader(folder / _INPUT_SCALES, keys["act_scale"], blocks),
        host.WeightScalesLoader(folder / _WEIGHT_SCALES, keys["weight_scale"], blocks),
    ]
    if view.kv_cache:
        heads = view.config["num_attention_heads"], view.config["num_key_value_heads"]
        loaders.append(host.CacheScaleLoader(folder / _CACHE_SCALES, keys["cachekv_scale"], blocks, *heads))
    for loader in loaders:
        for name, scales in loader.scale.items():
            if (scales < 0).any():
                raise QuantizationError(
                    f"This PaddleNLP does not find its {name} in the export. Use paddlenlp 3.0.0b4."
                )


def _opens_with_auto_tokenizer(model_folder: Path) -> bool:
    with scratch_folder() as scratch:
        folder = shutil.copytree(model_folder, scratch / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
        try:
            zoo.AutoTokenizer.from_pretrained(str(folder))
        except Exception:
            return False
    return True
