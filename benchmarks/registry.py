"""The benchmarks by name, with their targets and their rows in the README."""

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .run import FLOAT, Rows, Run
from .suites import encoders, exports, language, ocr, resources, search, training, verdict, vision

_RELATIONS = {"at least": operator.ge, "at most": operator.le}


class Target(NamedTuple):
    """A limit on one figure, in every row whose title ends with `row`."""

    row: str
    figure: str
    relation: str
    limit: float

    def misses(self, rows: Rows) -> dict[str, float]:
        values = {title: row[self.figure] for title, row in rows.items() if title.endswith(self.row)}
        return {title: value for title, value in values.items() if not _RELATIONS[self.relation](value, self.limit)}


class Headline(NamedTuple):
    """A row of the README: its titles, our row, the figure that shows the loss, and the peer whose loss is given."""

    english: str
    chinese: str
    scheme: str
    loss: str
    peer: str


class Benchmark(NamedTuple):
    summary: str
    measure: Callable[[Run], Rows]
    targets: list[Target]
    headline: Headline | None = None


def at_least(row: str, figure: str, limit: float) -> Target:
    return Target(row, figure, "at least", limit)


def at_most(row: str, figure: str, limit: float) -> Target:
    return Target(row, figure, "at most", limit)


_LEADS_LLAMA_CPP = [at_least(row, figure, 1) for row in ("Q4_0", "Q8_0") for figure in ("lead", "prompt_lead")]
_TRAINING_TARGETS = [at_most(training.QAT, "kl_ratio", 1), at_most(training.QAT, "quantizing_seconds", 3600)]
_OCR_TARGETS = [at_most("w8a8", "added_error", 0.0015), at_most("w8a8", "peak_share", 0.5)]

