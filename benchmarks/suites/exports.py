"""The exports, each in its stock engine: ONNX Runtime, Paddle Inference and llama.cpp."""

import json
import textwrap
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ..data import fetch_model
from ..run import FLOAT, Figures, Result, Rows, Run, speed_rows
from . import language
from .encoders import DISTILBERT, MINILM, MULTILINGUAL_BERT, PASSAGE_CHARACTERS, PEER, mean_cosine, tokenize
from .vision import as_batch

EXPORT = "export"
CNNS = {"ResNet18": "timm/resnet18.a1_in1k", "MobileNetV2": "timm/mobilenetv2_100.ra_in1k"}
PADDED_TOKENS = 64
PEER_GGUF = "llama.cpp Q4_0"

Batches = list[dict[str, np.ndarray]]


def kl_divergence(logits: np.ndarray, exact_logits: np.ndarray) -> float:
    rounded, exact = (each - np.logaddexp.reduce(each, 1, keepdims=True) for each in (logits, exact_logits))
    return float(np.mean((np.exp(exact) * (exact - rounded)).sum(1)))


def _encoder_error(model: str, batches: Batches, outputs: list[np.ndarray], references: list[np.ndarray]) -> float:
    """Returns a classifier's KL from float, and else one less the cosine of each embedding, or of each token."""
    if model == DISTILBERT:
        return kl_divergence(np.concatenate(outputs), np.concatenate(references))

    def vectors(states: list[np.ndarray]) -> np.ndarray:
        pairs = [(each, batch["attention_mask"]) for each, batch in zip(states, batches, strict=True)]
        if model == MINILM:
            return np.concatenate([(each * mask[..., None]).sum(1) for each, mask in pairs])
        return np.concatenate([each[mask == 1] for each, mask in pairs])

    return 1 - mean_cosine(vectors(outputs), vectors(references))


def _write_onnx_files(run: Run, model: str) -> dict[str, Path]:
    source = fetch_model(model, with_pooling=model == MINILM)
    result = run.quantize(source, "--scheme", "w8a8", "--no-verify", *run.choose([], ["--algorithm", "rtn"]))
    folder = result.folder.with_name("onnx")
    encoder = run.start(run.product, "paddlenlp_models.Encoder", result.folder, model == DISTILBERT)
    encoder.call("export", folder)  # BERT is loaded without the head that its folder has
    encoder.close()
    float_file, int8_file = run.call(run.peers, "onnx_encoders.export", source, result.folder.parent)
    return {FLOAT: float_file, EXPORT: folder / "inference.onnx", PEER: int8_file}


def _compare_in_onnx_runtime(run: Run, model: str, files: dict[str, Path], batches: Batches) -> Rows:
    workers = {name: run.start(run.peers, "engines.OnnxRuntime", file) for name, file in files.items()}
    timings = run.time({name: partial(worker.call, "infer", batches) for name, worker in workers.items()}, rounds=5)
    rows = speed_rows(timings, EXPORT)
    for name, row in rows.items():
        row["mb"] = files[name].stat().st_size / 1e6
        workers[name].close()
        if name != FLOAT:
            row["error"] = _encoder_error(model, batches, timings[name].output, timings[FLOAT].output)
    rows[EXPORT]["error_share"] = rows[EXPORT]["error"] / rows[PEER]["error"]
    return rows


def onnx_encoders(run: Run) -> Rows:
    passages = textwrap.wrap(" ".join(run.data.text().split()), PASSAGE_CHARACTERS)[: run.choose(64, 1)]
    sentences = [text for text, _ in run.data.labelled_sentences()[: run.choose(None, 8)]]
    cases = {
        "MiniLM in batches": (MINILM, run.data.plain_sentences()[: run.choose(None, 8)], 32),
        "DistilBERT on sentences": (DISTILBERT, sentences, 1),
        "DistilBERT on long texts": (DISTILBERT, passages, 1),
        "Multilingual BERT on long texts": (MULTILINGUAL_BERT, passages, 1),
    }
    files = {model: _write_onnx_files(run, model) for model in (MINILM, DISTILBERT, MULTILINGUAL_BERT)}
    compared = {
        title: _compare_in_onnx_runtime(run, model, files[model], tokenize(model, texts, batch_size))
        for title, (model, texts, batch_size) in cases.items()
    }
    return {f"{title}, {name}": row for title, rows in compared.items() for name, row in rows.items()}


