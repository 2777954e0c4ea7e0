"""What the tool itself costs."""

from functools import partial

from ..run import Rows, Run, time_row
from ..timer import stopwatch
from .language import smol


def resources(run: Run) -> Rows:
    commands = {"Starting Python, hook included": ["-c", "pass"], "--help": ["-m", "paddle_quant_plugin", "--help"]}
    timings = run.time({name: partial(stopwatch, run.product.run, *words) for name, words in commands.items()})
    rows = {name: time_row(timing) for name, timing in timings.items()}

    calibrated = ["--scheme", "w4a16", "--calib", run.data.calibration_text(), "--calib-samples"]
    budget = ["--memory-budget", "16MB", "--no-verify"]
    runs = {
        "The README's command": ("135M", ["--scheme", "w8a8"]),
        "135M in w4a16, 8 samples, --memory-budget 16MB": ("135M", [*calibrated, 8, *budget]),
        "The same on 80 samples": ("135M", [*calibrated, 80, *budget]),
        "1.7B in w4a16, 8 samples, with the check": ("1.7B", [*calibrated, 8]),
    }
    quick_runs = {"Rounding": ("135M", [*calibrated, 1, *budget, "--algorithm", "rtn"])}
    for name, (size, options) in run.choose(runs, quick_runs).items():
        result = run.quantize(smol(size), *options)
        rows[name] = {"seconds": result.seconds, "peak_mb": result.peak_mb}
    return rows
