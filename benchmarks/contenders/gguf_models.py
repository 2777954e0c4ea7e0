"""llama.cpp: its files of a SmolLM2 model, their fidelity, and its engine."""

import ctypes
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..processes import THREADS

CONTEXT_TOKENS = 1024
WINDOW_TOKENS = 512


def load(file: Path, **options: object) -> llama_cpp.Llama:
    threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
    return llama_cpp.Llama(str(file), n_ctx=CONTEXT_TOKENS, verbose=False, **threads, **options)


class LlamaCpp:
    def __init__(self, file: Path) -> None:
        self._models = {flash_attention: load(file, flash_attn=flash_attention) for flash_attention in (False, True)}

    def evaluate(self, steps: list[list[int]], flash_attention: bool) -> None:
        model = self._models[flash_attention]
        model.reset()
        for tokens in steps:
            model.eval(tokens)


def interleave_rotary(weight: np.ndarray, head_dim: int) -> np.ndarray:
    """Reorders each head's rows, since llama.cpp pairs neighbours where the checkpoint pairs the two halves."""
    halves = weight.reshape(-1, 2, head_dim // 2, weight.shape[1])
    return halves.swapaxes(1, 2).reshape(weight.shape)


class Converter:
    """Writes GGUF files into `folder`. After `calibrate`, they are quantized with an importance matrix."""

    def __init__(self, source: Path, folder: Path) -> None:
        torch.set_num_threads(THREADS)
        torch.set_grad_enabled(False)
        self._folder = folder
        self._tokenizer = AutoTokenizer.from_pretrained(source)
        self._model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        self._names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, self._model.config.num_hidden_layers)
        self._importance: dict[str, np.ndarray] = {}
        self._references: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._write_float16(folder / "F16.gguf")

    def _write_float16(self, file: Path) -> None:
        config = self._model.config
        writer = gguf.GGUFWriter(file, "llama")
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_vocab_size(config.vocab_size)
        writer.add_tokenizer_model("no_vocab")  # It is only ever given token ids.
        for name, parameter in self._model.named_parameters():
            values = parameter.half().numpy() if parameter.ndim == 2 else parameter.detach().numpy()
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                values = interleave_rotary(values, config.head_dim)
            writer.add_tensor(self._names.get_name(name, (".weight",)), values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def _windows(self, text: str, count: int) -> torch.Tensor:
        ids = self._tokenizer(text, add_special_tokens=False)["input_ids"]
        return torch.tensor(ids[: count * WINDOW_TOKENS]).reshape(count, WINDOW_TOKENS)

    def calibrate(self, text: str, count: int) -> None:
        """Collects each input's mean square, as llama-imatrix would if these files had a vocabulary."""
        layers = self._model.model.named_modules(prefix="model")
        names = {layer: self._names.get_name(name) for name, layer in layers if isinstance(layer, torch.nn.Linear)}

        def observe(layer: torch.nn.Linear, inputs: tuple[torch.Tensor]) -> None:
            name = f"{names[layer]}.weight"
            share = inputs[0].square().mean(dim=(0, 1)).numpy() / count
            self._importance[name] = self._importance.get(name, 0) + share

        hooks = [layer.register_forward_pre_hook(observe) for layer in names]
        for window in self._windows(text, count):
            self._model.model(window[None])
        for hook in hooks:
            hook.remove()

    def quantize(self, format: str) -> Path:
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format}")
        if self._importance:
            entry = llama_cpp.llama_model_imatrix_data
            entries = [
                entry(name.encode(), values.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), len(values))
                for name, values in self._importance.items()
            ]
            settings.imatrix = (entry * (len(entries) + 1))(*entries)  # An empty entry ends the list.
        file = self._folder / f"{format}.gguf"
        status = llama_cpp.llama_model_quantize(bytes(self._folder / "F16.gguf"), bytes(file), ctypes.byref(settings))
        assert status == 0
        return file

    def score_float(self, text: str, count: int) -> float:
        """Returns float's perplexity, and keeps its log-probabilities for `score`."""
        windows = self._windows(text, count)
        self._references = [(window, self._model(window[None]).logits[0, :-1].log_softmax(1)) for window in windows]
        losses = [torch.nn.functional.nll_loss(exact, window[1:]).item() for window, exact in self._references]
        return float(np.exp(np.mean(losses)))

    def score(self, file: Path) -> dict[str, float]:
        model = load(file, logits_all=True)
        losses = []
        divergences = []
        for window, exact in self._references:
            model.reset()
            model.eval(window.tolist())
            rounded = torch.from_numpy(model.scores[: len(exact)]).log_softmax(1)
            losses.append(torch.nn.functional.nll_loss(rounded, window[1:]).item())
            divergence = torch.nn.functional.kl_div(rounded, exact, reduction="batchmean", log_target=True)
            divergences.append(divergence.item())
        perplexity = float(np.exp(np.mean(losses)))
        return {"mb": file.stat().st_size / 1e6, "perplexity": perplexity, "kl": float(np.mean(divergences))}
