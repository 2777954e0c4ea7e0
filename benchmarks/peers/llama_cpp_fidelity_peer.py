"""llama.cpp's perplexity and KL, with an importance matrix from the calibration text. They are printed as JSON."""

import argparse
import json
from collections import defaultdict
from functools import partial
from pathlib import Path

import gguf
import llama_cpp
import torch
from gguf_files import Importance, quantized_file
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

CALIBRATION_WINDOWS = 32
TEST_WINDOWS = 16
WINDOW_TOKENS = 512
CHARACTERS = 200_000  # enough to fill the windows


def windows_of(folder: Path, text: Path, count: int) -> torch.Tensor:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(text.read_text("utf-8")[:CHARACTERS], add_special_tokens=False)["input_ids"]
    return torch.tensor(ids[: count * WINDOW_TOKENS]).reshape(count, WINDOW_TOKENS)


def importance_of(model: PreTrainedModel, windows: torch.Tensor) -> Importance:
    """What llama-imatrix collects. That program needs a vocabulary, which our GGUF files lack."""
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    sums = defaultdict(float)

    def observe(name: str, layer: torch.nn.Linear, inputs: tuple[torch.Tensor]) -> None:
        sums[name] += inputs[0].square().sum(dim=(0, 1))

    hooks = [
        layer.register_forward_pre_hook(partial(observe, f"{names.get_name(f'model.{name}')}.weight"))
        for name, layer in model.model.named_modules()
        if isinstance(layer, torch.nn.Linear)
    ]
    for window in windows:
        model.model(window[None])
    for hook in hooks:
        hook.remove()
    return {name: (total / windows.numel()).numpy() for name, total in sums.items()}


def fidelity(path: Path, expected: list[torch.Tensor], windows: torch.Tensor, threads: int) -> dict[str, float]:
    """`expected` are the float model's log-probabilities for each window."""
    model = llama_cpp.Llama(
        str(path), n_ctx=WINDOW_TOKENS, n_threads=threads, n_threads_batch=threads, logits_all=True, verbose=False
    )
    loss = 0.0
    kl = 0.0
    for window, exact in zip(windows, expected, strict=True):
        model.reset()
        model.eval(window.tolist())
        rounded = torch.from_numpy(model.scores[: len(exact)]).log_softmax(1)
        loss += torch.nn.functional.nll_loss(rounded, window[1:])
        kl += torch.nn.functional.kl_div(rounded, exact, reduction="batchmean", log_target=True)
    return {
        "mb": path.stat().st_size / 1e6,
        "perplexity": float(torch.exp(loss / len(windows))),
        "kl": float(kl / len(windows)),
    }


@torch.no_grad()
def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("folder", type=Path)
    arguments.add_argument("prefix", help="what the paths of the GGUF files start with")
    arguments.add_argument("threads", type=int)
    arguments.add_argument("calibration_text", type=Path)
    arguments.add_argument("test_text", type=Path)
    arguments.add_argument("formats", nargs="+", help="such as Q4_0 or Q4_K_M")
    options = arguments.parse_args()

    torch.set_num_threads(options.threads)
    model = AutoModelForCausalLM.from_pretrained(options.folder, dtype=torch.float32)
    importance = importance_of(model, windows_of(options.folder, options.calibration_text, CALIBRATION_WINDOWS))
    windows = windows_of(options.folder, options.test_text, TEST_WINDOWS)
    expected = [model(window[None]).logits[0, :-1].log_softmax(1) for window in windows]
    figures = {}
    for format in options.formats:
        path = quantized_file(options.folder, options.prefix, format, importance)
        figures[format] = fidelity(path, expected, windows, options.threads)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
