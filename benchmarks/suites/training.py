"""Quantization-aware training, against `quantize` on the same data."""

from pathlib import Path

import numpy as np

from ..data import fetch_model
from ..run import FLOAT, Figures, Result, Rows, Run
from .encoders import DISTILBERT
from .exports import CNNS, export_gguf, kl_divergence
from .language import smol, start_scoring
from .vision import SHORT_SIDE, as_batch

QAT = "qat"
EXPORTED = "Its gguf export, in llama.cpp"
SAME_DATA = "quantize, on the same data"
SEEDS = (0, 1, 2)
PASSAGES = 128  # of 512 tokens
STEPS = 112  # one epoch of those that are not held out
SENTENCES = 2000


def _row(result: Result) -> Figures:
    scores = result.report["fidelity"]
    quality = {name: scores[name] for name in ("accuracy", "perplexity", "kl") if scores.get(name) is not None}
    return quality | {"mb": result.mb, "peak_mb": result.peak_mb, "quantizing_seconds": result.seconds}


def _compare(
    run: Run, source: Path, data: Path, samples: int, options: list, training: list, seeds: tuple[int, ...]
) -> tuple[Rows, Result]:
    """Runs `quantize` by default and on the samples, then `qat` on those with each seed. Returns its last result."""
    options = options + run.choose([], ["--algorithm", "rtn"])
    counts = {
        "quantize": run.choose([], ["--calib-samples", 1]),
        SAME_DATA: ["--calib-samples", run.choose(samples, 2)],
    }
    rows = {name: _row(run.quantize(source, *options, "--calib", data, *count)) for name, count in counts.items()}
    training = run.choose(["--train-samples", samples, *training], ["--train-samples", 2, "--steps", 1])
    for seed in run.choose(seeds, (0,)):
        trained = run.quantize(source, *options, "--train", data, "--seed", seed, *training, command=QAT)
        row = _row(trained)
        rows[f"Seed {seed}, {QAT}" if len(seeds) > 1 else QAT] = row | {"kl_ratio": row["kl"] / rows[SAME_DATA]["kl"]}
    return rows, trained


def language_model(
    run: Run, options: str, passages: int = PASSAGES, seeds: tuple[int, ...] = SEEDS, exports: bool = False
) -> Rows:
    scoring = ["--eval", run.write("text.txt", run.data.text()), "--eval-samples", run.choose(16, 1)]
    flags = ["--scheme", *options.split(), *scoring]
    text = run.data.calibration_text()
    rows, trained = _compare(run, smol("135M"), text, passages, flags, ["--steps", STEPS], seeds)
    if exports:
        converter, _ = start_scoring(run, trained)
        rows[EXPORTED] = converter.call("score", export_gguf(run, trained)).output
    return rows


def encoder(run: Run) -> Rows:
    lines = [f"{text}\t{label}\n" for text, label in run.data.labelled_sentences()[: run.choose(None, 8)]]
    held_out = run.write("sentences.tsv", "".join(["text\tlabel\n", *lines]))
    options = ["--scheme", "w4a16", "--group-size", -1, "--eval", held_out]
    return _compare(run, fetch_model(DISTILBERT), run.data.training_sentences(), SENTENCES, options, [], SEEDS)[0]


def mobile_cnn(run: Run) -> Rows:
    """Scores each ONNX export in ONNX Runtime. The other set's photos, and those for calibration, train it."""
    training = [*run.data.calibration_photos(), *run.data.other_set().photos()][: run.choose(None, 10)]
    images = np.concatenate([as_batch(photo.path, SHORT_SIDE, SHORT_SIDE, SHORT_SIDE)["x"] for photo in training])
    paths, labels = zip(*run.data.photos()[: run.choose(None, 4)], strict=True)
    batches = list(map(as_batch, paths))
    source = fetch_model(CNNS["MobileNetV2"])

    exact = np.concatenate(run.call(run.product, "trained_cnn.run_in_float", source, batches))
    rows: Rows = {
        FLOAT: {
            "accuracy": np.mean(exact.argmax(1) == labels),
            "mb": (source / "model.safetensors").stat().st_size / 1e6,
        }
    }
    for name, function, arguments in ((SAME_DATA, "calibrate", ()), (QAT, "train", (run.choose(12, 1),))):
        graph = run.scratch / function / "inference.onnx"
        seconds = run.call(run.product, f"trained_cnn.{function}", source, images, graph.parent, *arguments)
        logits = np.concatenate(run.start(run.product, "engines.OnnxRuntime", graph).call("infer", batches).output)
        rows[name] = {
            "mb": graph.stat().st_size / 1e6,
            "accuracy": np.mean(logits.argmax(1) == labels),
            "agreement": np.mean(logits.argmax(1) == exact.argmax(1)),
            "kl": kl_divergence(logits, exact),
            "quantizing_seconds": seconds,
        }
    exact_accuracy, calibrated, trained = (row["accuracy"] for row in rows.values())
    rows[QAT]["won_back"] = (trained - calibrated) / max(exact_accuracy - calibrated, 1 / len(labels))
    return rows
