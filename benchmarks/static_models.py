"""PaddleX models: weight-only storage, full int8 on ONNX Runtime, and the OCR pipeline."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import yaml
from common import HERE, THREADS, Figures, finish, parser, quantize, row, run, source_folder, target
from graph_peers import peer_graphs

PARTS = ("weights", "int8", "pipeline")
CALIBRATION_PAGES = 12  # the rest are held out
RESNET_CONFIG = {
    "Global": {"model_name": "ResNet18"},
    "PreProcess": {
        "transform_ops": [
            {"ResizeImage": {"resize_short": 256}},
            {"CropImage": {"size": 224}},
            {"NormalizeImage": None},
            {"ToCHWImage": None},
        ]
    },
    "PostProcess": {"Topk": {"topk": 1}},
}


class Model(NamedTuple):
    """A static model, the images that calibrate it, if any do, and those that it is scored on."""

    name: str
    folder: Path
    calib: Path | None
    held_out: Path


def resnet18(work: Path) -> Path:
    """timm's weights, as a PaddleX model. It is made once."""
    folder = work / "resnet18"
    if folder.exists():
        return folder

    import paddle
    from safetensors.numpy import load_file

    weights = {}
    for name, values in load_file(source_folder("timm/resnet18.a1_in1k") / "model.safetensors").items():
        paddle_name = name.replace("running_mean", "_mean").replace("running_var", "_variance")
        weights[paddle_name] = values
    weights["fc.weight"] = weights["fc.weight"].T

    model = paddle.vision.models.resnet18()
    model.set_state_dict({name: weights[name] for name in model.state_dict()})
    model.eval()
    spec = paddle.static.InputSpec([None, 3, 224, 224], name="x")
    paddle.jit.save(paddle.nn.Sequential(model, paddle.nn.Softmax()), str(folder / "inference"), [spec])
    (folder / "inference.yml").write_text(yaml.safe_dump(RESNET_CONFIG))
    return folder


def write_list(path: Path, pages: list[Path]) -> Path:
    path.write_text("".join(f"{page}\n" for page in pages))
    return path


def measure(model: Model, scheme: str, work: Path) -> Figures:
    flags = ["--scheme", scheme, "--eval", model.held_out]
    if scheme == "w8a8":
        flags += ["--calib", model.calib]
    report = quantize(model.folder, work / f"{model.name}-{scheme}", *flags).report

    scores = [report["fidelity"].get(key) for key in ("float_accuracy", "accuracy", "agreement")]
    speed = report["speed"]
    speedups = [speed["samples_per_second"] / baseline for baseline in speed["baselines"].values()]
    row(model.name, scheme, report["size"]["ratio"], *scores, *speedups)
    return report


def check_weight_only(model: Model, work: Path) -> None:
    report = measure(model, "w8a16", work)
    target("size", report["size"]["ratio"], "<=", 0.35)
    report = measure(model, "w16", work)
    target("size", report["size"]["ratio"], "<=", 0.6)
    target("agreement", report["fidelity"]["agreement"], ">=", 0.998)


def check_int8(model: Model, work: Path, least_speedup: float) -> None:
    report = measure(model, "w8a8", work)
    target("points lost", round(report["fidelity"]["drop"], 9), "<=", 1)
    target("speed over ONNX Runtime float32", report["speed"]["speedup"], ">=", least_speedup)


def against_peers(model: Model, work: Path, peer_python: str | None) -> None:
    """For a classifier whose `w8a8` result is there already."""
    graph = work / f"{model.name}.onnx"
    files = ["--model_filename", "inference.json", "--params_filename", "inference.pdiparams"]
    subprocess.run(["paddle2onnx", "--model_dir", model.folder, *files, "--save_file", graph], check=True)
    inputs = work / "inputs.pickle"
    run(sys.executable, HERE / "classifier_probe.py", model.calib, "--record", inputs)
    graphs = {"float32": graph, "ours": work / f"{model.name}-w8a8" / "inference.onnx"}
    graphs |= peer_graphs(graph, inputs, work / f"peers-{model.name}", peer_python)

    flags = ["--graphs", json.dumps(graphs, default=str)]
    measured = run(sys.executable, HERE / "classifier_probe.py", model.held_out, *flags).report
    row(model.name, "Speed over ONNX Runtime float32", "Top-1")
    for name, figures in measured.items():
        row(name, measured["float32"]["seconds"] / figures["seconds"], figures["top1"])


