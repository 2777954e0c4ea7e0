"""The one timer: a stopwatch, alternating rounds, and the medians that are taken of them."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

PAUSE_SECONDS = 0.2  # The last contender's idle threads stop spinning within this time.


class Timed(NamedTuple):
    seconds: float
    output: Any


class Timing(NamedTuple):
    """The seconds that one job took in each round, and what it returned in the last."""

    seconds: list[float]
    output: Any

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def speedups_over(self, other: "Timing") -> list[float]:
        """Returns a ratio for each round. Both times of a ratio are taken together, so a drift in speed cancels."""
        return [theirs / ours for ours, theirs in zip(self.seconds, other.seconds, strict=True)]

    def speedup_over(self, other: "Timing") -> float:
        return statistics.median(self.speedups_over(other))


Job = Callable[[], Timed]


def stopwatch(work: Callable[..., Any], *arguments: object) -> Timed:
    start = time.perf_counter()
    output = work(*arguments)
    return Timed(time.perf_counter() - start, output)


def alternate(
    jobs: Mapping[str, Job], rounds: int, warm_up: bool = True, pause: float = PAUSE_SECONDS
) -> dict[str, Timing]:
    """Runs every job once a round, in the reverse of the last round's order. A round to `warm_up` is not counted."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    outputs = {}
    order = list(jobs)
    for _ in range(rounds + 1 if warm_up else rounds):
        for name in order:
            time.sleep(pause)
            timed = jobs[name]()
            seconds[name].append(timed.seconds)
            outputs[name] = timed.output
        order.reverse()
    return {name: Timing(seconds[name][-rounds:], outputs[name]) for name in jobs}
