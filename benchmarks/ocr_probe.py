"""The measurements of ocr.py that need paddleocr. Models take turns, and the figures are printed as JSON."""

import argparse
import json
import pickle
from pathlib import Path

import numpy as np
from common import THREADS, Figures
from graph_peers import Engine, engine_of, seconds_of, seconds_on
from paddleocr import PaddleOCR

MODELS = {"det": "text_det_model", "rec": "text_rec_model"}


def reader(models: Path, **options: object) -> PaddleOCR:
    """In paddleocr's own settings for the two models. Float runs on ONNX Runtime too."""
    if "quantize" not in options:
        options |= {"engine": "onnxruntime", "engine_config": {"intra_op_num_threads": THREADS}}
    return PaddleOCR(
        text_detection_model_name="PP-OCRv6_small_det",
        text_detection_model_dir=str(models / "det"),
        text_recognition_model_name="PP-OCRv6_small_rec",
        text_recognition_model_dir=str(models / "rec"),
        use_doc_orientation_classify=False,
        use_doc_unwarping=False,
        use_textline_orientation=False,
        **options,
    )


def lines_of(ocr: PaddleOCR, pages: list[str]) -> list[list[str]]:
    return [page["rec_texts"] for page in ocr.predict(pages)]


def run_on(ocr: PaddleOCR, stage: str, engine: Engine) -> None:
    predictor = getattr(ocr.paddlex_pipeline, MODELS[stage])
    predictor.runner = lambda x: engine(x[0])


def variant_reader(settings: Figures) -> PaddleOCR:
    """`graphs` names a peer's file for each stage."""
    graphs = settings.pop("graphs", {})
    ocr = reader(Path(settings.pop("models")), **settings)
    for stage, graph in graphs.items():
        run_on(ocr, stage, engine_of(graph))
    return ocr


def whole_pages(options: argparse.Namespace) -> Figures:
    readers = {name: variant_reader(settings) for name, settings in options.variants.items()}
    seconds = seconds_of({name: lambda ocr=ocr: ocr.predict(options.pages) for name, ocr in readers.items()})
    return {name: {"seconds": seconds[name], "lines": lines_of(ocr, options.pages)} for name, ocr in readers.items()}


def inputs_of(ocr: PaddleOCR, stage: str, pages: list[str]) -> list[np.ndarray]:
    """The batches that reach one model while the pipeline reads these pages."""
    predictor = getattr(ocr.paddlex_pipeline, MODELS[stage])
    engine = predictor.runner
    batches = []
    predictor.runner = lambda x: batches.append(x[0]) or engine(x)
    ocr.predict(pages)
    predictor.runner = engine
    return batches


def record(options: argparse.Namespace) -> Figures:
    """Keeps what reaches one model, a row at a time, for a peer to calibrate on."""
    batches = inputs_of(reader(options.models), options.stage, options.pages)
    rows = [row[None] for batch in batches for row in batch]
    options.to.write_bytes(pickle.dumps(rows[:: max(1, len(rows) // 64)]))
    return {}


def one_model(options: argparse.Namespace) -> Figures:
    """Each graph alone in its stock engine, and then the lines that the float pipeline reads with it."""
    ocr = reader(options.models)
    batches = inputs_of(ocr, options.stage, options.pages[:2])
    engines = {name: engine_of(graph) for name, graph in options.variants.items()}
    seconds = seconds_on(batches, engines)
    figures = {}
    for name, engine in engines.items():
        run_on(ocr, options.stage, engine)
        figures[name] = {"seconds": seconds[name], "lines": lines_of(ocr, options.pages)}
    return figures


def main() -> None:
    measurements = {each.__name__: each for each in (whole_pages, one_model, record)}
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("measurement", choices=measurements)
    arguments.add_argument("pages", nargs="+")
    arguments.add_argument("--variants", type=json.loads)
    arguments.add_argument("--models", type=Path)
    arguments.add_argument("--stage", choices=MODELS)
    arguments.add_argument("--to", type=Path)
    options = arguments.parse_args()
    print(json.dumps(measurements[options.measurement](options)))


if __name__ == "__main__":
    main()
