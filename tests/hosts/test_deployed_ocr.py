"""OCR models as people have and deploy them: bare ONNX files, forking servers, and a cache in an image."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import paddlex
import pictures
import pytest
import tiny_ocr
import yaml
from paddle import inference
from PIL import Image

from paddle_quant_plugin.graphs import conversion
from paddle_quant_plugin.graphs.files import find_graph


@pytest.fixture
def ocr(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_QUANT_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    config = tiny_ocr.write(tmp_path) | {"quantize": {"scheme": "w8a8", "calib": "pages"}}
    for stage, folder in (("TextDetection", "det"), ("TextRecognition", "rec")):
        config["SubModules"][stage]["model_dir"] = folder
    (tmp_path / "ocr.yaml").write_text(yaml.safe_dump(config))
    return config


def read(pipeline):
    return next(pipeline.predict("pages/0.png"))["rec_texts"]


@pytest.mark.parametrize(("stage", "task"), [("det", "box F-score"), ("rec", "text match")])
def test_a_bare_onnx_file_takes_images_in_any_folder(cli, ocr, tmp_path, stage, task):
    conversion.convert_to_onnx(find_graph(tmp_path / stage), tmp_path).rename(tmp_path / "my model.onnx")
    (tmp_path / "dict.txt").write_text("another model's")
    (tmp_path / "lines").mkdir()
    for number in range(8):
        Image.new("RGB", (120 + number, 20), tuple(pictures.COLOURS[number % 3])).save(f"lines/{number}.png")
    images = "pages" if stage == "det" else "lines"
    report = cli("quantize", "my model.onnx", "--calib", images, "--work-dir", "out", "--json").json
    assert (report["fidelity"]["task"], report["fidelity"]["agreement"]) == (task, 1)
    assert not {"dict.txt", "inference.yml"} & set(os.listdir("out"))


def test_a_recognizer_carries_its_dictionary_where_other_loaders_look(ocr):
    folder = paddlex.create_pipeline("ocr.yaml").text_rec_model.model_dir
    metadata = onnx.load(folder / "inference.onnx").metadata_props
    assert {each.key: each.value.splitlines() for each in metadata} == {"character": ["b", "g", "r"]}


def test_a_stage_that_converts_wrongly_falls_back_and_is_named(cli, ocr, monkeypatch):
    def with_wrong_operator(path):
        model = open_onnx(path)
        for node in model.graph.node:
            node.op_type = "LogSoftmax" if node.op_type == "Softmax" else node.op_type
        return model

    open_onnx = conversion.open_onnx
    monkeypatch.setattr(conversion, "open_onnx", with_wrong_operator)
    report = cli("quantize", "ocr.yaml", "--work-dir", "out", "--json").json
    assert [stage["recipe"]["scheme"] for stage in report["stages"].values()] == ["w8a8", "w8a16"]
    assert any(note.startswith("TextRecognition is stored in w8a16") and "wrongly" in note for note in report["notes"])
    assert read(paddlex.create_pipeline("out/pipeline.yaml")) == ["r", "g", "b"]


@pytest.mark.parametrize(("name", "is_barred"), [("PP-LCNet_x1_0", False), ("PP-DocLayoutV2", True)])
def test_the_float_reference_runs_on_onednn_only_where_paddlex_would(cli, tmp_path, monkeypatch, name, is_barred):
    source = pictures.save(pictures.cnn(), tmp_path / "source", name=name)
    np.savez(tmp_path / "data.npz", x=pictures.noise(8, 3, 32, 32))
    uses = []
    create = inference.create_predictor
    monkeypatch.setattr(
        inference, "create_predictor", lambda config: uses.append(config.onednn_enabled()) or create(config)
    )
    cli("quantize", source, "--calib", tmp_path / "data.npz", "--work-dir", tmp_path / "out")
    assert uses and any(uses) != is_barred


FORKING_SERVER = """
import os, signal, sys, paddlex
pipeline = paddlex.create_pipeline("ocr.yaml", quantize={"scheme": sys.argv[1], "calib": "pages"})
if not os.fork():
    signal.alarm(60)
    sys.exit(next(pipeline.predict("pages/1.png"))["rec_texts"] != ["r", "g", "b"])
print("The worker ended with", os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16"])
def test_a_forked_worker_answers_and_exits(ocr, scheme):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "KMP_"))}
    for _ in ("building", "cached"):
        command = [sys.executable, "-c", FORKING_SERVER, scheme]
        result = subprocess.run(
            command, env=environment | {"PADDLE_QUANT_THREADS": "2"}, capture_output=True, text=True
        )
        assert "The worker ended with 0" in result.stdout, result.stderr[-2000:]


def test_a_copied_cache_is_used_as_it_is_and_no_page_is_decoded(ocr, tmp_path, monkeypatch):
    paddlex.create_pipeline("ocr.yaml")
    image = tmp_path / "image"
    image.mkdir()
    for name in ("cache", "det", "rec", "pages", "ocr.yaml"):
        shutil.move(name, image)
    monkeypatch.chdir(image)
    monkeypatch.setenv("PADDLE_QUANT_CACHE", str(image / "cache"))
    before = {path: path.stat().st_size for path in (image / "cache").rglob("*")}
    assert all(path.stat().st_mode & 0o004 for path in before)  # the image's server runs as another user

    with monkeypatch.context() as patch:
        patch.setattr("cv2.imdecode", None)
        patch.setattr(Image, "open", None)
        pipeline = paddlex.create_pipeline("ocr.yaml")
    assert read(pipeline) == ["r", "g", "b"] and pipeline.text_rec_model.model_dir.is_relative_to(image / "cache")
    assert {path: path.stat().st_size for path in (image / "cache").rglob("*")} == before

    Image.new("RGB", (160, 160), "red").save("pages/7.png")
    assert paddlex.create_pipeline("ocr.yaml").text_rec_model.model_dir != pipeline.text_rec_model.model_dir


def test_eviction_counts_unfinished_work_and_spares_what_a_config_points_to(ocr, tmp_path, monkeypatch):
    def folder(seed):
        return paddlex.create_model("PP-OCRv4_mobile_rec", "rec", quantize={"scheme": "w8a16", "seed": seed}).model_dir

    named, other = folder(0), folder(1)
    paddlex.create_model("PP-OCRv4_mobile_rec", str(named))
    unfinished = shutil.copytree(other, tmp_path / f"cache/.{'a' * 32}.paddle-quant-partial")
    for each in (named, other, unfinished):
        os.utime(each, (0, 0))
    monkeypatch.setenv("PADDLE_QUANT_CACHE_SIZE", "0")
    folder(2)
    assert json.loads((named / "quantization.json").read_text()) and not other.exists() and not unfinished.exists()


def test_a_bare_model_with_two_classes_is_not_taken_for_a_line_classifier(refused, ocr, tmp_path):
    source = pictures.save(tiny_ocr.Upright(2), tmp_path / "cats", (None, 3, None, None))
    assert "not those of a PP-OCR model" in refused("quantize", source, "--calib", "pages")
