"""Other text models in w8a8: UIE through Taskflow, and an encoder-decoder's generation."""

import statistics
import sys
from pathlib import Path

from common import HERE, finish, megabytes, paddle_quant, parser, quantize, row, run, target

FLAN_T5 = "google/flan-t5-small"
ROUNDS = 3
T5_ROUNDS = 5


def probe(*arguments: object) -> float:
    return run(sys.executable, HERE / "text_probe.py", *arguments).report["seconds"]


def speedup(name: str, in_float: list[object], quantized: list[object]) -> float:
    """Of the second probe over the first, as the median of alternating rounds."""
    rounds = [(probe(*in_float), probe(*quantized)) for _ in range(ROUNDS)]
    ratio = statistics.median(slow / fast for slow, fast in rounds)
    row("", "Float, seconds", "w8a8", "Speed")
    row(name, *map(statistics.median, zip(*rounds, strict=True)), ratio)
    return ratio


def uie(work: Path) -> None:
    source = work / "uie-base-random"
    if not source.exists():
        probe("make_uie", source)
    folder = work / "uie-w8a8"
    quantize(source, folder, "--scheme", "w8a8", "--algorithm", "rtn", "--no-verify")
    for texts in ("sentences", "page"):
        ratio = speedup(f"UIE through Taskflow: {texts}", [texts, source], [texts, folder])
        target(f"UIE's speed over stock Taskflow: {texts}", ratio, ">=", 2.2)


def flan_t5(work: Path) -> None:
    folder = work / "flan-t5-w8a8"
    report = quantize(FLAN_T5, folder, "--scheme", "w8a8").report
    fidelity = report["fidelity"]
    row("flan-t5-small: MB", "KL", "Equal outputs", "Speed of generation over float")
    timings = [paddle_quant("eval", folder, "--eval-samples", 1).report["speed"] for _ in range(T5_ROUNDS)]
    ratios = [timing["speedup"] for timing in timings]
    row(megabytes(report), fidelity["kl"], fidelity["equal_outputs"], statistics.median(ratios))
    print(f"  In {T5_ROUNDS} rounds, the ratio ran from {min(ratios):.2f} to {max(ratios):.2f}.")
    target("flan-t5-small's speed over float", statistics.median(ratios), ">=", 1)


def main() -> None:
    options = parser(__doc__).parse_args()
    uie(options.work)
    flan_t5(options.work)
    finish()


if __name__ == "__main__":
    main()
