"""Through the real paddleocr, in its default settings and with no network."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import paddleocr
import pytest
import tiny_ocr
import yaml
from paddleocr._models.base import PaddleXPredictorWrapper
from paddleocr._pipelines.base import PaddleXPipelineWrapper

from paddle_quant_plugin import QuantizationError
from paddle_quant_plugin.graphs.conversion import convert_to_onnx
from paddle_quant_plugin.graphs.files import find_graph

TEXT = ["r", "g", "b"]
ONLY_TEXT = {"use_doc_orientation_classify": False, "use_doc_unwarping": False, "use_textline_orientation": False}
STRUCTURE_FOLDERS = {"text_detection": "det", "text_recognition": "rec"}
CLASSES = [each for each in vars(paddleocr).values() if isinstance(each, type)]
PIPELINES = [each for each in CLASSES if issubclass(each, PaddleXPipelineWrapper)]
MODELS = [each for each in CLASSES if issubclass(each, PaddleXPredictorWrapper)]


pytestmark = pytest.mark.usefixtures("official_models")


@pytest.fixture
def ocr(tmp_path):
    return tiny_ocr.write(tmp_path)


def local(tmp_path, **options):
    """The folders name their models."""
    folders = {"text_detection_model_dir": str(tmp_path / "det"), "text_recognition_model_dir": str(tmp_path / "rec")}
    return paddleocr.PaddleOCR(**folders | ONLY_TEXT | {"text_det_unclip_ratio": 0.5} | options)


def read(reader, tmp_path):
    (page,) = reader.predict(str(tmp_path / "pages/0.png"))
    return page["rec_texts"]


def scheme_of(predictor):
    manifest = predictor.model_dir / "quantization.json"
    return json.loads(manifest.read_text())["recipe"]["scheme"] if manifest.exists() else "float"


def schemes(reader):
    return [
        scheme_of(each) for each in (reader.paddlex_pipeline.text_det_model, reader.paddlex_pipeline.text_rec_model)
    ]


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16"])
def test_one_keyword(ocr, tmp_path, scheme):
    reader = local(tmp_path, quantize={"scheme": scheme, "calib": tmp_path / "pages"})
    assert read(reader, tmp_path) == TEXT and schemes(reader) == [scheme] * 2


@pytest.mark.usefixtures("small_built_in_pages")
def test_where_nothing_converts_to_onnx_the_official_onnx_editions_are_quantized(ocr, tmp_path, monkeypatch):
    for name in ("PP-OCRv6_medium_det", "PP-OCRv6_medium_rec", "UVDoc"):
        edition = (tmp_path / "official_models" / name).rename(tmp_path / f"official_models/{name}_onnx")
        files = find_graph(edition)
        convert_to_onnx(files, tmp_path).rename(edition / "inference.onnx")
        files.parameters.unlink()  # an edition keeps its inference.json
    monkeypatch.setattr("paddle_quant_plugin.runtime.extras.sys", SimpleNamespace(platform="win32"))

    options = {"text_det_unclip_ratio": 0.5, "use_doc_orientation_classify": False, "use_textline_orientation": False}
    quantize = {"scheme": "w8a8", "calib_samples": 2}  # the built-in pages leave the unwarping model in float
    reader = paddleocr.PaddleOCR(quantize=quantize, **options)
    assert len(read(reader, tmp_path)) == 3 and schemes(reader) == ["w8a8"] * 2
    assert scheme_of(paddleocr.TextRecognition(quantize=quantize).paddlex_predictor) == "w8a8"
    with pytest.raises(QuantizationError, match="paddle2onnx, which does not load on Windows"):
        local(tmp_path, quantize="w8a8")


def test_an_exported_config_keeps_the_keyword(ocr, tmp_path):
    local(tmp_path, quantize={"scheme": "w8a16", "eval": tmp_path / "pages"}).export_paddlex_config_to_yaml(
        tmp_path / "ocr.yaml"
    )
    written = yaml.safe_load((tmp_path / "ocr.yaml").read_text())
    assert written["quantize"] == {"scheme": "w8a16", "eval": str(tmp_path / "pages")}
    reader = paddleocr.PaddleOCR(paddlex_config=str(tmp_path / "ocr.yaml"))
    assert read(reader, tmp_path) == TEXT and schemes(reader) == ["w8a16"] * 2


def test_without_the_keyword_nothing_changes(ocr, tmp_path):
    with pytest.raises(ValueError, match="Model name mismatch"):
        local(tmp_path)
    with pytest.raises(ValueError, match="Unknown argument: quantise"):
        local(tmp_path, quantise="w8a8")
    assert not (tmp_path / "cache").exists()


@pytest.mark.usefixtures("small_built_in_pages")
def test_the_default_pipeline_needs_no_data_and_says_so(ocr, tmp_path, caplog):
    reader = paddleocr.PaddleOCR(quantize="w8a8", text_det_unclip_ratio=0.5)
    assert read(reader, tmp_path) == TEXT and schemes(reader) == ["w8a8"] * 2
    preprocessor = reader.paddlex_pipeline.doc_preprocessor_pipeline
    others = reader.paddlex_pipeline.textline_orientation_model, preprocessor.doc_ori_classify_model
    assert [scheme_of(each) for each in (*others, preprocessor.doc_unwarping_model)] == ["w8a8", "w8a8", "float"]
    assert "built-in pages, in Chinese and English" in caplog.text
    assert "DocPreprocessor.DocUnwarping stays in float: its activations need ranges from your own" in caplog.text
    report = json.loads((preprocessor.doc_ori_classify_model.model_dir / "report.json").read_text())
    assert report["calibration"]["samples"] == 6 * 4  # each page in each of its turns


@pytest.mark.parametrize("has_calib", [True, False])
@pytest.mark.usefixtures("small_built_in_pages")
def test_pp_structure_is_judged_by_its_lines(ocr, tmp_path, has_calib):
    unused = ("seal_recognition", "table_recognition", "formula_recognition", "chart_recognition", "region_detection")
    reader = paddleocr.PPStructureV3(
        **{f"{stage}_model_dir": str(tmp_path / folder) for stage, folder in STRUCTURE_FOLDERS.items()},
        **ONLY_TEXT | {f"use_{stage}": False for stage in unused},
        text_det_unclip_ratio=0.5,
        quantize={"scheme": "w8a8", "calib": tmp_path / "pages" if has_calib else None},
    )
    (page,) = reader.predict(str(tmp_path / "pages/0.png"))
    assert page["overall_ocr_res"]["rec_texts"] == TEXT
    assert scheme_of(reader.paddlex_pipeline.layout_det_model) == ("w8a8" if has_calib else "float")
    folder = reader.paddlex_pipeline.general_ocr_pipeline.text_rec_model.model_dir.parent
    assert json.loads((folder / "report.json").read_text())["fidelity"]["task"] == "page reading"
    assert ("<polygon" in (folder / "report.html").read_text()) != has_calib  # only built-in pages are shown


def test_a_cached_pipeline_loads_only_its_quantized_models(ocr, tmp_path, monkeypatch):
    import onnxruntime

    recipe = {"scheme": "w8a8", "calib": str(tmp_path / "pages")}
    first = local(tmp_path, quantize=recipe).paddlex_pipeline.text_det_model.model_dir
    opened = []
    open_session = onnxruntime.InferenceSession
    monkeypatch.setattr(paddle.inference, "create_predictor", opened.append)
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda path, **options: opened.append(path) or open_session(path, **options)
    )
    assert read(local(tmp_path, quantize=recipe, cpu_threads=1), tmp_path) == TEXT
    assert opened == [str(first.parent / stage / "inference.onnx") for stage in ("TextDetection", "TextRecognition")]


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16"])
def test_a_ready_config_and_its_folders_bring_their_model_names(cli, ocr, tmp_path, scheme):
    (tmp_path / "ocr.yaml").write_text(yaml.safe_dump(ocr))
    out = tmp_path / "out"
    cli("quantize", tmp_path / "ocr.yaml", "--scheme", scheme, "--calib", tmp_path / "pages", "--work-dir", out)
    reader = paddleocr.PaddleOCR(paddlex_config=str(out / "pipeline.yaml"))
    assert read(reader, tmp_path) == TEXT and schemes(reader) == [scheme] * 2

    folders = {
        "text_detection_model_dir": str(out / "TextDetection"),
        "text_recognition_model_dir": str(out / "TextRecognition"),
    }
    assert read(local(tmp_path, **folders), tmp_path) == TEXT
    (found,) = paddleocr.TextDetection(model_dir=str(out / "TextDetection")).predict(str(tmp_path / "pages/0.png"))
    assert len(found["dt_polys"]) == 3
    for other_model in ({"text_detection_model_name": "PP-OCRv5_server_det"}, {"lang": "korean"}):
        with pytest.raises(ValueError, match="Model name mismatch"):
            paddleocr.PaddleOCR(paddlex_config=str(out / "pipeline.yaml"), **other_model)


def test_its_ocr_models_need_no_data_and_others_ask_for_it(ocr, tmp_path, caplog):
    detector = paddleocr.TextDetection(quantize="w8a8")
    recognizer = paddleocr.TextRecognition(quantize="w8a8")
    assert scheme_of(detector.paddlex_predictor) == scheme_of(recognizer.paddlex_predictor) == "w8a8"
    assert len(detector.predict(str(tmp_path / "pages/0.png"))[0]["dt_polys"]) == 3
    assert recognizer.predict(np.full((20, 120, 3), (40, 220, 40), np.uint8))[0]["rec_text"] == "g"
    assert caplog.text.count("built-in pages") == 2
    with pytest.raises(QuantizationError, match="Give calib"):
        paddleocr.TextImageUnwarping(quantize="w8a8")


@pytest.mark.parametrize("kind", PIPELINES + MODELS, ids=lambda kind: kind.__name__)
def test_every_class_hands_the_keyword_on(kind):
    """A recipe is checked before any model is fetched."""
    assert len(PIPELINES) >= 10 and len(MODELS) >= 13
    with pytest.raises(QuantizationError, match="w9"):
        kind(quantize="w9")


def test_a_device_that_onnx_runtime_lacks_is_refused_before_any_work(ocr, tmp_path):
    with pytest.raises(QuantizationError, match='device="cpu"'):
        local(tmp_path, quantize="w8a8", device="npu:0")
    assert not (tmp_path / "cache").exists()


def script(name, *arguments, cwd):
    command = [Path(sys.executable).with_name(name), *map(str, arguments)]
    environment = os.environ | {"PADDLE_PDX_CACHE_HOME": str(cwd)}
    return subprocess.run(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def test_the_flag_on_both_commands(ocr, tmp_path):
    (tmp_path / "ocr.yaml").write_text(yaml.safe_dump(ocr))
    settings = [f"--{name}=False" for name in ONLY_TEXT] + ["--text_det_unclip_ratio=0.5"]
    commands = {
        "paddleocr": ["ocr", "-i", "pages/0.png", *settings],
        "paddlex": ["--pipeline", "ocr.yaml", "--input", "pages/0.png"],
    }
    for (name, command), recipe in zip(commands.items(), ("{scheme: w8a8, calib: pages}", "w8a16"), strict=True):
        result = script(name, *command, "--quantize", recipe, cwd=tmp_path)
        assert "Quantizing to w8a" in result.stdout and f"'rec_texts': {TEXT}" in result.stdout, result.stdout
        mistaken = script(name, *command, "--quantize", "w9", cwd=tmp_path)
        assert mistaken.returncode == 2 and "w9" in mistaken.stdout and "Traceback" not in mistaken.stdout
    assert "--quantize SCHEME" in script("paddlex", "--help", cwd=tmp_path).stdout


def test_settings_that_only_bear_on_running_share_one_result(ocr, tmp_path):
    first = local(tmp_path, quantize="w8a16", text_rec_score_thresh=2.0)
    second = local(tmp_path, quantize="w8a16", text_recognition_batch_size=2, engine="paddle")
    assert read(first, tmp_path) == [] and read(second, tmp_path) == TEXT
    one, other = (each.paddlex_pipeline.text_rec_model for each in (first, second))
    assert one.model_dir == other.model_dir and other.batch_sampler.batch_size == 2


def test_a_folder_for_another_job_is_refused(ocr, tmp_path):
    with pytest.raises(QuantizationError, match="PP-OCRv4_mobile_det"):
        paddleocr.TextRecognition(model_dir=str(tmp_path / "det"), quantize="w8a16")


def test_a_key_on_one_module_of_a_config(ocr, tmp_path):
    ocr["SubModules"]["TextDetection"]["quantize"] = "w8a16"
    reader = paddleocr.PaddleOCR(paddlex_config=ocr)
    assert read(reader, tmp_path) == TEXT and schemes(reader) == ["w8a16", "float"]


def test_a_ready_folder_may_move_and_take_a_float_stage(cli, ocr, tmp_path):
    (tmp_path / "ocr.yaml").write_text(yaml.safe_dump(ocr))
    cli("quantize", tmp_path / "ocr.yaml", "--calib", tmp_path / "pages", "--work-dir", tmp_path / "out", "--no-verify")
    config = str((tmp_path / "out").rename(tmp_path / "shipped") / "pipeline.yaml")
    assert read(paddleocr.PaddleOCR(paddlex_config=config), tmp_path) == TEXT
    reader = paddleocr.PaddleOCR(paddlex_config=config, text_detection_model_dir=str(tmp_path / "det"))
    assert read(reader, tmp_path) == TEXT and schemes(reader) == ["float", "w8a8"]
