"""Writes a quantized decoder as a Hugging Face folder, in compressed-tensors or AWQ."""

from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ..documents import write_json
from ..encoding import Tensors
from ..folder import write_weights
from .decoder import Decoder

FAMILIES = ("llama", "qwen2", "mistral", "gemma")
_SHARED_SETTINGS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("rms_norm_eps", "rope_theta", "bos_token_id", "eos_token_id", "pad_token_id"),
    *("sliding_window", "use_sliding_window", "max_window_layers"),
)


def their_name(name: str) -> str:
    return name if name.startswith("lm_head") else f"model.{name}"


def _rotary_scaling(config: Any) -> dict[str, Any] | None:
    if kind := getattr(config, "rope_scaling_type", None):
        return {"rope_type": kind.replace("dynamic_ntk", "dynamic"), "factor": float(config.rope_scaling_factor)}
    return getattr(config, "rope_scaling", None) if config.model_type == "llama" else None


def _config(decoder: Decoder) -> dict[str, Any]:
    family, config = decoder.family, decoder.family.model.config
    return {name: getattr(config, name) for name in _SHARED_SETTINGS if hasattr(config, name)} | {
        "architectures": [type(family.model).__name__],
        "max_position_embeddings": config.max_position_embeddings,
        "num_key_value_heads": family.kv_heads,
        "head_dim": family.head_dim,
        "hidden_act": family.activation.replace("gelu_tanh", "gelu_pytorch_tanh"),
        "rope_scaling": _rotary_scaling(config),
        "tie_word_embeddings": decoder.is_tied,
    }


def write_folder(decoder: Decoder, format: ModuleType, folder: Path) -> None:
    layers = {their_name(name): layer for name, layer in decoder.layers.items()}
    settings = format.settings(layers, map(their_name, dict.fromkeys([*decoder.matrices, "lm_head"])))

    def groups() -> Iterator[Tensors]:
        yield from ({their_name(name): values} for name, values in decoder.others.items())
        yield from ({f"{their_name(name)}.weight": values.T} for name, values in decoder.matrices.items())
        for name, layer in layers.items():
            yield {f"{name}.{suffix}": values for suffix, values in format.write(layer).items()}

    write_weights(
        folder, ({name: np.ascontiguousarray(x) for name, x in each.items()} for each in groups()), framework="pt"
    )
    dtype = "float16" if format.METHOD == "awq" else "float32"
    write_json(folder / "config.json", _config(decoder) | {"torch_dtype": dtype, "quantization_config": settings})
