"""A narrow MobileNetV1, trained here on Fashion-MNIST, in every scheme. Each row is measured on its exported file."""

import gzip
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle
from common import THREADS, finish, parser, row, target
from paddle.nn import Layer

import paddle_quant_plugin as pq
from paddle_quant_plugin.engines.engine import load_onnx, load_program
from paddle_quant_plugin.graphs.files import find_graph

INPUT_SPEC = [paddle.static.InputSpec([None, 3, 32, 32], name="x")]
BATCH_SIZE = 64
CALIBRATION_BATCHES = 8
TEST_BATCHES = 50
IMAGES_HEADER_BYTES = 16
LABELS_HEADER_BYTES = 8


class Split(NamedTuple):
    """uint8 images [count, 1, 32, 32], and their classes."""

    images: np.ndarray
    labels: np.ndarray


class Measured(NamedTuple):
    """An exported model's class for each test image, the share of them that is right, and its size."""

    answers: np.ndarray
    accuracy: float
    weight_bytes: int


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def read_split(folder: Path, name: str) -> Split:
    pixels = read_idx(folder / f"{name}-images-idx3-ubyte.gz", IMAGES_HEADER_BYTES)
    labels = read_idx(folder / f"{name}-labels-idx1-ubyte.gz", LABELS_HEADER_BYTES)
    images = np.pad(pixels.reshape(-1, 1, 28, 28), ((0, 0), (0, 0), (2, 2), (2, 2)))
    return Split(images, labels.astype(np.int64))


def scaled(images: np.ndarray) -> np.ndarray:
    """With three channels, from 0 to 1."""
    return images.repeat(3, axis=1) / np.float32(255)


def fit(model: Layer, train: Split, steps: int, rate: float, distilled: bool = False) -> None:
    """A `distilled` model gives its own loss, as the first of its outputs."""
    schedule = paddle.optimizer.lr.OneCycleLR(rate, steps, end_learning_rate=rate / 100, phase_pct=0.1)
    optimizer = paddle.optimizer.Adam(schedule, parameters=model.parameters())
    order = np.random.default_rng(steps).permutation(len(train.images))
    for batch in np.resize(order, (steps, BATCH_SIZE)):
        output = model(paddle.to_tensor(scaled(train.images[batch])))
        if distilled:
            loss = output[0]
        else:
            loss = paddle.nn.functional.cross_entropy(output, paddle.to_tensor(train.labels[batch]))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
    model.eval()


def float_model(train: Split, work: Path) -> Layer:
    """It is trained once, and kept in `work`."""
    model = paddle.vision.models.mobilenet_v1(scale=0.25, num_classes=10)
    saved = work / "float.pdparams"
    if not saved.exists():
        fit(model, train, steps=500, rate=0.01)
        paddle.save(model.state_dict(), str(saved))
    model.set_state_dict(paddle.load(str(saved)))
    model.eval()
    return model


def predict(logits_of: Callable[[np.ndarray], object], test: Split) -> np.ndarray:
    answers = []
    with paddle.no_grad():
        for batch in np.split(test.images, TEST_BATCHES):
            logits = np.asarray(logits_of(scaled(batch)))
            answers.append(logits.argmax(1))
    return np.concatenate(answers)


def predict_with_layer(model: Layer, test: Split) -> np.ndarray:
    return predict(lambda batch: model(paddle.to_tensor(batch)), test)


def measure(name: str, folder: Path, test: Split) -> Measured:
    files = find_graph(folder)
    runtime = load_onnx(files.program) if files.format == "onnx" else load_program(files, onednn=True)
    answers = predict(lambda batch: runtime([batch])[0], test)
    accuracy = np.mean(answers == test.labels)
    row(name, files.weight_bytes / 1e3, accuracy)
    return Measured(answers, accuracy, files.weight_bytes)


def measure_weight_only(bits: int, work: Path, test: Split) -> Measured:
    folder = pq.WeightQuantization(work / "float").quantize_weight_to_int(
        work / str(bits), quantizable_op_type=("conv2d", "depthwise_conv2d", "mul"), weight_bits=bits
    )
    return measure(f"weight-only {bits}", folder, test)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--images", type=Path, default="/usr/share/datasets/fashion-mnist")
    options = arguments.parse_args()
    work = options.work / "mobilenet"
    paddle.base.core.set_num_threads(THREADS)
    paddle.seed(0)

    train = read_split(options.images, "train")
    test = read_split(options.images, "t10k")
    model = float_model(train, work)
    calibration_images = train.images[: CALIBRATION_BATCHES * BATCH_SIZE]
    calib = [paddle.to_tensor(scaled(batch)) for batch in np.split(calibration_images, CALIBRATION_BATCHES)]

    ptq = pq.ImperativePTQ()
    calibrated = ptq.quantize(model)
    trained = pq.prepare_qat(model, "w8a8", calib, distill=True)
    for batch in calib:
        calibrated(batch)
    fit(trained, train, steps=60, rate=1e-4, distilled=True)
    fake_answers = predict_with_layer(trained, test)
    paddle.jit.save(model, str(work / "float/inference"), INPUT_SPEC)

    row("Model", "kB", "Accuracy")
    exact = measure("float", work / "float", test)
    int8 = measure_weight_only(8, work, test)
    target("size", int8.weight_bytes / exact.weight_bytes, "<=", 0.35)
    int16 = measure_weight_only(16, work, test)
    target("size", int16.weight_bytes / exact.weight_bytes, "<=", 0.6)
    target("agreement of 16 bits", np.mean(int16.answers == exact.answers), ">=", 0.998)

    pq.export(ptq.convert(calibrated), work / "ptq", "onnx", INPUT_SPEC, examples=calib, overwrite=True)
    measure("PTQ, ONNX", work / "ptq", test)

    converted = pq.convert(trained)
    converted_answers = predict_with_layer(converted, test)
    target("agreement of the converted model", np.mean(converted_answers == fake_answers), ">=", 0.995)
    for format in ("onnx", "paddle"):
        pq.export(converted, work / format, format, INPUT_SPEC, examples=calib, overwrite=True)
        exported = measure(f"QAT, {format}", work / format, test)
        target("points lost", 100 * (exact.accuracy - exported.accuracy), "<=", 0.5)
        target("agreement with fake quantization", np.mean(exported.answers == fake_answers), ">=", 0.995)
    finish()


if __name__ == "__main__":
    main()