def pipeline_config(ocr: Path) -> dict[str, object]:
    onednn = {"run_mode": "mkldnn", "cpu_threads": THREADS}
    detection = {
        "model_name": "PP-OCRv4_mobile_det",
        "model_dir": str(ocr / "det"),
        # With the new IR, oneDNN fails on the detector's interpolations.
        "engine_config": onednn | {"enable_new_ir": False},
    }
    recognition = {
        "model_name": "PP-OCRv4_mobile_rec",
        "model_dir": str(ocr / "rec"),
        "engine_config": onednn,
        "batch_size": 6,
    }
    return {
        "pipeline_name": "OCR",
        "text_type": "general",
        "use_doc_preprocessor": False,
        "use_textline_orientation": False,
        "SubModules": {"TextDetection": detection, "TextRecognition": recognition},
    }


def lines_with_pages(result: Figures) -> list[tuple[int, str]]:
    return [(page, line) for page, lines in enumerate(result["lines"]) for line in lines]


def check_pipeline(ocr: Path, calib: Path, pages: list[Path], work: Path) -> None:
    shutil.rmtree(work / "cache", ignore_errors=True)
    os.environ["PADDLE_QUANT_CACHE"] = str(work / "cache")
    config = pipeline_config(ocr)
    float_config = work / "float.yaml"
    float_config.write_text(yaml.safe_dump(config))
    int8_config = work / "int8.yaml"
    int8_config.write_text(yaml.safe_dump(config | {"quantize": {"scheme": "w8a8", "calib": str(calib)}}))
    report = run(sys.executable, HERE / "pipeline_probe.py", float_config, int8_config, *pages).report
    exact, quantized = report["results"]

    exact_lines = lines_with_pages(exact)
    quantized_lines = lines_with_pages(quantized)
    common_lines = set(exact_lines) & set(quantized_lines)
    f_score = 2 * len(common_lines) / (len(exact_lines) + len(quantized_lines))
    row("Lines", "Same lines", "ms a page, float", "quantized")
    row(len(exact_lines), f_score, exact["ms"], quantized["ms"])
    target("lines read as float reads them", f_score, ">=", 0.99)
    target("speed over Paddle Inference with oneDNN", exact["ms"] / quantized["ms"], ">=", 1.5)


def main() -> None:
    os.environ["PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK"] = "True"
    arguments = parser(__doc__, data=True, peers=True)
    arguments.add_argument("--ocr", type=Path, required=True, help="PP-OCRv4 and its images; see docs/benchmarks.md")
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = arguments.parse_args()
    work = options.work.absolute()
    work.mkdir(parents=True, exist_ok=True)
    ocr = options.ocr.absolute()
    photos = options.data / "imagenet"

    pages = sorted((ocr / "pages").iterdir())
    held_out_pages = pages[CALIBRATION_PAGES:]
    calibration_list = write_list(work / "pages-calib.txt", pages[:CALIBRATION_PAGES])
    held_out_list = write_list(work / "pages-eval.txt", held_out_pages)
    resnet = Model("ResNet18", resnet18(work), photos / "calib.txt", photos / "eval.txt")
    recognition = Model("recognition", ocr / "rec", ocr / "calib.txt", ocr / "eval.txt")
    detection = Model("detection", ocr / "det", calibration_list, held_out_list)
    orientation = Model("PP-LCNet", options.data / "PP-LCNet_x0_25_textline_ori", None, ocr / "eval")

    row("Model", "Scheme", "Size", "Float accuracy", "Accuracy", "Agreement", "Speed over each float engine")
    if "weights" in options.parts:
        for model in (resnet, recognition, detection, orientation):
            check_weight_only(model, work)
    if "int8" in options.parts:
        check_int8(resnet, work, least_speedup=1.8)
        against_peers(resnet, work, options.peer_python)
        check_int8(recognition, work, least_speedup=1.2)
        report = measure(detection, "w8a8", work)
        target("box F-score", report["fidelity"]["agreement"], ">=", 0.98)
    if "pipeline" in options.parts:
        check_pipeline(ocr, calibration_list, held_out_pages, work)
    finish()


if __name__ == "__main__":
    main()
