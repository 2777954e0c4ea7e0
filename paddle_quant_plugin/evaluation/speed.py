"""The one timer. Models that are compared take turns, so that a busy moment slows all alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

Sample = TypeVar("Sample")

NO_FASTER = 1.05  # a smaller speedup may be noise
SLOWER = 0.95


class Rounds(NamedTuple):
    """Past the `fewest`, another round starts only while `seconds` have not passed."""

    fewest: int = 1
    most: int = 1
    seconds: float = 0.0
    warms_up: bool = True


ONCE = Rounds()
ONCE_MORE = Rounds(warms_up=False)  # for models that have just run on these samples
# The first round warms an engine up for each shape, and the median discards it.
SEVERAL = Rounds(fewest=4, most=16, seconds=4.0)
BRIEFLY = Rounds(fewest=3, most=16, seconds=1.0)


def slowness(speedup: float, baseline: str) -> str | None:
    """In words, unless the quantized model is faster."""
    if speedup < SLOWER:
        return f"The quantized model is slower than {baseline} on this machine: it runs at {speedup:.2f} of its speed."
    if speedup < NO_FASTER:
        return f"The quantized model is no faster than {baseline} on this machine."
    return None


class Stopwatch:
    def __init__(self) -> None:
        self.laps: list[float] = []
        self._last = time.perf_counter()

    def lap(self) -> None:
        now = time.perf_counter()
        self.laps.append(now - self._last)
        self._last = now


class TokenRates(NamedTuple):
    """Tokens a second, for a prompt of `prompt_tokens`."""

    prompt: float
    decoding: float
    prompt_tokens: int


def samples_per_second(
    models: Mapping[str, Callable[[Sample], object]], samples: Sequence[Sample], rounds: Rounds = ONCE
) -> dict[str, float]:
    """Each sample counts with its median time over the rounds."""
    if rounds.warms_up:
        for run in models.values():
            run(samples[0])
    laps: dict[str, list[list[float]]] = {name: [] for name in models}
    deadline = time.perf_counter() + rounds.seconds
    for done in range(rounds.most):
        if done >= rounds.fewest and time.perf_counter() > deadline:
            break
        for name, run in models.items():
            stopwatch = Stopwatch()
            for sample in samples:
                run(sample)
                stopwatch.lap()
            laps[name].append(stopwatch.laps)
    return {name: len(samples) / _total_of_medians(by_round) for name, by_round in laps.items()}


def _total_of_medians(by_round: list[list[float]]) -> float:
    return sum(map(statistics.median, zip(*by_round, strict=True)))


def token_rates(generate: Callable[[Callable[[], None]], object], prompt_tokens: int) -> TokenRates:
    """`generate` calls the function that it is given after each new token, of which there are at least two."""
    stopwatch = Stopwatch()
    generate(stopwatch.lap)
    first_token, *later_tokens = stopwatch.laps
    return TokenRates(prompt_tokens / first_token, 1 / statistics.median(later_tokens), prompt_tokens)
