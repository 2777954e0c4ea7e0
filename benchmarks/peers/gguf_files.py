"""A SmolLM2 folder as llama.cpp's files."""

import ctypes
import json
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from safetensors import safe_open

Importance = dict[str, np.ndarray]  # each input's mean square in float32, by the name of the weight in the file


def with_neighbours_paired(weight: np.ndarray, head_dim: int) -> np.ndarray:
    """llama.cpp's rotary embedding pairs neighbours, and the checkpoint's pairs channel i with i + head_dim / 2."""
    order_in_head = np.arange(head_dim).reshape(2, -1).T.ravel()
    head_starts = np.arange(0, len(weight), head_dim)
    order = head_starts[:, None] + order_in_head
    return weight[order.ravel()]


def convert(folder: Path, target: Path) -> None:
    """Writes the checkpoint as a float16 GGUF file."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")  # it is only ever given token ids

    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    with safe_open(folder / "model.safetensors", "pt") as file:
        for name in file.keys():  # noqa: SIM118
            values = file.get_tensor(name).float().numpy()
            if name.split(".")[-2] in ("q_proj", "k_proj"):
                values = with_neighbours_paired(values, head_dim)
            if values.ndim == 2:
                values = values.astype(np.float16)
            writer.add_tensor(names.get_name(name, (".weight",)), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantized_file(folder: Path, prefix: str, format: str, importance: Importance | None = None) -> Path:
    """Each file is made once."""
    half = Path(f"{prefix}.f16.gguf")
    quantized = Path(f"{prefix}.{format}{'.imatrix' if importance else ''}.gguf")
    if not half.exists():
        convert(folder, half)
    if not quantized.exists():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format}")
        if importance:
            settings.imatrix = as_imatrix(importance)
        status = llama_cpp.llama_model_quantize(bytes(half), bytes(quantized), ctypes.byref(settings))
        assert status == 0
    return quantized


def as_imatrix(importance: Importance) -> ctypes.Array:
    entry = llama_cpp.llama_model_imatrix_data
    entries = [
        entry(name.encode(), values.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), len(values))
        for name, values in importance.items()
    ]
    return (entry * (len(entries) + 1))(*entries)  # an empty one ends the list
