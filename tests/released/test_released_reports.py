"""The files and JSON keys that the latest release documents, in docs/report.md, format.md and export.md."""

import os

import paddle
import pytest
from release_1 import CALIBRATION, read_json

import paddle_quant_plugin as pq

TEXTS = "--eval data/dev.txt --eval-samples 2 --eval-seqlen 32"
REPORT_FILES = {"quantization.json", "report.json", "report.html", "quantize.log"}
MANIFEST_KEYS = {"format_version", "recipe", "layers", "float_layers", "errors", "source", "calibration", "notes"}
MANIFEST_KEYS |= {"versions", "files", "checksums"}
LAYER_KEYS = {"kind", "inputs", "outputs", "format", "activations", "transposed", "tied_to", "weight_only"}


def assert_is_report(report):
    assert {"size", "speed", "fidelity"} <= report.keys()
    assert report["verdict"]["loss"] in ("negligible", "noticeable", "serious", "unknown")
    assert "little data" in report["verdict"]["doubts"]


def assert_is_static_result(folder, engine):
    manifest = read_json(f"{folder}/quantization.json")
    assert manifest.keys() >= MANIFEST_KEYS | {"fingerprint"}
    assert manifest["engine"] == engine and manifest["layers"]
    for layer in manifest["layers"].values():
        assert {"operator", "bits"} <= layer.keys() and layer["activations"] in ("float", "static", "dynamic")


def test_a_dynamic_result(cli, root):
    printed = cli(*f"quantize sources/llama --scheme w8a8+kvint8 {CALIBRATION} {TEXTS} --work-dir out --json".split())
    for report in (printed.json, read_json("out/report.json")):
        assert_is_report(report)
        assert report["verdict"]["next_command"].startswith("paddle-quant ")
    assert set(os.listdir("out")) >= REPORT_FILES | {"config.json", "model.safetensors", "tokenizer.json"}
    assert read_json("out/config.json")["quantization_config"] == {"weight_quantize_algo": "needs-paddle-quant-plugin"}

    manifest = read_json("out/quantization.json")
    assert manifest.keys() >= MANIFEST_KEYS | {"kv_cache", "settings"}
    assert (manifest["format_version"], manifest["recipe"]["algorithm"]) == (1, "smoothquant+gptq")
    assert set(manifest["kv_cache"].values()) == {"int8"} and manifest["layers"]
    for layer in manifest["layers"].values():
        assert layer.keys() >= LAYER_KEYS and {"bits", "group_size", "symmetric"} <= layer["format"].keys()
        assert layer["activations"] in ("int8", "int16", "static")


@pytest.mark.parametrize(("scheme", "engine"), [("w8a8", "onnxruntime"), ("w8a16", "paddle_static")])
def test_a_static_result(cli, root, scheme, engine):
    cli(*f"quantize sources/lcnet --scheme {scheme} --calib data/calib.npz --eval data/dev.npz --work-dir out".split())
    assert set(os.listdir("out")) >= REPORT_FILES
    assert_is_report(read_json("out/report.json"))
    assert_is_static_result("out", engine)


def test_a_pipeline(cli, root):
    cli("quantize", "sources/ocr.yaml", "--scheme", "w8a16", "--eval", "sources/ocr/pages", "--work-dir", "out")
    assert set(os.listdir("out")) >= REPORT_FILES | {"pipeline.yaml"}
    stages = read_json("out/quantization.json")["stages"]
    assert sorted(stages) == ["TextDetection", "TextRecognition"]
    for stage in stages:
        assert_is_static_result(f"out/{stage}", "paddle_static")


@pytest.mark.parametrize(
    "command",
    [
        "qat sources/ernie --algorithm rtn --steps 1 --train data/train.jsonl --eval data/train.jsonl",
        f"eval results/static-scales {TEXTS}",
        "eval results/onnx --eval data/images.txt",
    ],
)
def test_another_command_prints_the_same_report(cli, root, command):
    assert_is_report(cli(*command.split(), "--json").json)


def test_an_onnx_export_reports_its_speedup_and_warnings(root):
    layer = pq.quantize(paddle.nn.Sequential(paddle.nn.Linear(16, 4)))
    assert {"speedup", "warnings"} <= pq.export(layer, "out", "onnx", examples=[paddle.ones([2, 16])]).keys()


@pytest.mark.parametrize("format", ["compressed-tensors", "awq"])
def test_an_export_in_another_tools_format_lists_its_files(cli, root, format):
    flags = "--scheme w4a16 --group-size 16 --algorithm rtn --no-verify --work-dir small"
    cli("quantize", "sources/llama", *flags.split())
    cli("export", "small", "--format", format, "--work-dir", "out")
    listed = read_json("out/export.json")
    assert "model.safetensors" in listed["files"] and "model.safetensors" in listed["checksums"]
