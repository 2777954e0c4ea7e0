"""PaddleOCR-VL through the real pipeline and the real paddleocr, with no network."""

import json
import shutil

import paddleocr
import paddlex
import pytest
from paddlex.inference.models.common.transformers.transformers import PretrainedModel
from PIL import Image
from tiny_documents import VL, picture

from paddle_quant_plugin.kernels.interface import Stack

QUICK = {"calib_samples": 4, "eval_samples": 2, "calib_seqlen": 48, "eval_seqlen": 48}


pytestmark = pytest.mark.usefixtures("official_models")


@pytest.fixture
def pages(tmp_path):
    (tmp_path / "pages").mkdir()
    for number in range(4):
        Image.fromarray(picture(300, 200, number)).save(tmp_path / f"pages/{number}.png")
    return tmp_path / "pages"


@pytest.fixture
def no_float_model(monkeypatch):
    monkeypatch.setattr(PretrainedModel, "_load_pretrained_model", None)


def reader(**options):
    return paddleocr.PaddleOCRVL(pipeline_version="v1", merge_layout_blocks=False, **options)


def blocks(pipeline, pages):
    results = pipeline.predict([str(pages / "0.png"), str(pages / "1.png")], max_new_tokens=4)
    return [block.content for page in results for block in page["parsing_res_list"]]


def reports_in(tmp_path):
    return [json.loads(path.read_text()) for path in (tmp_path / "cache").glob("*/report.json")]


def test_a_folder_reads_a_page_as_float_does_and_its_crops_together(cli, pages, tmp_path, monkeypatch):
    flags = "--scheme", "w8a16", "--algorithm", "rtn", "--no-verify"
    cli("quantize", VL, *flags, "--work-dir", tmp_path / "int8")
    exact = blocks(reader(), pages)
    counts = []
    step = Stack.step
    monkeypatch.setattr(Stack, "step", lambda self, job: counts.append(len(job.caches)) or step(self, job))
    ours = blocks(reader(vl_rec_model_dir=str(tmp_path / "int8")), pages)
    assert len(exact) == 6 and sum(a == b for a, b in zip(ours, exact, strict=True)) >= 5 and max(counts) >= 3
    # A folder names its model, whichever version paddleocr would choose.
    assert (
        blocks(paddleocr.PaddleOCRVL(vl_rec_model_dir=str(tmp_path / "int8"), merge_layout_blocks=False), pages) == ours
    )


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16", "w4a16+kvint8"])
def test_one_keyword_without_data(pages, tmp_path, caplog, no_float_model, scheme):
    first = blocks(reader(quantize={"scheme": scheme} | QUICK), pages)
    assert "built-in pages" in caplog.text and all(first)
    caplog.clear()
    assert blocks(reader(quantize={"scheme": scheme} | QUICK), pages) == first and "Quantizing" not in caplog.text
    (report,) = reports_in(tmp_path)
    stage = report.get("stages", {}).get("VLRecognition", report)
    assert report["recipe"]["algorithm"] != "rtn"
    assert stage["recipe"]["scheme"] == scheme and stage["fidelity"]["task"] == "document reading"


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_the_users_pages_give_it_the_crops_of_the_layout(pages, tmp_path, no_float_model, scheme):
    assert all(blocks(reader(quantize={"scheme": scheme, "calib": str(pages)} | QUICK), pages))
    (report,) = reports_in(tmp_path)
    stage = report["stages"]["VLRecognition"]
    assert stage["calibration"]["samples"] == 4 and stage["fidelity"]["data"].startswith("what reaches it from")
    assert ("LayoutDetection" in report["stages"]) == (scheme == "w8a8")


def test_a_ready_config_may_be_moved(cli, pages, tmp_path, official_models, no_float_model):
    flags = "--scheme", "w4a16", "--algorithm", "rtn", "--eval-samples", 2, "--eval-seqlen", 32
    cli("quantize", "PaddleOCR-VL", *flags, "--work-dir", tmp_path / "ready")
    page = (tmp_path / "ready/report.html").read_text()
    assert "VLRecognition, on 2 samples: KL from float" in page and "worst stage" in page
    shutil.move(tmp_path / "ready", tmp_path / "moved")
    shutil.rmtree(official_models / "PaddleOCR-VL")
    config = str(tmp_path / "moved/pipeline.yaml")
    assert all(blocks(paddlex.create_pipeline(config), pages)) and all(blocks(reader(paddlex_config=config), pages))
