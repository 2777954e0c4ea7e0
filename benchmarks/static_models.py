"""PaddleX models: weight-only storage, full int8 on ONNX Runtime, and the OCR pipeline."""

import os
import sys
from pathlib import Path

import yaml
from common import HERE, THREADS, finish, parser, quantize, row, run, source_folder, target

PARTS = ("weights", "int8", "pipeline")
os.environ["PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK"] = "True"
arguments = parser(__doc__, data=True)
arguments.add_argument("--ocr", type=Path, required=True, help="PP-OCRv4 and its images; see docs/benchmarks.md")
arguments.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
options = arguments.parse_args()
work, ocr, photos = options.work.absolute(), options.ocr.absolute(), options.data / "imagenet"


def resnet18() -> Path:
    if not (folder := work / "resnet18").exists():
        import paddle
        from safetensors.numpy import load_file

        weights = load_file(source_folder("timm/resnet18.a1_in1k") / "model.safetensors")
        weights = {
            k.replace("running_mean", "_mean").replace("running_var", "_variance"): v for k, v in weights.items()
        }
        model = paddle.vision.models.resnet18()
        model.set_state_dict(
            {name: weights[name].T if name == "fc.weight" else weights[name] for name in model.state_dict()}
        )
        model.eval()
        spec = paddle.static.InputSpec([None, 3, 224, 224], name="x")
        paddle.jit.save(paddle.nn.Sequential(model, paddle.nn.Softmax()), str(folder / "inference"), [spec])
        steps = [
            {"ResizeImage": {"resize_short": 256}},
            {"CropImage": {"size": 224}},
            {"NormalizeImage": None},
            {"ToCHWImage": None},
        ]
        config = {
            "Global": {"model_name": "ResNet18"},
            "PreProcess": {"transform_ops": steps},
            "PostProcess": {"Topk": {"topk": 1}},
        }
        (folder / "inference.yml").write_text(yaml.safe_dump(config))
    return folder


pages = sorted((ocr / "pages").iterdir())
for name, half in (("calib", pages[:12]), ("eval", pages[12:])):
    (work / f"pages-{name}.txt").write_text("".join(f"{page}\n" for page in half))
MODELS = {
    "ResNet18": (resnet18(), photos / "calib.txt", photos / "eval.txt"),
    "recognition": (ocr / "rec", ocr / "calib.txt", ocr / "eval.txt"),
    "detection": (ocr / "det", work / "pages-calib.txt", work / "pages-eval.txt"),
    "PP-LCNet": (options.data / "PP-LCNet_x0_25_textline_ori", None, ocr / "eval"),
}


def measured(name: str, scheme: str) -> dict:
    folder, calib, held_out = MODELS[name]
    data = "--eval", held_out, *(("--calib", calib) if scheme == "w8a8" else ())
    report = quantize(folder, work / f"{name}-{scheme}", "--scheme", scheme, *data)
    figures, speed = report["fidelity"], report["speed"]
    speedups = (speed["samples_per_second"] / each for each in speed["baselines"].values())
    row(
        name, scheme, report["size"]["ratio"], *map(figures.get, ("float_accuracy", "accuracy", "agreement")), *speedups
    )
    return report


row("Model", "Scheme", "Size", "Float accuracy", "Accuracy", "Agreement", "Speed over each float engine")
for name in MODELS if "weights" in options.parts else ():
    target("size", measured(name, "w8a16")["size"]["ratio"], "<=", 0.35)
    report = measured(name, "w16")
    target("size", report["size"]["ratio"], "<=", 0.6)
    target("agreement", report["fidelity"]["agreement"], ">=", 0.998)
if "int8" in options.parts:
    for name, lead in (("ResNet18", 1.8), ("recognition", 1.2)):
        report = measured(name, "w8a8")
        target("points lost", report["fidelity"]["drop"], "<=", 1)
        target("speed over ONNX Runtime float32", report["speed"]["speedup"], ">=", lead)
    target("box F-score", measured("detection", "w8a8")["fidelity"]["agreement"], ">=", 0.98)
if "pipeline" in options.parts:
    onednn = {"run_mode": "mkldnn", "cpu_threads": THREADS}
    modules = {
        # With the new IR, oneDNN fails on the detector's interpolations.
        "TextDetection": {"model_name": "PP-OCRv4_mobile_det", "engine_config": onednn | {"enable_new_ir": False}},
        "TextRecognition": {"model_name": "PP-OCRv4_mobile_rec", "engine_config": onednn, "batch_size": 6},
    }
    for module, folder in zip(modules.values(), ("det", "rec"), strict=True):
        module["model_dir"] = str(ocr / folder)
    config = {"pipeline_name": "OCR", "text_type": "general", "SubModules": modules}
    config |= {"use_doc_preprocessor": False, "use_textline_orientation": False}
    os.environ["PADDLE_QUANT_CACHE"], configs = str(work / "cache"), (work / "float.yaml", work / "int8.yaml")
    configs[0].write_text(yaml.safe_dump(config))
    configs[1].write_text(
        yaml.safe_dump(config | {"quantize": {"scheme": "w8a8", "calib": str(work / "pages-calib.txt")}})
    )
    results = run(sys.executable, HERE / "pipeline_probe.py", *configs, *pages[12:])["results"]
    exact, rounded = ([(page, line) for page, lines in enumerate(each["lines"]) for line in lines] for each in results)
    same = 2 * len(set(exact) & set(rounded)) / (len(exact) + len(rounded))
    row("Lines", "Same lines", "ms a page, float", "quantized")
    row(len(exact), same, results[0]["ms"], results[1]["ms"])
    target("lines read as float reads them", same, ">=", 0.99)
    target("speed over Paddle Inference with oneDNN", results[0]["ms"] / results[1]["ms"], ">=", 1.5)
finish()
