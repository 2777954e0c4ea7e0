"""Decode and prompt speed against llama.cpp and its fork ik_llama.cpp, and the memory of a loaded model."""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

from common import (
    THREADS,
    Figures,
    finish,
    paddle_quant,
    parser,
    peer,
    probe,
    rounded,
    row,
    smol,
    source_folder,
    target,
)


class Pairing(NamedTuple):
    """Our `scheme`, llama.cpp's format of about its size, and how many times as fast as that it must decode."""

    scheme: str
    peer_format: str
    least_speedup: float


PAIRINGS = (Pairing("w4a16", "Q4_0", 1.15), Pairing("w8a8", "Q8_0", 1.1))
ROTATION_ROUNDS = 5


def measure(size: str, pairing: Pairing, options: argparse.Namespace) -> None:
    folder = rounded(smol(size), pairing.scheme, options.work)
    mb_per_second = probe("bandwidth")["mb_per_second"]  # each time, since it drifts with the machine's other guests
    ours = probe("decoder", folder)
    peers = peers_rates(size, pairing.peer_format, options) if options.peer_python else {}

    share_of_bandwidth = ours["decode"] * ours["mb"] / mb_per_second  # each token reads all the weights once
    memory = [ours["mb"], ours["memory_mb"], mb_per_second / 1e3, share_of_bandwidth]
    row(size, pairing.scheme, ours["decode"], ours["prompt"], *memory)
    for name, theirs in peers.items():
        row(size, f"{name} {pairing.peer_format}", theirs["decode"], theirs["prompt"])
    for name, theirs in peers.items():
        least_speedup = pairing.least_speedup if name == "llama.cpp" else 1
        target(f"decode over {name}", ours["decode"] / theirs["decode"], ">=", least_speedup)
        target(f"prompt over {name}", ours["prompt"] / theirs["prompt"], ">=", 1)
    target("MB in memory", ours["memory_mb"], "<=", 1.15 * ours["mb"] + 50)
    if size != "135M":
        target("share of bandwidth", share_of_bandwidth, ">=", 0.85)
    if size == "135M" and pairing.scheme == "w4a16":
        against_rotated(folder, rounded(smol(size), pairing.scheme, options.work, "--rotate"))
    if size == "360M" and pairing.scheme == "w4a16":
        report = paddle_quant("eval", folder, "--eval-samples", 1, "--eval-seqlen", 64).report
        target("decode over float PaddleNLP", report["speed"]["speedup"], ">=", 1.7)


def peers_rates(size: str, format: str, options: argparse.Namespace) -> dict[str, Figures]:
    """Both run the same file."""
    source = source_folder(smol(size))
    original = peer(options.peer_python, "llama_cpp", source, options.work / size, format, THREADS).report
    fork = peer(options.peer_python, "ik_llama_cpp", original["file"], THREADS).report
    return {"llama.cpp": original, "ik_llama.cpp": fork}


def against_rotated(plain: Path, rotated: Path) -> None:
    rounds = [(probe("decoder", plain), probe("decoder", rotated)) for _ in range(ROTATION_ROUNDS)]
    for rate in ("decode", "prompt"):
        ratio = statistics.median(turned[rate] / usual[rate] for usual, turned in rounds)
        target(f"{rate} with --rotate over without", ratio, ">=", 0.95)


def main() -> None:
    arguments = parser(__doc__, peers=True)
    arguments.add_argument("--sizes", nargs="+", default=["135M", "360M", "1.7B"])
    options = arguments.parse_args()

    row("Model", "Scheme", "Decode", "Prompt", "MB", "In memory", "GB/s", "Share of that")
    for size in options.sizes:
        for pairing in PAIRINGS:
            measure(size, pairing, options)
    finish()


if __name__ == "__main__":
    main()
