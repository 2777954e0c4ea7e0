"""PP-OCRv6 small through paddleocr: whole pages, each model alone, and the time that quantizing takes."""

import argparse
import json
import os
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pypdfium2
import yaml
from common import HERE, Figures, finish, parser, quantize, row, run, target
from graph_peers import peer_graphs
from rapidfuzz.distance import Levenshtein

PARTS = ("pages", "models", "quantizing")
FLOAT = "float32"
FLUSHED = "float32, subnormal weights as zeros"
LEAST_SPEEDUPS = {"rec": 1.5, "det": 1.25}

Pages = list[list[str]]  # the lines of each


def flushed(models: Path, work: Path) -> Path:
    """A tenth of the detector's weights are subnormal, which slows float on Intel's CPUs. The targets ignore that."""
    folder = work / "flushed"
    shutil.copytree(models, folder, dirs_exist_ok=True)
    for path in folder.glob("*/inference.onnx"):
        model = onnx.load(path)
        for tensor in model.graph.initializer:
            values = onnx.numpy_helper.to_array(tensor)
            if values.dtype == np.float32:
                kept = np.where(np.abs(values) < 1e-12, np.float32(0), values)
                tensor.CopyFrom(onnx.numpy_helper.from_array(kept, tensor.name))
        onnx.save(model, path)
    return folder


def unspaced(text: str) -> str:
    return "".join(text.split())


def same_lines(pages: Pages, exact: Pages) -> float:
    """The share of float's lines that are read in just the same way, spaces included."""
    same = sum((Counter(ours) & Counter(theirs)).total() for ours, theirs in zip(pages, exact, strict=True))
    return same / sum(map(len, exact))


def character_error(pages: Pages, texts: list[str]) -> float:
    """In percent, without spaces."""
    read = [unspaced("".join(lines)) for lines in pages]
    truths = [unspaced(text) for text in texts]
    return 100 * sum(map(Levenshtein.distance, read, truths)) / sum(map(len, truths))


class Documents:
    def __init__(self, folder: Path) -> None:
        self.calib = folder / "calib.pdf"
        self.pages = sorted((folder / "eval").glob("*.png"))
        self.texts = [page.with_suffix(".txt").read_text("utf-8") for page in self.pages]

    def compare(self, measurement: str, variants: Figures, *flags: object) -> dict[str, Figures]:
        """Prints a row for each variant, and returns its figures."""
        measured = probe(measurement, *self.pages, "--variants", json.dumps(variants, default=str), *flags)
        fastest_float = min(measured[name]["seconds"] for name in (FLOAT, FLUSHED))
        row("", "Speed", "Over the faster float", "Lines as float reads them", "Character error, %")
        for name, figures in measured.items():
            figures["speedup"] = fastest_float / figures["seconds"]
            figures["same"] = same_lines(figures["lines"], measured[FLOAT]["lines"])
            figures["error"] = character_error(figures["lines"], self.texts)
            over_stock = measured[FLOAT]["seconds"] / figures["seconds"]
            row(name, over_stock, figures["speedup"], figures["same"], figures["error"])
        return measured


def probe(*arguments: object) -> Figures:
    return run(sys.executable, HERE / "ocr_probe.py", *arguments).report


def peers_of(stage: str, models: Path, documents: Documents, options: argparse.Namespace) -> dict[str, Path]:
    """Both quantizers get what reaches the model from the calibration pages."""
    inputs = options.work / "inputs.pickle"
    probe("record", documents.calib, "--models", models, "--stage", stage, "--to", inputs)
    graph = flushed(models, options.work) / stage / "inference.onnx"
    return peer_graphs(graph, inputs, options.work / f"peers-{stage}", options.peer_python)


def check_pages(models: Path, documents: Documents, peers: dict[str, dict[str, Path]], work: Path) -> None:
    variants = {
        FLOAT: {"models": models},
        FLUSHED: {"models": flushed(models, work)},
        "with calib": {"models": models, "quantize": {"scheme": "w8a8", "calib": documents.calib}},
        "without calib": {"models": models, "quantize": "w8a8"},
    }
    for name in peers["rec"]:
        if "OpenVINO" in name:  # ONNX Runtime's quantizer gains nothing on either model alone
            variants[name] = {"models": models, "graphs": {stage: graphs[name] for stage, graphs in peers.items()}}
    measured = documents.compare("whole_pages", variants)
    for name, most_points in (("with calib", 0.2), ("without calib", 0.5)):
        target(f"{name}: speed", measured[name]["speedup"], ">=", 1.4)
        target(f"{name}: character error", measured[name]["error"], "<=", measured[FLOAT]["error"] + most_points)
    target("lines as float reads them", measured["with calib"]["same"], ">=", 0.98)


