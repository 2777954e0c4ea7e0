"""Size, perplexity and KL of each scheme and algorithm on WikiText-2, and the time that quantizing takes."""

import argparse
from pathlib import Path
from typing import NamedTuple

from common import (
    THREADS,
    Figures,
    finish,
    megabytes,
    paddle_quant,
    parser,
    peer,
    quantize,
    row,
    sentences_of,
    smol,
    source_folder,
    target,
)


class Row(NamedTuple):
    """A way to quantize, and its targets.

    Attributes:
        flags: The options of `quantize`. `{most_mb}` stands for the limit on the size.
        calibrates: Whether it calibrates on WikiText-2.
        most_mb: The limit on the size, for the models that have one.
        most_kl: The limit on the KL divergence.
    """

    flags: str
    calibrates: bool
    most_mb: dict[str, int]
    most_kl: float | None = None


INT8_MB = {"135M": 150}
INT4_MB = {"135M": 90}
BUDGET_MB = {"135M": 105, "360M": 265}  # each is about the size of llama.cpp's Q4_K_M
ROWS = {
    "w8a8-rtn": Row("--scheme w8a8 --algorithm rtn", calibrates=False, most_mb=INT8_MB, most_kl=0.012),
    "w8a8": Row("--scheme w8a8", calibrates=True, most_mb=INT8_MB, most_kl=0.008),
    "w8a8-static": Row("--scheme w8a8 --static-activations", calibrates=True, most_mb={}),
    "w8a8-rotate": Row("--scheme w8a8 --rotate", calibrates=True, most_mb=INT8_MB),
    "w8a8-static-rotate": Row("--scheme w8a8 --static-activations --rotate", calibrates=True, most_mb={}),
    "w8a16-rtn": Row("--scheme w8a16 --algorithm rtn", calibrates=False, most_mb={}),
    "w4a16-rtn": Row("--scheme w4a16 --algorithm rtn", calibrates=False, most_mb=INT4_MB, most_kl=0.25),
    "w4a16-awq": Row("--scheme w4a16 --algorithm awq", calibrates=True, most_mb=INT4_MB, most_kl=0.105),
    "w4a16-gptq": Row("--scheme w4a16 --algorithm gptq", calibrates=True, most_mb=INT4_MB, most_kl=0.116),
    "w4a16": Row("--scheme w4a16", calibrates=True, most_mb=INT4_MB, most_kl=0.056),
    "w4a16-rotate": Row("--scheme w4a16 --rotate", calibrates=True, most_mb=INT4_MB, most_kl=0.046),
    "w4a16-no-calib": Row("--scheme w4a16", calibrates=False, most_mb=INT4_MB, most_kl=0.11),
    "w4a16-budget": Row("--scheme w4a16 --max-size {most_mb}MB", calibrates=True, most_mb=BUDGET_MB, most_kl=0.024),
}
CALIBRATION_TEXT = "wikitext2-valid.txt"
TEST_TEXT = "wikitext2-test.txt"
OTHER_TEXT = "sst2-dev.tsv"  # film reviews


def reviews(options: argparse.Namespace) -> Path:
    """Text of another kind than the calibration's."""
    path = options.work / "reviews.txt"
    path.write_text(" ".join(sentences_of(options.data / OTHER_TEXT)), "utf-8")
    return path


def measure(name: str, options: argparse.Namespace) -> None:
    chosen = ROWS[name]
    most_mb = chosen.most_mb.get(options.size)
    flags = [*chosen.flags.format(most_mb=most_mb).split(), "--no-verify"]
    if chosen.calibrates:
        flags += ["--calib", options.data / CALIBRATION_TEXT, "--calib-samples", 32]
    folder = options.work / f"{options.size}-{name}"
    quantizing = quantize(smol(options.size), folder, *flags)
    report = paddle_quant("eval", folder, "--eval", options.data / TEST_TEXT).report
    on_reviews = paddle_quant("eval", folder, "--eval", reviews(options)).report["fidelity"]

    fidelity = report["fidelity"]
    row(
        name,
        megabytes(report),
        fidelity["perplexity"],
        fidelity["float_perplexity"],
        fidelity["kl"],
        on_reviews["kl"],
        quantizing.seconds,
        quantizing.peak_mb,
        report["speed"]["speedup"],
    )
    if most_mb:
        target(f"{name} MB", megabytes(report), "<=", most_mb)
    if chosen.most_kl:
        target(f"{name} KL", fidelity["kl"], "<=", chosen.most_kl)
    if options.peer_python and name == "w4a16":
        against_llm_compressor(quantizing.seconds, options)
    if options.peer_python and name == "w4a16-budget":
        against_llama_cpp(fidelity, options)


def against_llm_compressor(seconds: float, options: argparse.Namespace) -> None:
    source = source_folder(smol(options.size))
    output = options.work / "llm-compressor"
    theirs = peer(options.peer_python, "llm_compressor", source, options.data / CALIBRATION_TEXT, output, THREADS)
    target("seconds, against llm-compressor's GPTQ", seconds, "<=", theirs.seconds)


def against_llama_cpp(ours: Figures, options: argparse.Namespace) -> None:
    source = source_folder(smol(options.size))
    prefix = options.work / options.size
    texts = [options.data / CALIBRATION_TEXT, options.data / TEST_TEXT]
    theirs = peer(options.peer_python, "llama_cpp_fidelity", source, prefix, THREADS, *texts, "Q4_0", "Q4_K_M").report
    for format, figures in theirs.items():
        row(f"llama.cpp {format}, with an importance matrix", figures["mb"], figures["perplexity"], "", figures["kl"])
    for metric in ("perplexity", "kl"):
        target(f"{metric}, against Q4_K_M", ours[metric], "<", theirs["Q4_K_M"][metric])


def main() -> None:
    arguments = parser(__doc__, data=True, peers=True)
    arguments.add_argument("--size", choices=BUDGET_MB, default="135M")
    arguments.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    options = arguments.parse_args()

    row("Row", "MB", "Perplexity", "Float", "KL", "KL on reviews", "Seconds", "Peak MB", "Decode over float PaddleNLP")
    for name in options.rows:
        measure(name, options)
    finish()


if __name__ == "__main__":
    main()
