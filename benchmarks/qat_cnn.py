"""A narrow MobileNetV1, trained here on Fashion-MNIST, in every scheme. Each row is measured on its exported file."""

import gzip
from pathlib import Path

import numpy as np
import paddle
from common import THREADS, finish, parser, row, target

import paddle_quant_plugin as pq
from paddle_quant_plugin.graphs.files import find_graph
from paddle_quant_plugin.graphs.runtimes import onnx_runtime, paddle_runtime

arguments = parser(__doc__)
arguments.add_argument("--images", type=Path, default="/usr/share/datasets/fashion-mnist")
options = arguments.parse_args()
work, spec = options.work / "mobilenet", [paddle.static.InputSpec([None, 3, 32, 32], name="x")]
paddle.base.core.set_num_threads(THREADS)
paddle.seed(0)


def read(part: str) -> tuple[np.ndarray, np.ndarray]:
    images, labels = (
        np.frombuffer(
            gzip.decompress((options.images / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return np.pad(images.reshape(-1, 1, 28, 28), ((0, 0), (0, 0), (2, 2), (2, 2))), labels.astype(np.int64)


def scaled(images: np.ndarray) -> np.ndarray:
    return images.repeat(3, 1) / np.float32(255)


def fit(model: paddle.nn.Layer, steps: int, rate: float, distilled: bool = False) -> None:
    schedule = paddle.optimizer.lr.OneCycleLR(rate, steps, end_learning_rate=rate / 100, phase_pct=0.1)
    optimizer, order = (
        paddle.optimizer.Adam(schedule, parameters=model.parameters()),
        np.random.default_rng(steps).permutation(len(train)),
    )
    for batch in np.resize(order, (steps, 64)):
        output = model(paddle.to_tensor(scaled(train[batch])))
        loss = (
            output[0]
            if distilled
            else paddle.nn.functional.cross_entropy(output, paddle.to_tensor(train_labels[batch]))
        )
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
    model.eval()


def predicted(run: object) -> np.ndarray:
    with paddle.no_grad():
        return np.concatenate([np.asarray(run(scaled(batch))).argmax(1) for batch in np.split(test, 50)])


def measured(name: str, folder: Path) -> np.ndarray:
    files = find_graph(folder)
    runtime = onnx_runtime(files.program) if files.is_onnx else paddle_runtime(files, onednn=True)
    answers = predicted(lambda batch: runtime([batch])[0])
    sizes[name] = files.weight_bytes
    row(name, sizes[name] / 1e3, np.mean(answers == test_labels))
    return answers


(train, train_labels), (test, test_labels), sizes = read("train"), read("t10k"), {}
model = paddle.vision.models.mobilenet_v1(scale=0.25, num_classes=10)
if not (saved := work / "float.pdparams").exists():
    fit(model, 500, 0.01)
    paddle.save(model.state_dict(), str(saved))
model.set_state_dict(paddle.load(str(saved)))
model.eval()
calib = [paddle.to_tensor(scaled(batch)) for batch in np.split(train[:512], 8)]
ptq = pq.ImperativePTQ()
calibrated, trained = ptq.quantize(model), pq.prepare_qat(model, "w8a8", calib, distill=True)
for batch in calib:
    calibrated(batch)
fit(trained, 60, 1e-4, distilled=True)
faked = predicted(lambda batch: trained(paddle.to_tensor(batch)))
paddle.jit.save(model, str(work / "float/inference"), spec)

row("Model", "kB", "Accuracy")
exact = measured("float", work / "float")
for bits, share in ((8, 0.35), (16, 0.6)):
    kinds = "conv2d", "depthwise_conv2d", "mul"
    folder = pq.WeightQuantization(work / "float").quantize_weight_to_int(
        work / str(bits), quantizable_op_type=kinds, weight_bits=bits
    )
    answers = measured(f"weight-only {bits}", folder)
    target("size", sizes[f"weight-only {bits}"] / sizes["float"], "<=", share)
target("agreement of 16 bits", np.mean(answers == exact), ">=", 0.998)
pq.export(ptq.convert(calibrated), work / "ptq", "onnx", spec, examples=calib, overwrite=True)
measured("PTQ, ONNX", work / "ptq")
small = pq.convert(trained)
target(
    "agreement of the converted model", np.mean(predicted(lambda x: small(paddle.to_tensor(x))) == faked), ">=", 0.995
)
for format in ("onnx", "paddle"):
    pq.export(small, work / format, format, spec, examples=calib, overwrite=True)
    answers = measured(f"QAT, {format}", work / format)
    target("points lost", 100 * (np.mean(exact == test_labels) - np.mean(answers == test_labels)), "<=", 0.5)
    target("agreement with fake quantization", np.mean(answers == faked), ">=", 0.995)
finish()
