"""Image models: OCR on real pages, ResNet18 and PaddleOCR-VL."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from ..data import Page, fetch_model
from ..run import FLOAT, Rows, Run, speed_rows

OPENVINO = "OpenVINO int8"
SHORT_SIDE = 256
CROP = 224
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def edits_to_find(line: str, text: str) -> int:
    """Returns the least Levenshtein distance between the line and any stretch of the text."""
    characters = np.array(list(text), "U1")
    places = np.arange(len(text) + 1)
    edits = np.zeros_like(places)  # The stretch may start anywhere.
    for character in line:
        replaced = edits[:-1] + (characters != character)
        edits = edits + 1
        edits[1:] = np.minimum(edits[1:], replaced)
        edits = np.minimum.accumulate(edits - places) + places  # Each extra character of the text costs one edit.
    return int(edits.min())


def character_error(pages: Sequence[Page], readings: Sequence[list[str]]) -> float:
    """Returns the edits for each labelled character, whatever the spaces, the case and the order of the lines."""
    edits = 0
    characters = 0
    for page, reading in zip(pages, readings, strict=True):
        text = _normalize("".join(reading))
        for line in map(_normalize, page.lines):
            edits += edits_to_find(line, text)
            characters += len(line)
    return edits / characters


def _normalize(text: str) -> str:
    return "".join(text.casefold().split())


def ocr(run: Run, size: str) -> Rows:
    models = run.data.ocr_models(size)
    pages = run.data.pages()[: run.choose(None, 1)]
    config = run.scratch / "ocr.yaml"
    workers = {FLOAT: run.start(run.product, "paddlex_models.FloatOcr", models, size, config)}
    result = run.quantize(config, "--scheme", "w8a8", *run.choose([], ["--calib", pages[0].path, "--no-verify"]))
    workers["w8a8"] = run.start(run.product, "paddlex_models.QuantizedOcr", result.folder)
    workers["faster-paddle"] = run.start(run.peers, "engines.FasterPaddle", size)

    paths = [page.path for page in pages]
    for worker in workers.values():
        worker.call("read", paths[:1])  # A whole round to warm up would take minutes.
    jobs = {name: partial(worker.call, "read", paths) for name, worker in workers.items()}
    timings = run.time(jobs, rounds=3, warm_up=False)
    rows = speed_rows(timings, "w8a8")
    for name, row in rows.items():
        row["character_error"] = character_error(pages, timings[name].output)
        row["peak_mb"] = workers[name].peak_mb()
    rows[FLOAT]["mb"] = result.float_mb
    rows["w8a8"]["mb"] = result.mb
    rows["w8a8"]["quantizing_seconds"] = result.seconds
    rows["w8a8"]["added_error"] = rows["w8a8"]["character_error"] - rows[FLOAT]["character_error"]
    return rows


def as_batch(path: Path) -> dict[str, np.ndarray]:
    """Returns the middle of a photo, as ImageNet's models take it."""
    with Image.open(path) as image:
        side = min(image.size) * CROP / SHORT_SIDE
        left = (image.width - side) / 2
        top = (image.height - side) / 2
        middle = image.convert("RGB").resize((CROP, CROP), box=(left, top, left + side, top + side))
    pixels = (np.asarray(middle, np.float32) / 255 - MEAN) / DEVIATION
    return {"x": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])}


def resnet18(run: Run) -> Rows:
    paths, labels = zip(*run.data.photos()[: run.choose(None, 4)], strict=True)
    source = run.scratch / "resnet18"
    graph = run.scratch / "resnet18.onnx"
    run.call(run.product, "paddlex_models.write_resnet18", fetch_model("timm/resnet18.a1_in1k"), source, graph)
    fewer = run.choose([], ["--calib-samples", 4, "--no-verify"])
    result = run.quantize(source, "--scheme", "w8a8", "--calib", run.data.calibration_list(), *fewer)
    calibration = [as_batch(photo.path) for photo in run.data.calibration_photos()[: run.choose(None, 4)]]
    workers = {
        FLOAT: run.start(run.product, "engines.OnnxRuntime", graph),
        "w8a8": run.start(run.product, "engines.OnnxRuntime", result.folder / "inference.onnx"),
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
