"""The measurements of documents.py, through PaddleX's own predictor. Each prints a JSON object."""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import paddlex
from common import HERE, THREADS, Figures

sys.path.append(str(HERE.parent / "tests"))  # for tiny_documents, which writes a folder of any size

ROUNDS = 3
NO_TOKEN = -1
AS_IN_THE_PIPELINE = {"min_pixels": 112_896, "max_pixels": 1_003_520}
QWEN_POSITIONS = {"rope_theta": 1e6, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
# PaddleOCR-VL and PP-Chart2Table are whole. The two PP-DocBee have their true widths, and as many blocks as Paddle can
# save in 23 GB of memory: half, and a quarter of PP-DocBee2's decoder.
SIZES = {
    "PaddleOCR-VL-0.9B": {
        "vocab_size": 103_424,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 18,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131_072,
        "rope_theta": 500_000,
        "rope_scaling": {"type": "default", "mrope_section": [16, 24, 24]},
        "vision_config": {
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_hidden_layers": 27,
            "num_attention_heads": 16,
            "image_size": 384,
        },
    },
    "PP-DocBee-2B": QWEN_POSITIONS
    | {
        "vocab_size": 151_936,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 14,
        "num_attention_heads": 12,
        "vision_config": {"depth": 16, "embed_dim": 1280, "hidden_size": 1536, "num_heads": 16},
    },
    "PP-DocBee2-3B": QWEN_POSITIONS
    | {
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 11_008,
        "num_hidden_layers": 9,
        "num_attention_heads": 16,
        "tie_word_embeddings": True,
        "vision_config": {"depth": 16, "hidden_size": 1280, "out_hidden_size": 2048, "fullatt_block_indexes": [7, 15]},
    },
    "PP-Chart2Table": {
        "image_token_index": 151_859,
        "vision_config": {},
        "text_config": {
            "vocab_size": 151_860,
            "hidden_size": 1024,
            "intermediate_size": 2816,
            "num_hidden_layers": 24,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "rope_theta": 1e6,
        },
    },
}


class Reader:
    """A predictor on two threads, which writes as many tokens as it is asked for, and times its tower."""

    def __init__(self, options: argparse.Namespace) -> None:
        import paddle

        paddle.base.core.set_num_threads(THREADS)
        self.predictor = paddlex.create_predictor(options.name, model_dir=str(options.folder))
        if options.in_memory:
            import paddle_quant_plugin

            self.predictor.infer = paddle_quant_plugin.quantize(self.predictor.infer, "w8a8", inplace=True)
        model = self.predictor.infer
        model.generation_config.eos_token_id = NO_TOKEN
        self._options = AS_IN_THE_PIPELINE if options.name.startswith("PaddleOCR-VL") else {}
        self._tower_seconds = 0.0
        vision_encoder = model.visual if hasattr(model, "visual") else model.model.vision_tower
        vision_encoder.register_forward_pre_hook(lambda *_: self._count(-time.perf_counter()))
        vision_encoder.register_forward_post_hook(lambda *_: self._count(time.perf_counter()))

    def _count(self, seconds: float) -> None:
        self._tower_seconds += seconds

    def read(self, requests: list[dict[str, Any]], tokens: int, **options: Any) -> Figures:
        self._tower_seconds = 0.0
        start = time.perf_counter()
        results = list(self.predictor(requests, max_new_tokens=tokens, **self._options, **options))
        total = time.perf_counter() - start
        return {"total": total, "tower": self._tower_seconds, "texts": [result["result"] for result in results]}

    def in_parts(self, requests: list[dict[str, Any]], tokens: int, **options: Any) -> Figures:
        """Prefill is all but the tower that comes before the first token."""
        first = self.read(requests, 1, **options)
        whole = self.read(requests, tokens, **options)
        prefill = first["total"] - first["tower"]
        return whole | {"prefill": prefill, "decoding": whole["total"] - whole["tower"] - prefill}


def requests_of(options: argparse.Namespace, count: int) -> list[dict[str, Any]]:
    pictures = np.random.default_rng(0).integers(256, size=(count, options.height, options.width, 3), dtype=np.uint8)
    return [{"image": picture, "query": "OCR:"} for picture in pictures]


def write(options: argparse.Namespace) -> Figures:
    import ml_dtypes
    import tiny_documents

    tiny_documents.write(options.folder, options.name, SIZES[options.name], dtype=ml_dtypes.bfloat16)
    return {}


def time_one(options: argparse.Namespace) -> Figures:
    reader = Reader(options)
    reader.read([{"image": np.zeros((28, 28, 3), np.uint8), "query": "OCR:"}], 2)
    rounds = [reader.in_parts(requests_of(options, 1), options.tokens) for _ in range(1 if options.once else ROUNDS)]
    return {
        part: statistics.median(each[part] for each in rounds) for part in ("tower", "prefill", "decoding", "total")
    }


def time_together(options: argparse.Namespace) -> Figures:
    reader = Reader(options)
    requests = requests_of(options, options.crops)
    together = reader.in_parts(requests, options.tokens)
    one_by_one = reader.in_parts(requests, options.tokens, batch_size=1)
    return {
        "together": together["decoding"],
        "one_by_one": one_by_one["decoding"],
        "is_same_text": together["texts"] == one_by_one["texts"],
    }


def main() -> None:
    measurements = {"write": write, "time": time_one, "together": time_together}
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("measurement", choices=measurements)
    arguments.add_argument("name", choices=SIZES)
    arguments.add_argument("folder", type=Path)
    for count in ("height", "width", "tokens", "crops"):
        arguments.add_argument(count, type=int, nargs="?")
    arguments.add_argument("--once", action="store_true", help="one round, and not the median of three")
    arguments.add_argument("--in-memory", action="store_true", help="quantizes the loaded float model")
    options = arguments.parse_args()
    print(json.dumps(measurements[options.measurement](options)))


if __name__ == "__main__":
    main()
