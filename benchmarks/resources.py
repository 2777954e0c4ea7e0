"""What the tool itself costs: start-up, the README's command, and peak memory."""

import statistics
import subprocess
import sys
import time

from common import finish, parser, quantize, smol, source_folder, target

PARTS = ("start", "readme", "samples", "large")
HOOK = (
    "import os, time; t = time.perf_counter(); import paddle_quant_plugin.hosts.startup as s; s.on_start(); "
    "print(time.perf_counter() - t)"
)

arguments = parser(__doc__, data=True)
arguments.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
options = arguments.parse_args()
calibrated = "--scheme", "w4a16", "--calib", options.data / "wikitext2-valid.txt"


def help_seconds() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "paddle_quant_plugin", "--help"], capture_output=True, check=True)
    return time.perf_counter() - start


if "start" in options.parts:
    import paddle_quant_plugin

    top = paddle_quant_plugin.__path__[0] + "/.."
    hook = statistics.median(
        float(subprocess.check_output([sys.executable, "-S", "-c", HOOK], cwd=top)) for _ in range(21)
    )
    target("ms that the start-up hook takes", 1e3 * hook, "<", 5)
    target("seconds of --help", statistics.median(help_seconds() for _ in range(9)), "<", 0.5)
if "readme" in options.parts:
    source_folder(smol("135M"))
    report = quantize(smol("135M"), options.work / "smol-int8", "--scheme", "w8a8")
    target("seconds of the README's command", report["seconds"], "<=", 180)
if "samples" in options.parts:
    budget = 16
    few, many = (
        quantize(
            smol("135M"),
            options.work / "samples",
            *calibrated,
            "--calib-samples",
            count,
            "--memory-budget",
            budget,
            "--no-verify",
        )
        for count in (8, 80)
    )
    assert many["calibration"]["samples"] == 80
    target(
        f"MB that ten times the samples add to a peak of {few['peak_mb']:.0f}",
        many["peak_mb"] - few["peak_mb"],
        "<=",
        budget,
    )
if "large" in options.parts:
    report = quantize(smol("1.7B"), options.work / "large", *calibrated, "--calib-samples", 8)
    target(
        f"peak MB of 1.7B, check included ({report['seconds']:.0f} s, KL {report['fidelity']['kl']:.3f})",
        report["peak_mb"],
        "<=",
        3000,
    )
finish()
