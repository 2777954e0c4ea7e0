"""llama.cpp on a SmolLM2 folder: speed, or perplexity if given a text.

usage: llama_cpp_peer.py MODEL_FOLDER GGUF_PREFIX {Q4_0,Q4_K_M,Q8_0} THREADS [TEXT]
"""

import ctypes
import json
import os
import sys
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from safetensors import safe_open
from tokenizers import Tokenizer

REPEATS = int(os.environ.get("BENCHMARK_REPEATS", "3"))


def convert(folder: Path, target: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(target, "llama")
    for setter, key in (
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_rope_freq_base, "rope_theta"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_vocab_size, "vocab_size"),
    ):
        setter(config[key])
    writer.add_tokenizer_model("no_vocab")  # it is only ever given token ids
    names, dim = (
        gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]),
        config["hidden_size"] // config["num_attention_heads"],
    )
    # llama.cpp's rotary embedding pairs neighbours, and the checkpoint's pairs channel i with i + dim / 2.
    paired = np.arange(dim).reshape(2, -1).T.ravel()
    with safe_open(folder / "model.safetensors", "pt") as file:
        for name in file.keys():  # noqa: SIM118
            values = file.get_tensor(name).float().numpy()
            if name.split(".")[-2] in ("q_proj", "k_proj"):
                values = values[(np.arange(0, len(values), dim)[:, None] + paired).ravel()]
            writer.add_tensor(names.get_name(name, (".weight",)), values.astype("f2") if values.ndim == 2 else values)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()


def median_rate(model: llama_cpp.Llama, calls: list[list[int]]) -> float:
    """After a warm-up, which is short if only one run follows."""
    seconds = []
    for run in [calls if REPEATS > 1 else [calls[0][:16]], *[calls] * REPEATS]:
        model.reset()
        start = time.perf_counter()
        for tokens in run:
            model.eval(tokens)
        seconds.append(time.perf_counter() - start)
    return sum(map(len, calls)) / float(np.median(seconds[1:]))


def perplexity(model: llama_cpp.Llama, ids: list[int]) -> float:
    from scipy.special import log_softmax

    total = 0.0
    for start in range(0, 16 * 512, 512):
        model.reset()
        model.eval(ids[start : start + 512])
        total -= log_softmax(model.scores[:511], 1)[range(511), ids[start + 1 : start + 512]].mean()
    return float(np.exp(total / 16))


def main(folder: str, prefix: str, kind: str, threads: str, text: str = "") -> None:
    half, small = Path(f"{prefix}.f16.gguf"), Path(f"{prefix}.{kind}.gguf")
    if not half.exists():
        convert(Path(folder), half)
    if not small.exists():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        assert llama_cpp.llama_model_quantize(bytes(half), bytes(small), ctypes.byref(settings)) == 0
    options = {"n_ctx": 1024, "n_threads": int(threads), "n_threads_batch": int(threads), "verbose": False}
    result = {"mb": small.stat().st_size / 1e6}
    if text:
        ids = (
            Tokenizer.from_file(f"{folder}/tokenizer.json")
            .encode(Path(text).read_text("utf-8"), add_special_tokens=False)
            .ids
        )
        result["perplexity"] = perplexity(llama_cpp.Llama(str(small), logits_all=True, **options), ids)
    else:
        models, ids = (
            [llama_cpp.Llama(str(small), flash_attn=each, **options) for each in (False, True)],
            list(range(1000, 1512)),
        )
        for name, calls in (("prompt", [ids]), ("decode", [[each] for each in ids[:128]])):
            result[name] = max(median_rate(model, calls) for model in models)
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
