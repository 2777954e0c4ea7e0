"""What a benchmark is given, and the figures that all of them report alike."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .data import Data
from .peers import peer_versions, peers_python
from .processes import Python, Worker, product_python
from .timer import Job, Timing, alternate, stopwatch

FLOAT = "float"  # This is the title of the unquantized model's row.

Figures = dict[str, Any]
Rows = dict[str, Figures]
Choice = TypeVar("Choice")


class Result(NamedTuple):
    """A quantized folder, the report of the command that wrote it, and what that command cost."""

    folder: Path
    report: Figures
    seconds: float
    peak_mb: float

    @property
    def mb(self) -> float:
        return self.report["size"]["bytes"] / 1e6

    @property
    def float_mb(self) -> float:
        return self.report["size"]["float_bytes"] / 1e6


class Run(ExitStack):
    """One run of one benchmark. Its workers and its files end with it, so nothing stale is measured."""

    def __init__(self, work: Path, data: Data, is_quick: bool) -> None:
        super().__init__()
        self.work = work
        self.data = data
        self.is_quick = is_quick
        self.peer_versions: dict[str, str] = {}
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory(dir=work)))
        self.product = product_python(work)
        self.product.variables["PADDLE_QUANT_CACHE"] = str(self.scratch / "cache")

    @cached_property
    def peers(self) -> Python:
        python = peers_python(self.work)
        self.peer_versions = peer_versions(python)
        return python

    def choose(self, full: Choice, quick: Choice) -> Choice:
        return quick if self.is_quick else full

    def start(self, python: Python, contender: str, *arguments: object) -> Worker:
        worker = Worker(python, contender, *arguments)
        self.callback(worker.close)
        return worker

    def call(self, python: Python, function: str, *arguments: object) -> Any:
        worker = Worker(python, function, *arguments)
        worker.close()
        return worker.output

    def time(self, jobs: Mapping[str, Job], rounds: int = 7, warm_up: bool = True) -> dict[str, Timing]:
        return alternate(jobs, self.choose(rounds, 1), warm_up)

    def quantize(self, model: Path, *options: object, command: str = "quantize") -> Result:
        folder = Path(tempfile.mkdtemp(dir=self.scratch)) / "result"
        arguments = ["-m", "paddle_quant_plugin", command, model, "--work-dir", folder, "--json", *options]
        seconds, finished = stopwatch(self.product.run, *arguments)
        return Result(folder, json.loads(finished.stdout), seconds, finished.peak_mb)

    def round_to_nearest(self, model: Path, scheme: str, *options: object) -> Result:
        """Quantizes in the quickest way, since the algorithm changes neither the result's speed nor its memory."""
        return self.quantize(model, "--scheme", scheme, "--algorithm", "rtn", "--no-verify", *options)

    def write(self, name: str, text: str) -> Path:
        path = self.scratch / name
        path.write_text(text, "utf-8")
        return path

    def write_rows(self, name: str, rows: Sequence[NamedTuple]) -> Path:
        """Writes JSON Lines."""
        return self.write(name, "".join(json.dumps(row._asdict()) + "\n" for row in rows[: self.choose(None, 12)]))


def time_row(timing: Timing) -> Figures:
    return {"seconds": timing.median, "rounds": timing.seconds}


def speed_rows(timings: Mapping[str, Timing], ours: str) -> Rows:
    """Returns each contender's time, and for all but `ours` how many times as fast ours is."""
    rows = {}
    for name, timing in timings.items():
        rows[name] = time_row(timing)
        if name != ours:
            speedups = timings[ours].speedups_over(timing)
            rows[name]["lead"] = timings[ours].speedup_over(timing)
            rows[name]["lead_range"] = [min(speedups), max(speedups)]
    return rows