def check_model(
    stage: str, models: Path, documents: Documents, calib: Path, peers: dict[str, Path], work: Path
) -> None:
    ours = work / f"v6-{stage}"
    quantize(models / stage, ours, "--scheme", "w8a8", "--calib", calib)
    graph = models / stage / "inference.onnx"
    floats = {FLOAT: graph, FLUSHED: flushed(models, work) / stage / graph.name}
    variants = floats | {"ours": ours / graph.name} | peers
    measured = documents.compare("one_model", variants, "--models", models, "--stage", stage)
    target(f"{stage}: speed", measured["ours"]["speedup"], ">=", LEAST_SPEEDUPS[stage])


def page_images(pdf: Path, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    for number, page in enumerate(pypdfium2.PdfDocument(pdf)):
        page.render(scale=2).to_pil().save(folder / f"{number}.png")
    return folder


def line_images(pdf: Path, folder: Path) -> Path:
    """The dense pages have a line every 36 pixels."""
    folder.mkdir(exist_ok=True)
    for number, page in enumerate(pypdfium2.PdfDocument(pdf)):
        image = page.render(scale=2).to_pil()
        for top in range(46, 1126, 36):
            strip = image.crop((50, top, image.width, top + 32))
            *_, right, _ = strip.convert("L").point(lambda value: value < 128).getbbox()
            strip.crop((0, 0, right + 8, strip.height)).save(folder / f"{number}-{top:04}.png")
    return folder


def check_quantizing(models: Path, documents: Documents, release: Path, work: Path) -> None:
    """The first release reads no PDF, so both get its pages as images."""
    from paddlex.inference.pipelines import get_pipeline_path

    config = yaml.safe_load(get_pipeline_path("OCR").read_text("utf-8"))
    config |= {"use_doc_preprocessor": False, "use_textline_orientation": False, "engine": "onnxruntime"}
    for module, stage in (("TextDetection", "det"), ("TextRecognition", "rec")):
        config["SubModules"][module] |= {"model_name": f"PP-OCRv6_small_{stage}", "model_dir": str(models / stage)}
    (work / "v6.yaml").write_text(yaml.safe_dump(config))
    flags = "--scheme", "w8a8", "--calib", page_images(documents.calib, work / "page-images")

    now = quantize(work / "v6.yaml", work / "v6-pipeline", *flags)
    os.environ["PYTHONPATH"] = str(release)
    then = quantize(work / "v6.yaml", work / "v6-pipeline-released", *flags)
    row("Seconds to quantize", "with the first release", "Peak MB", "with the first release")
    row(now.seconds, then.seconds, now.peak_mb, then.peak_mb)
    target("time to quantize", now.seconds / then.seconds, "<=", 0.5)


def main() -> None:
    arguments = parser(__doc__, peers=True)
    arguments.add_argument("--ocr", type=Path, required=True, help="the models and their pages; see docs/benchmarks.md")
    arguments.add_argument("--release", type=Path, help="a checkout of the first release")
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = arguments.parse_args()
    work = options.work.absolute()
    work.mkdir(parents=True, exist_ok=True)
    models = options.ocr.absolute() / "v6"
    documents = Documents(options.ocr.absolute() / "documents")
    shutil.rmtree(work / "cache", ignore_errors=True)
    os.environ.update(PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK="True", PADDLE_QUANT_CACHE=str(work / "cache"))

    if {"pages", "models"} & set(options.parts):
        peers = {stage: peers_of(stage, models, documents, options) for stage in ("det", "rec")}
    if "pages" in options.parts:
        check_pages(models, documents, peers, work)
    if "models" in options.parts:
        check_model("rec", models, documents, line_images(documents.calib, work / "line-images"), peers["rec"], work)
        check_model("det", models, documents, documents.calib, peers["det"], work)
    if "quantizing" in options.parts and options.release:
        check_quantizing(models, documents, options.release.absolute(), work)
    finish()


if __name__ == "__main__":
    main()
