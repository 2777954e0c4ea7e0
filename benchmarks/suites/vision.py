"""Image models: ResNet18, large convolutional networks and PaddleOCR-VL."""

from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from ..data import fetch_model
from ..run import FLOAT, Rows, Run, speed_rows

OPENVINO = "OpenVINO int8"
SHORT_SIDE = 256
CROP = 224
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
# For each model with random weights, its title, and a batch's size, height and width.
LARGE_GRAPHS = {
    "detector": ("PP-OCRv6 medium detector", (1, 960, 960)),
    "recognizer": ("PP-OCRv6 medium recognizer", (6, 48, 320)),
    "backbone": ("HGNetV2 of PP-DocLayout_plus-L", (1, 800, 800)),
}
# Each block's kind, channels, height and width, as in PP-OCRv6 small's detector on a page, and in ResNet18.
BLOCKS = [
    ("PP-OCRv6", 48, 320, 240),
    ("PP-OCRv6", 96, 160, 120),
    ("PP-OCRv6", 192, 80, 60),
    ("PP-OCRv6", 384, 40, 30),
    ("ResNet", 64, 56, 56),
    ("ResNet", 256, 14, 14),
]


def as_batch(path: Path, height: int = CROP, width: int = CROP, crop: int = CROP) -> dict[str, np.ndarray]:
    """Returns the middle of a photo, by default as ImageNet's models take it."""
    with Image.open(path) as image:
        side = min(image.size) * crop / SHORT_SIDE
        left = (image.width - side) / 2
        top = (image.height - side) / 2
        middle = image.convert("RGB").resize((width, height), box=(left, top, left + side, top + side))
    pixels = (np.asarray(middle, np.float32) / 255 - MEAN) / DEVIATION
    return {"x": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])}


def resnet18(run: Run) -> Rows:
    paths, labels = zip(*run.data.photos()[: run.choose(None, 4)], strict=True)
    source = run.scratch / "resnet18"
    graph = run.scratch / "resnet18.onnx"
    run.call(run.product, "resnet.write_resnet18", fetch_model("timm/resnet18.a1_in1k"), source, graph)
    fewer = run.choose([], ["--calib-samples", 4, "--no-verify"])
    result = run.quantize(source, "--scheme", "w8a8", "--calib", run.data.calibration_list(), *fewer)
    calibration = [as_batch(photo.path) for photo in run.data.calibration_photos()[: run.choose(None, 4)]]
    workers = {
        FLOAT: run.start(run.product, "engines.OnnxRuntime", graph),
        "w8a8": run.start(run.product, "engines.Ours", result.folder),
        OPENVINO: run.start(run.peers, "engines.OpenVinoInt8", graph, calibration),
    }

    batches = [as_batch(path) for path in paths]
    timings = run.time({name: partial(worker.call, "infer", batches) for name, worker in workers.items()}, rounds=5)
    rows = speed_rows(timings, "w8a8")
    answers = {name: np.concatenate(timing.output).argmax(1) for name, timing in timings.items()}
    for name, row in rows.items():
        row["accuracy"] = np.mean(answers[name] == labels)
        row["agreement"] = np.mean(answers[name] == answers[FLOAT])
    rows[FLOAT]["mb"] = result.float_mb
    rows["w8a8"]["mb"] = result.mb
    return rows


def large_graphs(run: Run) -> Rows:
    rows = {}
    for name, (title, (count, height, width)) in LARGE_GRAPHS.items():
        photos = run.data.calibration_photos()[: 5 * count]
        images = np.concatenate([as_batch(photo.path, height, width)["x"] for photo in photos])
        calibration, timed = images[count:], [{"x": images[:count]}]
        graph = run.scratch / f"{name}.onnx"
        run.call(run.product, "random_graphs.write_graph", name, calibration[:count], graph)
        np.savez(run.scratch / "calib.npz", x=calibration)
        # Random layers amplify each other's errors, so the default budget would leave some of them in float.
        options = ["--calib", run.scratch / "calib.npz", "--max-drop", 100]
        result = run.quantize(graph, "--scheme", "w8a8", *options)
        workers = {
            FLOAT: run.start(run.product, "engines.OnnxRuntime", graph),
            "w8a8": run.start(run.product, "engines.Ours", result.folder),
        }
        timings = run.time({name: partial(worker.call, "run_all", timed) for name, worker in workers.items()})
        for contender, row in speed_rows(timings, "w8a8").items():
            rows[f"{title}, {contender}"] = row | {"peak_mb": workers[contender].peak_mb()}
    return rows


def blocks(run: Run) -> Rows:
    """Times each block on one core, against a loop that only does as many multiply-adds."""
    limit = run.start(run.product, "blocks.IntegerLimit", run.scratch / "limit.so")
    random = np.random.default_rng(0)
    np.savez(run.scratch / "calib.npz", x=random.standard_normal((4, 3, 32, 32), np.float32))
    rows = {}
    for kind, channels, height, width in BLOCKS[: run.choose(None, 1)]:
        graph = run.scratch / f"{kind}-{channels}.onnx"
        work = height * width * run.call(run.product, "blocks.write_stack", kind, channels, graph)
        result = run.quantize(graph, "--scheme", "w8a8", "--calib", run.scratch / "calib.npz", "--max-drop", 100)
        ours = run.start(run.product, "engines.Ours", result.folder, 1)
        batches = [{"x": random.standard_normal((1, 3, height, width), np.float32)}] * 3
        jobs = {"w8a8": partial(ours.call, "run_all", batches), "limit": partial(limit.call, "multiply", 3 * work)}
        timings = run.time(jobs)
        rows[f"{kind}, {channels} channels at {height} × {width}"] = {
            "gmacs": 3 * work / timings["w8a8"].median / 1e9,
            "limit_share": timings["w8a8"].speedup_over(timings["limit"]),
        }
    return rows


def documents(run: Run) -> Rows:
    source = run.scratch / "document-model"
    run.call(run.product, "document_models.write_random_model", source, not run.is_quick)
    folders = {FLOAT: source} | {scheme: run.round_to_nearest(source, scheme).folder for scheme in ("w8a8", "w4a16")}
    workers = {name: run.start(run.product, "document_models.Reader", folder) for name, folder in folders.items()}
    tokens = run.choose(64, 4)
    timings = run.time({name: partial(worker.call, "read", tokens) for name, worker in workers.items()}, rounds=3)
    rows = speed_rows(timings, "w8a8")
    for name, row in rows.items():
        row["peak_mb"] = workers[name].peak_mb()
    return rows
