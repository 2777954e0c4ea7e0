"""Times models. The rounds of models that are compared are interleaved, so that a busy moment slows all alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from .estimates import Estimate
from .report import Speed

Sample = TypeVar("Sample")

Outcome = Literal["faster", "slower", "level", "unclear"]

SPEEDUP_THRESHOLD = 1.05  # a smaller speedup is of no use
_SLOWDOWN_THRESHOLD = 0.95
_QUANTILES = (0.5, 0.9, 0.1)  # of the times, for a rate and for the ends of its spread


class Rounds(NamedTuple):
    """How many times to run the samples. The first round only warms the engine up for each shape.

    After the `minimum`, another round starts only if less than `seconds` have passed in all.
    """

    minimum: int = 3
    maximum: int = 3
    seconds: float = 0.0


_FEWEST_ROUNDS = Rounds()
THOROUGH_ROUNDS = Rounds(minimum=4, maximum=16, seconds=4.0)
QUICK_ROUNDS = Rounds(maximum=16, seconds=0.5)


def judge_speed(speed: Speed) -> Outcome:
    """Returns how a result compares with float. It claims no difference that the spread could explain."""
    assert speed.speedup and speed.speedup_spread
    if _SLOWDOWN_THRESHOLD <= speed.speedup < SPEEDUP_THRESHOLD:
        return "level"
    low, high = speed.speedup_spread
    if low <= 1 <= high:
        return "unclear"
    return "faster" if speed.speedup > 1 else "slower"


def describe_slowdown(speed: Speed, baseline: str) -> str | None:
    """Returns a note that the quantized model is no faster than the baseline, if the timing shows that."""
    slower = (
        f"The quantized model is slower than {baseline} on this machine: it runs at {speed.speedup:.2f} of its speed."
    )
    level = f"The quantized model is no faster than {baseline} on this machine."
    return {"slower": slower, "level": level}.get(judge_speed(speed))


def samples_per_second(
    models: Mapping[str, Callable[[Sample], object]], samples: Sequence[Sample], rounds: Rounds = _FEWEST_ROUNDS
) -> dict[str, Estimate]:
    """Returns each model's samples per second. Each sample counts with its median time over the rounds."""
    seconds: dict[str, list[list[float]]] = {name: [] for name in models}  # [round][sample]
    deadline = time.perf_counter() + rounds.seconds
    for done in range(rounds.maximum):
        if done >= rounds.minimum and time.perf_counter() > deadline:
            break
        for name, run in models.items():
            seconds[name].append([_time_call(run, sample) for sample in samples])
    return {name: _to_rate(times[1:]) for name, times in seconds.items()}


def _to_rate(seconds: Sequence[Sequence[float]]) -> Estimate:
    """Turns the times [round][sample] into samples per second."""
    return Estimate(*(1 / np.quantile(seconds, _QUANTILES, axis=0).mean(1)).tolist())


def _time_call(run: Callable[[Sample], object], sample: Sample) -> float:
    start = time.perf_counter()
    run(sample)
    return time.perf_counter() - start


def time_generation(generate: Callable[[Callable[[], None]], object], prompt_tokens: int, threads: int) -> Speed:
    """Times one generation of at least two tokens. `generate` takes a callback, and must call it after each token."""
    moments = [time.perf_counter()]
    generate(lambda: moments.append(time.perf_counter()))
    first_token, *later_tokens = np.diff(moments).tolist()
    decoding = _to_rate([[seconds] for seconds in later_tokens])
    return Speed(
        threads=threads,
        batch_size=1,
        prompt_tokens=prompt_tokens,
        prompt_tokens_per_second=prompt_tokens / first_token,
        tokens_per_second=decoding.value,
        spread=(decoding.low, decoding.high),
    )
