"""ik_llama.cpp's speed on a GGUF file, with its weights repacked for the CPU. The figures are printed as JSON."""

import argparse
import json

from ik_llama_cpp import _ctypes_api as library  # its own classes cannot ask for repacking
from ik_llama_cpp._internals import make_batch_range
from rates import CONTEXT_TOKENS, best_rates


def load(path: str) -> int:
    library.llama_backend_init()
    settings = library.llama_model_default_params()
    settings.repack_tensors = True
    settings.use_mmap = False  # repacking writes to the weights
    settings.use_thp = True
    weights = library.llama_model_load_from_file(path.encode(), settings)
    assert weights
    return weights


class Context:
    def __init__(self, weights: int, threads: int, flash_attention: bool) -> None:
        settings = library.llama_context_default_params()
        settings.n_ctx = CONTEXT_TOKENS
        settings.n_threads = threads
        settings.n_threads_batch = threads
        settings.flash_attn = flash_attention
        self._context = library.llama_init_from_model(weights, settings)
        self._position = 0

    def reset(self) -> None:
        library.llama_kv_cache_clear(self._context)
        self._position = 0

    def eval(self, tokens: list[int]) -> None:
        batch = make_batch_range(tokens, pos_start=self._position)
        status = library.llama_decode(self._context, batch)
        assert status == 0
        library.llama_batch_free(batch)
        self._position += len(tokens)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("file")
    arguments.add_argument("threads", type=int)
    options = arguments.parse_args()

    weights = load(options.file)
    contexts = [Context(weights, options.threads, flash_attention) for flash_attention in (False, True)]
    print(json.dumps(best_rates(contexts)))


if __name__ == "__main__":
    main()
