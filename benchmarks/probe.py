"""One measurement of a quantized folder, through PaddleNLP's own interface. It is printed as JSON."""

import argparse
import gc
import json
import os
import re
import statistics
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import paddle
from common import THREADS, sentences_of
from paddlenlp.transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from paddle_quant_plugin.kernels.memory import zero_pages
from paddle_quant_plugin.nn.fused.generation import plain_decoding
from paddle_quant_plugin.workflows.dynamic.adapter import get_adapter
from paddle_quant_plugin.workflows.dynamic.result import generation_rates

REPEATS = int(os.environ.get("BENCHMARK_REPEATS", "3"))
FIRST_ID = 1000  # past the special tokens
PROMPT_TOKENS = 512
DECODED_TOKENS = 128
CACHED_TOKENS = 64
CONTEXT_TOKENS = 4096
TOKENS_AFTER_CONTEXT = 64
BYTES_PER_THREAD = 1 << 29
BANDWIDTH_ROUNDS = 5


def resident_mb() -> float:
    gc.collect()
    status = Path("/proc/self/status").read_text()
    (kibibytes,) = re.findall(r"VmRSS:\s*(\d+)", status)
    return int(kibibytes) * 1024 / 1e6


def median_seconds(work: Callable[[], object]) -> float:
    """After a run to warm up. The garbage collector stays on, as it is for a user."""
    seconds = timeit.repeat(work, setup=gc.enable, repeat=1 + REPEATS, number=1)
    return statistics.median(seconds[1:])


def token_ids(count: int) -> paddle.Tensor:
    return paddle.arange(FIRST_ID, FIRST_ID + count)[None]


def decoder(folder: str) -> dict[str, float]:
    """Megabytes in memory and on disk, and tokens a second."""
    bare_mb = resident_mb()
    model = AutoModelForCausalLM.from_pretrained(folder)
    ids = token_ids(PROMPT_TOKENS)
    model.generate(ids[:, :8], max_new_tokens=8)
    memory_mb = resident_mb() - bare_mb
    file_bytes = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))

    with plain_decoding():
        prompt_seconds = median_seconds(lambda: model.generate(ids, max_new_tokens=1))
        decoding = partial(model.generate, ids[:, :1], max_new_tokens=DECODED_TOKENS, eos_token_id=-1)
        decode_seconds = median_seconds(decoding)
    return {
        "memory_mb": memory_mb,
        "mb": file_bytes / 1e6,
        "prompt": PROMPT_TOKENS / prompt_seconds,
        "decode": DECODED_TOKENS / decode_seconds,
    }


def context(folder: str) -> dict[str, float]:
    """The cache's bytes for a token, and tokens a second after a long prompt."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    cache = model(token_ids(CACHED_TOKENS), use_cache=True)[1]
    prompt = np.arange(FIRST_ID, FIRST_ID + CONTEXT_TOKENS)
    rates = generation_rates(get_adapter(model).runner(), prompt, TOKENS_AFTER_CONTEXT)
    return {"bytes_per_token": cache.nbytes / CACHED_TOKENS, "decode": rates.decoding}


def encoder(folder: str, tsv: str, batch: str) -> dict[str, float]:
    """Mean milliseconds a sentence, in padded batches, from arrays to an array."""
    is_classifier = "SequenceClassification" in AutoConfig.from_pretrained(folder).architectures[0]
    model = (AutoModelForSequenceClassification if is_classifier else AutoModel).from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    sentences = sentences_of(Path(tsv))
    feeds = []
    for start in range(0, len(sentences), int(batch)):
        texts = sentences[start : start + int(batch)]
        ids = [tokenizer(text)["input_ids"] for text in texts]  # DistilBERT's own call does not pad
        encoded = tokenizer.pad({"input_ids": ids}, return_attention_mask=True, return_tensors="np")
        feeds.append({name: encoded[name] for name in ("input_ids", "attention_mask")})

    def run(feed: dict[str, np.ndarray]) -> np.ndarray:
        output = model(**{name: paddle.to_tensor(array) for name, array in feed.items()})
        return (output if is_classifier else output[0]).numpy()

    run(feeds[0])
    start_time = time.perf_counter()
    for feed in feeds:
        run(feed)
    return {"ms": 1e3 * (time.perf_counter() - start_time) / len(sentences)}


def bandwidth() -> dict[str, float]:
    """The threads read half a gigabyte each, on huge pages, with NumPy's vectorized maximum."""
    parts = [zero_pages(BYTES_PER_THREAD, huge=True).view(np.int32) for _ in range(THREADS)]
    for part in parts:
        part[:] = 1
    with ThreadPoolExecutor(THREADS) as pool:

        def read_all() -> None:
            list(pool.map(np.max, parts))

        seconds = min(median_seconds(read_all) for _ in range(BANDWIDTH_ROUNDS))
    return {"mb_per_second": THREADS * BYTES_PER_THREAD / 1e6 / seconds}


MEASUREMENTS = {"decoder": decoder, "context": context, "encoder": encoder, "bandwidth": bandwidth}


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("measurement", choices=MEASUREMENTS)
    arguments.add_argument(
        "paths", nargs="*", help="the folder, and an encoder's TSV file and batch size; none for bandwidth"
    )
    options = arguments.parse_args()
    measure = MEASUREMENTS[options.measurement]
    print(json.dumps(measure(*options.paths)))


if __name__ == "__main__":
    main()
