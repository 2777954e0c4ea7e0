"""Encoders in w8a8 against ONNX Runtime's dynamic int8: by the sentence, in batches, and on long passages."""

import argparse
import statistics
import textwrap
from pathlib import Path

from common import (
    DISTILBERT,
    THREADS,
    finish,
    megabytes,
    parser,
    peer,
    probe,
    quantize,
    row,
    sentences_of,
    source_folder,
    target,
)

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_BATCH = 32
MULTILINGUAL_BERT = "google-bert/bert-base-multilingual-cased"  # its blocks are those of UIE and ERNIE 3.0 in base size
PASSAGES = 16
PASSAGE_CHARACTERS = 1700  # about 450 tokens
ROUNDS = 5


def distilbert(dev: Path, options: argparse.Namespace) -> None:
    folder = options.work / "distilbert-w8a8"
    report = quantize(DISTILBERT, folder, "--scheme", "w8a8", "--eval", dev).report
    fidelity = report["fidelity"]
    speedup = report["speed"]["speedup"]
    row("DistilBERT: MB", "Accuracy", "Float accuracy", "Agreement", "Speed over float PaddleNLP")
    row(megabytes(report), fidelity["accuracy"], fidelity["float_accuracy"], fidelity["agreement"], speedup)
    target("agreement", fidelity["agreement"], ">=", 0.99)
    target("MB", megabytes(report), "<=", 75)
    target("speed over float PaddleNLP", speedup, ">=", 3)
    if options.peer_python:
        ratio = over_onnx_runtime(DISTILBERT, folder, dev, 1, options)
        target("DistilBERT's speed over ONNX Runtime int8", ratio, ">=", 1.15)


def minilm(dev: Path, options: argparse.Namespace) -> None:
    folder = options.work / "minilm-w8a8"
    report = quantize(MINILM, folder, "--scheme", "w8a8", "--eval", dev).report
    fidelity = report["fidelity"]
    row("MiniLM: MB", "Mean cosine", "Top-5 overlap")
    row(megabytes(report), f"{fidelity['cosine']:.5f}", fidelity["top5_overlap"])
    target("mean cosine", fidelity["cosine"], ">=", 0.999)
    if options.peer_python:
        ratio = over_onnx_runtime(MINILM, folder, dev, MINILM_BATCH, options)
        target("MiniLM's speed over ONNX Runtime int8", ratio, ">=", 1.5)


def multilingual_bert(dev: Path, options: argparse.Namespace) -> None:
    folder = options.work / "multilingual-bert-w8a8"
    report = quantize(MULTILINGUAL_BERT, folder, "--scheme", "w8a8").report
    row("Multilingual BERT: MB", "Share of float", "KL")
    row(megabytes(report), report["size"]["ratio"], report["fidelity"]["kl"])
    target("share of the float size", report["size"]["ratio"], "<=", 0.3)
    if options.peer_python:
        passages = textwrap.wrap(" ".join(sentences_of(dev)), PASSAGE_CHARACTERS)[:PASSAGES]
        table = options.work / "passages.tsv"
        table.write_text("passage\tlabel\n" + "".join(f"{passage}\t0\n" for passage in passages), "utf-8")
        ratio = over_onnx_runtime(MULTILINGUAL_BERT, folder, table, 1, options)
        target("BERT's speed on passages over ONNX Runtime int8", ratio, ">=", 1)


def over_onnx_runtime(model: str, folder: Path, dev: Path, batch: int, options: argparse.Namespace) -> float:
    """The median ratio of the speeds, in alternating rounds."""
    onnx_file = folder.with_suffix(".onnx")
    ours = []
    theirs = []
    for _ in range(ROUNDS):
        ours.append(probe("encoder", folder, dev, batch))
        finished = peer(options.peer_python, "onnxruntime", source_folder(model), dev, onnx_file, THREADS, batch)
        theirs.append(finished.report)

    our_ms = [figures["ms"] for figures in ours]
    their_ms = [figures["ms"] for figures in theirs]
    row("ms a text", "ONNX Runtime int8", "its accuracy")
    row(statistics.median(our_ms), statistics.median(their_ms), theirs[0].get("accuracy", ""))
    ratios = [their / our for our, their in zip(our_ms, their_ms, strict=True)]
    print(f"  In {ROUNDS} alternating rounds, the ratio ran from {min(ratios):.2f} to {max(ratios):.2f}.")
    return statistics.median(ratios)


def main() -> None:
    options = parser(__doc__, data=True, peers=True).parse_args()
    dev = options.data / "sst2-dev.tsv"
    distilbert(dev, options)
    minilm(dev, options)
    multilingual_bert(dev, options)
    finish()


if __name__ == "__main__":
    main()
