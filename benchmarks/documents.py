"""Speed and memory of PaddleX's document models with random weights, against the stock float model in the same run."""

import argparse
import sys
from pathlib import Path

from common import HERE, Figures, Finished, finish, megabytes, parser, quantize, row, run, target

VL = "PaddleOCR-VL-0.9B"
OTHERS = ("PP-DocBee-2B", "PP-DocBee2-3B", "PP-Chart2Table")
SCHEMES = ("w8a8", "w8a16", "w4a16")
SMALLEST = (336, 336)  # 576 patches
LARGEST = (896, 1120)  # 5,120 patches
NEW_TOKENS = 64
CROPS = 8


def probe(*arguments: object) -> Finished:
    return run(sys.executable, HERE / "documents_probe.py", *arguments)


def float_folder(name: str, work: Path) -> Path:
    folder = work / name
    if not folder.exists():
        probe("write", name, folder)
    return folder


def rounded(name: str, scheme: str, work: Path) -> Path:
    """The algorithm changes neither speed nor memory."""
    folder = work / f"{name}-{scheme}-rtn"
    if not folder.exists():
        quantize(float_folder(name, work), folder, "--scheme", scheme, "--algorithm", "rtn", "--no-verify")
    return folder


def timed(title: str, name: str, folder: Path, size: tuple[int, int], exact: Figures | None, *flags: str) -> Figures:
    """Prints the row of one crop. `exact` are the figures of float."""
    finished = probe("time", name, folder, *size, NEW_TOKENS, *flags)
    seconds = finished.report
    speedup = (exact or seconds)["total"] / seconds["total"]
    row(title, seconds["tower"], seconds["prefill"], seconds["decoding"], seconds["total"], speedup, finished.peak_mb)
    return seconds | {"speedup": speedup, "peak_mb": finished.peak_mb}


def heading(title: str) -> None:
    row(title, "Tower, s", "Prefill", "Decoding", "Total", "Speed", "Peak MB")


def one_crop(options: argparse.Namespace) -> None:
    source = float_folder(VL, options.work)
    heading("576 patches")
    exact = timed("float", VL, source, SMALLEST, None)
    ours = {scheme: timed(scheme, VL, rounded(VL, scheme, options.work), SMALLEST, exact) for scheme in SCHEMES}
    timed("w8a8, by pq.quantize", VL, source, SMALLEST, exact, "--in-memory")
    target("w8a8: speed", ours["w8a8"]["speedup"], ">=", 6)
    target("w8a8: peak MB", ours["w8a8"]["peak_mb"], "<=", 1800)

    heading("5,120 patches")
    exact = timed("float", VL, source, LARGEST, None, "--once")
    largest = timed("w8a8", VL, rounded(VL, "w8a8", options.work), LARGEST, exact, "--once")
    target("largest crop: peak MB", largest["peak_mb"], "<=", 2200)


def several_crops(options: argparse.Namespace) -> None:
    row("Decoding eight crops", "One by one, s", "Together", "Speed", "Same text")
    for scheme in ("w8a8", "w4a16"):
        seconds = probe("together", VL, rounded(VL, scheme, options.work), *SMALLEST, NEW_TOKENS, CROPS).report
        speedup = seconds["one_by_one"] / seconds["together"]
        row(scheme, seconds["one_by_one"], seconds["together"], speedup, seconds["is_same_text"])
        target(f"{scheme}: the same text", seconds["is_same_text"], ">=", True)
        if scheme == "w8a8":
            target("together: speed", speedup, ">=", 3)


def quantizing(options: argparse.Namespace) -> None:
    finished = quantize(float_folder(VL, options.work), options.work / f"{VL}-w8a8", "--scheme", "w8a8")
    row("Seconds to quantize and check", "Peak MB", "MB")
    row(finished.seconds, finished.peak_mb, megabytes(finished.report))
    target("quantizing: peak MB", finished.peak_mb, "<", 3000)


def other_models(options: argparse.Namespace) -> None:
    for name in OTHERS:
        heading(name)
        exact = timed("float", name, float_folder(name, options.work), SMALLEST, None, "--once")
        for scheme in SCHEMES:
            ours = timed(scheme, name, rounded(name, scheme, options.work), SMALLEST, exact, "--once")
            target(f"{name} in {scheme}: speed", ours["speedup"], ">=", 1)


PARTS = {"one": one_crop, "several": several_crops, "quantizing": quantizing, "others": other_models}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = arguments.parse_args()
    options.work = options.work.absolute()
    for part in options.parts:
        PARTS[part](options)
    finish()


if __name__ == "__main__":
    main()
