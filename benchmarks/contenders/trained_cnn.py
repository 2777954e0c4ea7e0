"""MobileNetV2 with 4-bit weights and int8 activations: calibrated, and trained as docs/training.md shows."""

import random
import time
from pathlib import Path

import numpy as np
import paddle
from paddle.vision.transforms import Compose, RandomCrop, RandomHorizontalFlip

import paddle_quant_plugin as pq

from .engines import Batch
from .paddle_exports import IMAGES, load_mobilenet_v2

BATCH_SIZE = 8
HOLD_OUT_EVERY = 8
CROP = 224


def _middles(images: np.ndarray) -> list[np.ndarray]:
    """Returns the middle of each image, in batches."""
    start = (images.shape[-1] - CROP) // 2
    crops = np.ascontiguousarray(images[..., start : start + CROP, start : start + CROP])
    return [crops[first : first + BATCH_SIZE] for first in range(0, len(crops), BATCH_SIZE)]


def run_in_float(source: Path, batches: list[Batch]) -> list[np.ndarray]:
    model = load_mobilenet_v2(source)
    with paddle.no_grad():
        return [model(paddle.to_tensor(batch["x"])).numpy() for batch in batches]


def calibrate(source: Path, images: np.ndarray, folder: Path) -> float:
    """Writes an ONNX export, and returns the seconds that it took to quantize."""
    start = time.perf_counter()
    small = pq.quantize(load_mobilenet_v2(source), "w8a8", _middles(images), static_activations=True, bits={"*": 4})
    seconds = time.perf_counter() - start
    pq.export(small, folder, "onnx", IMAGES, examples=_middles(images)[:2])
    return seconds


def train(source: Path, images: np.ndarray, folder: Path, epochs: int) -> float:
    """Writes an ONNX export, and returns the seconds that it took to calibrate and to train."""
    start = time.perf_counter()
    held_out = images[::HOLD_OUT_EVERY]
    images = np.delete(images, np.s_[::HOLD_OUT_EVERY], 0)
    student = pq.prepare_qat(
        load_mobilenet_v2(source), "w4a16", _middles(images), eval=_middles(held_out), distill=True
    )

    vectors = [each for each in student.parameters() if each.ndim == 1]
    others = [each for each in student.parameters() if each.ndim > 1]
    steps = len(images) // BATCH_SIZE
    rate = paddle.optimizer.lr.CosineAnnealingDecay(1e-4, epochs * steps)
    optimizer = paddle.optimizer.Adam(rate, parameters=[{"params": others}, {"params": vectors, "learning_rate": 10}])
    augment = Compose([RandomCrop(CROP), RandomHorizontalFlip()])
    random.seed(0)  # for the transforms
    for epoch in range(epochs):
        order = np.random.default_rng(epoch).permutation(len(images))
        for indices in order[: steps * BATCH_SIZE].reshape(steps, -1):
            loss, _ = student(paddle.stack([augment(paddle.to_tensor(images[index])) for index in indices]))
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            rate.step()
    small = pq.convert(student)
    seconds = time.perf_counter() - start
    pq.export(small, folder, "onnx", IMAGES, examples=_middles(images)[:2])
    return seconds
