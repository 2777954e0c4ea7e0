"""An image classifier's graphs in their stock engines, taking turns: top-1 and seconds, printed as JSON."""

import argparse
import json
import pickle
from pathlib import Path

import cv2
import numpy as np
from common import Figures
from graph_peers import engine_of, seconds_on

SHORT_SIDE = 256
CROP = 224
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
TIMED_PHOTOS = 50


def as_batch(path: Path) -> np.ndarray:
    """The middle of a photo, as ImageNet's models take it."""
    pixels = cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)
    scale = SHORT_SIDE / min(pixels.shape[:2])
    pixels = cv2.resize(pixels, None, fx=scale, fy=scale)
    top = (pixels.shape[0] - CROP) // 2
    left = (pixels.shape[1] - CROP) // 2
    middle = pixels[top : top + CROP, left : left + CROP].astype(np.float32) / 255
    return np.ascontiguousarray(((middle - MEAN) / DEVIATION).transpose(2, 0, 1)[None])


def compare(graphs: dict[str, str], batches: list[np.ndarray], labels: list[int]) -> Figures:
    engines = {name: engine_of(graph) for name, graph in graphs.items()}
    seconds = seconds_on(batches[:TIMED_PHOTOS], engines)
    figures = {}
    for name, engine in engines.items():
        answers = [engine(batch)[0].argmax() for batch in batches]
        figures[name] = {"seconds": seconds[name], "top1": np.mean(np.equal(answers, labels))}
    return figures


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("photos", type=Path, help="a PaddleClas list")
    arguments.add_argument("--graphs", type=json.loads, default={}, help="by their titles")
    arguments.add_argument("--record", type=Path, help="receives the batches, for a peer to calibrate on")
    options = arguments.parse_args()

    rows = [line.split() for line in options.photos.read_text().splitlines()]
    batches = [as_batch(options.photos.parent / name) for name, _ in rows]
    if options.record:
        options.record.write_bytes(pickle.dumps(batches))
    print(json.dumps(compare(options.graphs, batches, [int(label) for _, label in rows])))


if __name__ == "__main__":
    main()
