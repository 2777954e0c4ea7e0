"""llama.cpp's speed on a SmolLM2 folder, with flash attention or without it. The figures are printed as JSON."""

import argparse
import json
from pathlib import Path

import llama_cpp
from gguf_files import quantized_file
from rates import CONTEXT_TOKENS, best_rates


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("folder", type=Path)
    arguments.add_argument("prefix", help="what the paths of the GGUF files start with")
    arguments.add_argument("format", help="such as Q4_0 or Q8_0")
    arguments.add_argument("threads", type=int)
    options = arguments.parse_args()

    path = str(quantized_file(options.folder, options.prefix, options.format))
    settings = {"n_ctx": CONTEXT_TOKENS, "n_threads": options.threads, "n_threads_batch": options.threads}
    models = [llama_cpp.Llama(path, flash_attn=flash, verbose=False, **settings) for flash in (False, True)]
    print(json.dumps({"file": path, **best_rates(models)}))


if __name__ == "__main__":
    main()
