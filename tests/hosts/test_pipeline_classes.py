"""Each of paddleocr's pipelines predicts in its default settings. The oracle is the same class in float."""

import json
from pathlib import Path

import paddleocr
import pytest
import tiny_ocr
from paddleocr._pipelines.base import PaddleXPipelineWrapper
from paddlex.inference.pipelines.pp_chatocr.pipeline_v4 import PP_ChatOCRv4_Pipeline
from paddlex.utils import deps

pytestmark = pytest.mark.usefixtures("official_models", "small_built_in_pages")

CLASSES = [
    each for each in vars(paddleocr).values() if isinstance(each, type) and issubclass(each, PaddleXPipelineWrapper)
]
ANSWERS = ("rec_texts", "rec_formula", "pred_html", "angle", "block_content", "block_label", "text_word")
QUICK = {"calib_samples": 3, "eval_samples": 1, "calib_seqlen": 32, "eval_seqlen": 32}


@pytest.fixture(autouse=True)
def without_language_services(monkeypatch):
    """PP-ChatOCR and PP-DocTranslation send text to a remote model, whose clients come with extras of their own."""
    monkeypatch.setattr(deps, "require_extra", lambda *args, **options: None)
    for part in ("chat", "retriever", "mllm"):
        monkeypatch.setattr(PP_ChatOCRv4_Pipeline, f"inintial_{part}_predictor", lambda self, config: None)


@pytest.fixture
def pages(tmp_path):
    return tiny_ocr.write_pages(tmp_path / "pages")


def answers_in(value, key=None):
    if key in ANSWERS:
        return [(key, value)]
    parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [answer for name, part in parts for answer in answers_in(part, name)]


def answers(pipeline, page, **options):
    if hasattr(pipeline, "visual_predict"):
        return answers_in(pipeline.visual_predict(str(page))[0]["layout_parsing_result"].json)
    return answers_in(pipeline.predict(str(page), **options)[0].json)


def cached_report(tmp_path):
    (path,) = tmp_path.glob("cache/*/report.json")
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    "kind", [each for each in CLASSES if each not in (paddleocr.PaddleOCRVL, paddleocr.DocUnderstanding)]
)
def test_a_pipeline_of_static_models(kind, pages, tmp_path):
    expected = answers(kind(enable_mkldnn=False), pages / "0.png")
    assert expected and answers(kind(quantize={"calib": pages} | QUICK), pages / "0.png") == expected
    report = cached_report(tmp_path)
    assert {stage["recipe"]["scheme"] for stage in report["stages"].values()} == {"w8a8"}
    assert all("no sample page reached it" in note for note in report["notes"] if "stays in float" in note)


@pytest.mark.parametrize("kind", [paddleocr.PPStructureV3, paddleocr.TableRecognitionPipelineV2])
def test_models_that_are_built_at_their_first_use_and_stay_in_float(kind, pages):
    assert answers(kind(quantize={"calib_samples": 2}), pages / "0.png") == answers(
        kind(enable_mkldnn=False), pages / "0.png"
    )


def test_word_boxes(pages):
    readers = (
        paddleocr.PaddleOCR(return_word_box=True, **each)
        for each in ({"enable_mkldnn": False}, {"quantize": {"calib": pages} | QUICK})
    )
    expected, actual = (answers(reader, pages / "0.png") for reader in readers)
    assert actual == expected and ("text_word", [["r"], ["g"], ["b"]]) in actual


def test_the_latest_paddleocr_vl(pages, tmp_path):
    expected = answers(paddleocr.PaddleOCRVL(), pages / "0.png", max_new_tokens=1)
    reader = paddleocr.PaddleOCRVL(quantize={"calib": pages} | QUICK)
    assert len(expected) >= 2 and answers(reader, pages / "0.png", max_new_tokens=1) == expected
    assert list(cached_report(tmp_path)["stages"]) == ["LayoutDetection", "VLRecognition"]


def test_doc_understanding(pages, tmp_path, official_models):
    path = Path(official_models, "PP-DocBee2-3B/generation_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": list(range(467))}))  # after one token
    question = {"image": str(pages / "0.png"), "query": "What is it?"}
    (expected,) = paddleocr.DocUnderstanding().predict(question)
    (actual,) = paddleocr.DocUnderstanding(quantize={"calib": pages} | QUICK).predict(question)
    assert actual["result"] == expected["result"]
    assert [stage["recipe"]["scheme"] for stage in cached_report(tmp_path)["stages"].values()] == ["w8a8"]
