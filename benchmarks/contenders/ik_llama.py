"""ik_llama.cpp, with its weights repacked for the CPU."""

import os
from pathlib import Path

from ik_llama_cpp import _ctypes_api as library  # Its own classes cannot ask for repacking.
from ik_llama_cpp._internals import make_batch_range

from ..processes import THREADS

CONTEXT_TOKENS = 1024


class IkLlamaCpp:
    def __init__(self, file: Path) -> None:
        if "vnni" in Path("/proc/cpuinfo").read_text() and "IK_LLAMA_CPP_LIB_PATH" not in os.environ:
            raise SystemExit("ik_llama.cpp's wheel has no VNNI, so it would be a weak peer; see requirements.txt.")
        library.llama_backend_init()
        settings = library.llama_model_default_params()
        settings.repack_tensors = True
        settings.use_mmap = False  # Repacking writes to the weights.
        settings.use_thp = True
        weights = library.llama_model_load_from_file(bytes(file), settings)
        assert weights

        self._contexts = {}
        for flash_attention in (False, True):
            settings = library.llama_context_default_params()
            settings.n_ctx = CONTEXT_TOKENS
            settings.n_threads = THREADS
            settings.n_threads_batch = THREADS
            settings.flash_attn = flash_attention
            self._contexts[flash_attention] = library.llama_init_from_model(weights, settings)

    def evaluate(self, steps: list[list[int]], flash_attention: bool) -> None:
        context = self._contexts[flash_attention]
        library.llama_kv_cache_clear(context)
        position = 0
        for tokens in steps:
            batch = make_batch_range(tokens, pos_start=position)
            status = library.llama_decode(context, batch)
            assert status == 0
            library.llama_batch_free(batch)
            position += len(tokens)