def _compare_in_paddle_inference(
    run: Run, folders: dict[str, Path], report: Figures, batches: Batches, labels: Sequence[int]
) -> Rows:
    """Gives the export the lines of Config that its report has."""
    (note,) = (note for note in report["notes"] if "config." in note)
    lines = {FLOAT: "", EXPORT: note.partition("\n")[2]}
    workers = {
        name: run.start(run.product, "paddle_exports.PaddleInference", folders[name], lines[name]) for name in lines
    }
    timings = run.time({name: partial(worker.call, "infer", batches) for name, worker in workers.items()}, rounds=5)
    rows = speed_rows(timings, EXPORT)
    answers = {name: np.concatenate(timing.output).argmax(1) for name, timing in timings.items()}
    for name, row in rows.items():
        row["mb"] = (folders[name] / "inference.pdiparams").stat().st_size / 1e6
        row["accuracy"] = np.mean(answers[name] == labels)
        workers[name].close()
    rows[EXPORT]["agreement"] = np.mean(answers[EXPORT] == answers[FLOAT])
    rows[EXPORT]["added_error"] = rows[FLOAT]["accuracy"] - rows[EXPORT]["accuracy"]
    return rows


def _encoder_in_paddle_inference(run: Run) -> Rows:
    """Pads every batch to one length, since oneDNN packs its weights again for each new shape."""
    source = fetch_model(DISTILBERT)
    calibration = ["--calib", run.data.training_sentences(), "--calib-samples", run.choose(256, 8)]
    result = run.quantize(source, "--export-to", "paddle-int8", "--no-verify", *calibration)
    run.call(run.product, "paddlenlp_models.write_float_program", source, run.scratch / "encoder")
    texts, labels = zip(*run.data.labelled_sentences()[: run.choose(None, 8)], strict=True)
    (whole,) = tokenize(DISTILBERT, texts, len(texts))
    padded = {name: np.pad(each, ((0, 0), (0, PADDED_TOKENS)))[:, :PADDED_TOKENS] for name, each in whole.items()}
    batches = [{name: each[start : start + 4] for name, each in padded.items()} for start in range(0, len(texts), 4)]
    folders = {FLOAT: run.scratch / "encoder", EXPORT: Path(result.report["export"]["work_dir"])}
    return _compare_in_paddle_inference(run, folders, result.report["export"], batches, labels)


def paddle_int8(run: Run) -> Rows:
    paths, labels = zip(*run.data.photos()[: run.choose(None, 4)], strict=True)
    calibration = [as_batch(photo.path) for photo in run.data.calibration_photos()[: run.choose(None, 4)]]
    compared = {}
    for title, name in CNNS.items():
        folder = run.scratch / title
        report = run.call(run.product, "paddle_exports.export_cnn", fetch_model(name), calibration, folder)
        folders = {FLOAT: folder / "float", EXPORT: folder / "int8"}
        compared[title] = _compare_in_paddle_inference(run, folders, report, list(map(as_batch, paths)), labels)
    compared["DistilBERT"] = _encoder_in_paddle_inference(run)
    return {f"{title}, {name}": row for title, rows in compared.items() for name, row in rows.items()}


def export_gguf(run: Run, result: Result) -> Path:
    folder = result.folder.with_name("gguf")
    exported = run.product.run(
        "-m", "paddle_quant_plugin", "export", result.folder, "--format", "gguf", "--work-dir", folder, "--json"
    )
    return Path(json.loads(exported.stdout)["work_dir"]) / "model.gguf"


def gguf(run: Run) -> Rows:
    """Scores and times each file in llama.cpp."""
    files = {}
    own_kl = {}
    for options in ("w4a16", "w4a16 --export-to gguf"):
        result = language.quantize_and_score(run, options)
        files[options] = export_gguf(run, result)
        own_kl[options] = result.report["fidelity"]["kl"]
    converter, _ = language.start_scoring(run, result)
    files[PEER_GGUF] = converter.call("quantize", "Q4_0").output
    rows = {name: converter.call("score", file).output for name, file in files.items()}
    converter.close()
    for name, kl in own_kl.items():
        rows[name] |= {"kl_gap": abs(rows[name]["kl"] - kl), "error_share": rows[name]["kl"] / rows[PEER_GGUF]["kl"]}

    engines = {name: run.start(run.peers, "gguf_models.LlamaCpp", file) for name, file in files.items()}
    decoding = language.time_against_peers(run, {}, engines, 1, run.choose(language.DECODED_TOKENS, 8))
    prompts = language.time_against_peers(run, {}, engines, run.choose(language.PROMPT_TOKENS, 8), 1)
    return {
        name: row | {"rate": decoding[name]["rate"], "prompt_rate": prompts[name]["rate"]} for name, row in rows.items()
    }
