"""PaddleOCR-VL with random weights, behind PaddleX's predictor."""

import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
import paddlex

from ..processes import ROOT, THREADS

NAME = "PaddleOCR-VL-0.9B"
NO_TOKEN = -1
CROP_SHAPE = (336, 336, 3)  # That makes 576 patches.
PIPELINE_OPTIONS = {"min_pixels": 112_896, "max_pixels": 1_003_520}
FULL_SIZE = {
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
}


def write_random_model(folder: Path, is_full_size: bool) -> None:
    """Writes the model's folder, as the tests write their tiny one."""
    write = runpy.run_path(str(ROOT / "tests/tiny_documents.py"))["write"]
    write(folder, NAME, FULL_SIZE if is_full_size else None, dtype=ml_dtypes.bfloat16)


class Reader:
    def __init__(self, folder: Path) -> None:
        paddle.base.core.set_num_threads(THREADS)
        self._predictor = paddlex.create_predictor(NAME, model_dir=str(folder))
        self._predictor.infer.generation_config.eos_token_id = NO_TOKEN
        self._random = np.random.default_rng(0)

    def read(self, tokens: int) -> None:
        """Reads a new crop of noise."""
        request = {"image": self._random.integers(256, size=CROP_SHAPE, dtype=np.uint8), "query": "OCR:"}
        list(self._predictor([request], max_new_tokens=tokens, **PIPELINE_OPTIONS))
