"""How llama.cpp and its fork are timed."""

import os
import statistics
import time
from collections.abc import Sequence
from typing import Protocol

REPEATS = int(os.environ.get("BENCHMARK_REPEATS", "3"))
CONTEXT_TOKENS = 1024
FIRST_ID = 1000  # past the special tokens
PROMPT_TOKENS = 512
DECODED_TOKENS = 128
SHORT_WARM_UP_TOKENS = 16


class Model(Protocol):
    def reset(self) -> None: ...

    def eval(self, tokens: list[int]) -> None: ...


def seconds_of(model: Model, calls: list[list[int]]) -> float:
    model.reset()
    start = time.perf_counter()
    for tokens in calls:
        model.eval(tokens)
    return time.perf_counter() - start


def median_rate(model: Model, calls: list[list[int]]) -> float:
    """Tokens a second, after a warm-up, which is short if only one run follows."""
    warm_up = calls if REPEATS > 1 else [calls[0][:SHORT_WARM_UP_TOKENS]]
    seconds_of(model, warm_up)
    seconds = statistics.median(seconds_of(model, calls) for _ in range(REPEATS))
    return sum(map(len, calls)) / seconds


def best_rates(models: Sequence[Model]) -> dict[str, float]:
    """Each is that of the fastest of the `models`, which differ only in their settings."""
    prompt = list(range(FIRST_ID, FIRST_ID + PROMPT_TOKENS))
    one_at_a_time = [[token] for token in prompt[:DECODED_TOKENS]]
    return {
        "prompt": max(median_rate(model, [prompt]) for model in models),
        "decode": max(median_rate(model, one_at_a_time) for model in models),
    }