BENCHMARKS = {
    "decoding": Benchmark(
        "SmolLM2-135M in w4a16 against llama.cpp and ik_llama.cpp",
        language.decoding,
        [*_LEADS_LLAMA_CPP, at_most("w4a16", "kl", 0.056), at_most("w4a16", "mb", 90)],
        Headline("SmolLM2-135M, decoding", "SmolLM2-135M，解码", "w4a16", "perplexity", "llama.cpp Q4_0"),
    ),
    "distilbert": Benchmark(
        "DistilBERT on single sentences against ONNX Runtime",
        encoders.distilbert,
        [at_least(encoders.PEER, "lead", 1.15), at_least("w8a8", "agreement", 0.99)],
        Headline("DistilBERT, on sentences", "DistilBERT，单句", "w8a8", "accuracy", encoders.PEER),
    ),
    "minilm": Benchmark(
        "all-MiniLM-L6-v2 in padded batches against ONNX Runtime",
        encoders.minilm,
        [at_least(encoders.PEER, "lead", 1.5), at_least("w8a8", "cosine", 0.999)],
        Headline("all-MiniLM-L6-v2, in batches", "all-MiniLM-L6-v2，批量", "w8a8", "cosine", encoders.PEER),
    ),
    "multilingual-bert": Benchmark(
        "Multilingual BERT on long passages against ONNX Runtime",
        encoders.multilingual_bert,
        [at_least(encoders.PEER, "lead", 1)],
        Headline(
            "Multilingual BERT, which has UIE's blocks, on long texts",
            "多语言 BERT（编码层与 UIE 相同），长文本",
            "w8a8",
            "cosine",
            encoders.PEER,
        ),
    ),
    "ocr": Benchmark(
        "PP-OCRv6 small on real pages against faster-paddle and NNCF on OpenVINO",
        partial(ocr.pipeline, name=ocr.SMALL),
        [*_OCR_TARGETS, at_least(ocr.FASTER_PADDLE, "lead", 2), at_least(vision.OPENVINO, "lead", 1.5)],
        Headline(
            "PP-OCRv6 small, on real pages", "PP-OCRv6 small，真实页面", "w8a8", "character_error", "faster-paddle"
        ),
    ),
    "resnet18": Benchmark(
        "ResNet18 against NNCF on OpenVINO",
        vision.resnet18,
        [at_least(FLOAT, "lead", 1.8), at_least(vision.OPENVINO, "lead", 1)],
        Headline("ResNet18", "ResNet18", "w8a8", "accuracy", vision.OPENVINO),
    ),
    "language-speed": Benchmark(
        "Three sizes of SmolLM2 in w4a16 and w8a8 against llama.cpp and ik_llama.cpp",
        language.language_speed,
        [*_LEADS_LLAMA_CPP, at_most("--rotate", "lead", 1.05), at_most("--rotate", "prompt_lead", 1.05)],
    ),
    "fidelity": Benchmark(
        "The loss of each scheme and algorithm on SmolLM2-135M",
        language.fidelity,
        [
            at_most("w8a8", "kl", 0.008),
            at_most("w4a16", "kl", 0.056),
            at_most("w4a16 --rotate", "kl", 0.046),
            at_most("awq", "kl", 0.105),
            at_most("105MB", "kl", 0.024),
            at_most("built-in text", "kl", 0.11),
        ],
    ),
    "generation": Benchmark(
        "Sampling against greedy search, and a chat's later turn against its first",
        language.generation,
        [at_least("batch 1", "speedup", 0.9), at_least("batch 8", "speedup", 0.9)],
    ),
    "kv-cache": Benchmark(
        "The int8 KV cache after a long prompt",
        language.kv_cache,
        [at_least("+kvint8", "speedup", 1), at_most("float weights", "kl", 0.002)],
    ),
    "taskflow": Benchmark("UIE through Taskflow against float", encoders.taskflow, [at_least(FLOAT, "lead", 2.2)]),
    "ocr-tiny": Benchmark(
        "PP-OCRv6 tiny on the pages of ocr",
        partial(ocr.pipeline, name="PP-OCRv6_tiny"),
        [*_OCR_TARGETS, at_least(ocr.FASTER_PADDLE, "lead", 1.4)],
    ),
    "ocr-v5": Benchmark(
        "PP-OCRv5 mobile on the pages of ocr",
        partial(ocr.pipeline, name="PP-OCRv5_mobile"),
        [*_OCR_TARGETS, at_least(FLOAT, "lead", 2)],
    ),
    "ocr-models": Benchmark(
        "PP-OCRv6 small's detector and recognizer, each alone, against NNCF on OpenVINO",
        ocr.models_alone,
        [at_least(vision.OPENVINO, "lead", 1)],
    ),
    "large-graphs": Benchmark(
        "PP-OCRv6 medium and a layout model's backbone, with random weights, against float",
        vision.large_graphs,
        [at_least(FLOAT, "lead", 1.8)],
    ),
    "blocks": Benchmark("Fused convolutional blocks against the integer limit of a core", vision.blocks, []),
    "documents": Benchmark(
        "PaddleOCR-VL with random weights against float",
        vision.documents,
        [at_least(FLOAT, "lead", 6), at_most("w8a8", "peak_mb", 1800)],
    ),
    "onnx-export": Benchmark(
        "Encoders exported as onnx, against ONNX Runtime's own int8",
        exports.onnx_encoders,
        [at_least(encoders.PEER, "lead", 1), at_most(exports.EXPORT, "error_share", 0.5)],
    ),
    "paddle-export": Benchmark(
        "Two CNNs and an encoder exported as paddle-int8, against float on oneDNN",
        exports.paddle_int8,
        [at_least(f"ResNet18, {FLOAT}", "lead", 1.7), at_most(f"ResNet18, {exports.EXPORT}", "added_error", 0.005)],
    ),
    "gguf-export": Benchmark(
        "SmolLM2-135M exported as gguf, against llama.cpp's own Q4_0",
        exports.gguf,
        [at_most(row, *limit) for row in ("w4a16", "gguf") for limit in (("kl_gap", 0.005), ("error_share", 0.5))],
    ),
    "verdict": Benchmark(
        "The grades of sound and damaged results without labels, against those that labels give",
        verdict.study,
        [at_least(verdict.ALL, "same_grade", 0.9), at_most(verdict.ALL, "missed_serious", 0)],
    ),
    "auto": Benchmark(
        "The scheme auto against the smallest result that options by hand give",
        search.auto,
        [at_most("auto", "size_ratio", 1.05), at_most("auto", "time_ratio", 3), at_least("auto", "speedup", 0.95)],
    ),
    "draws": Benchmark(
        "The size under a budget, over ten draws of calibration rows", search.draws, [at_most("", "size_spread", 0.1)]
    ),
    "qat-static": Benchmark(
        "Training SmolLM2-135M for static int8 activations",
        partial(training.language_model, options="w8a8 --static-activations"),
        [at_most(training.QAT, "kl", 0.03), *_TRAINING_TARGETS],
    ),
    "qat-4bit": Benchmark(
        "Training SmolLM2-135M in w4a16",
        partial(training.language_model, options="w4a16", exports=True),
        [at_most(training.QAT, "kl", 0.04), at_most(training.EXPORTED, "kl", 0.04), *_TRAINING_TARGETS],
    ),
    "qat-size": Benchmark(
        "Training SmolLM2-135M within 90 MB",
        partial(training.language_model, options="auto --max-size 90MB", passages=256, seeds=(0,)),
        [at_most(training.QAT, "kl", 0.014), at_most(training.QAT, "mb", 90), *_TRAINING_TARGETS],
    ),
    "qat-cnn": Benchmark(
        "Training MobileNetV2 with 4-bit weights",
        training.mobile_cnn,
        [at_least(training.QAT, "won_back", 2 / 3), at_most(training.QAT, "quantizing_seconds", 3600)],
    ),
    "qat": Benchmark(
        "Training DistilBERT with 4-bit weights", training.encoder, [at_most(training.QAT, "kl_ratio", 0.75)]
    ),
    "resources": Benchmark(
        "The tool's own start-up, time and memory",
        resources.resources,
        [
            at_most("--help", "seconds", 0.5),
            at_most("README's command", "seconds", 180),
            at_most("with the check", "peak_mb", 3000),
        ],
    ),
}
