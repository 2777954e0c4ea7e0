"""A study of the verdict: whether it gives a result the same grade without labels as with them."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from ..data import SETS, fetch_model
from ..processes import BenchmarkError
from ..run import Figures, Rows, Run
from .encoders import DISTILBERT, MINILM

ALL = "All"
GRADES = ("negligible", "noticeable", "serious")
TAGGER = "dslim/bert-base-NER"
ANSWERER = "distilbert/distilbert-base-cased-distilled-squad"
_RECALL_LIMITS = (1, 5)  # in points, as for any accuracy
_FEW_TEXTS = ("--calib-samples", 64)
_PIPELINE = """
pipeline_name: OCR
text_type: general
use_doc_preprocessor: false
use_textline_orientation: false
SubModules:
  TextDetection: {{model_name: {name}_det, model_dir: '{folder}/det', limit_side_len: 64, limit_type: min}}
  TextRecognition: {{model_name: {name}_rec, model_dir: '{folder}/rec'}}
"""


class Subject(NamedTuple):
    """A model with its labelled data. `sound` are options that users give, and `noises` the damage, as shares."""

    title: str
    model: Path
    data: Path
    sound: Sequence[Sequence[object]]
    noises: Sequence[float]
    options: Sequence[object] = ()


def _list_subjects(run: Run) -> Iterator[Subject]:
    data = run.data
    plain = [["--scheme", "w8a8"]]
    text = [*plain, ["--scheme", "w4a16"]]
    sentences = run.write_rows("sentences.jsonl", data.labelled_sentences())
    yield Subject(
        "DistilBERT, a classifier", fetch_model(DISTILBERT), sentences, text, (0.2, 0.4, 0.8, 1.2), _FEW_TEXTS
    )
    tagged = run.write_rows("tagged.jsonl", data.tagged_sentences())
    yield Subject("BERT, a tagger", fetch_model(TAGGER), tagged, text, (0.1, 0.2, 0.4, 0.8), _FEW_TEXTS)
    questions = run.write_rows("questions.jsonl", data.questions())
    yield Subject("DistilBERT, on questions", fetch_model(ANSWERER), questions, text, (0.1, 0.2, 0.4, 0.8), _FEW_TEXTS)
    embedder = fetch_model(MINILM, with_pooling=True)
    yield Subject("MiniLM, an embedder", embedder, questions, text, (0.1, 0.2, 0.4, 0.8), _FEW_TEXTS)

    resnet = run.scratch / "resnet18"
    run.call(run.product, "resnet.write_resnet18", fetch_model("timm/resnet18.a1_in1k"), resnet, run.scratch / "onnx")
    photos = run.write(
        "photos.txt", "".join(f"{path} {label}\n" for path, label in data.photos()[: run.choose(None, 12)])
    )
    calibration = ("--calib", data.calibration_list())
    yield Subject("ResNet18, a classifier", resnet, photos, plain, (0.025, 0.05, 0.1, 0.2, 0.4), calibration)

    pages = run.write("Label.txt", "".join(data.labelled_pages().splitlines(keepends=True)[: run.choose(None, 1)]))
    for name in ("PP-OCRv6_tiny", "PP-OCRv5_mobile"):
        config = run.write(f"{name}.yaml", _PIPELINE.format(name=name, folder=data.ocr_models(name)))
        yield Subject(f"{name}, a pipeline", config, pages, plain, (0.0125, 0.025, 0.05, 0.1, 0.2))


def _quantize(run: Run, subject: Subject, options: Sequence[object], noise: float) -> tuple[Path, Figures]:
    """Returns a result and its report. Under so loose a limit, no search mends the damage."""
    folder = Path(tempfile.mkdtemp(dir=run.scratch)) / "result"
    arguments = [subject.model, *options, *subject.options, "--eval", subject.data, "--work-dir", folder]
    seed = SETS.index(run.data.set_name)
    run.call(run.product, "damage.quantize", noise, seed, *arguments, "--max-drop", 100, "--no-verify")
    if not folder.exists():
        raise BenchmarkError(f"{subject.title} was not quantized; see {run.product.log}")
    return folder, json.loads((folder / "report.json").read_bytes())


def _grade(loss: float, negligible: float, serious: float) -> str:
    return GRADES[(round(loss, 9) > negligible) + (round(loss, 9) > serious)]


def _recall(run: Run, embedder: Path, is_float: bool) -> float:
    """Returns for how many of a hundred questions an embedder finds their own paragraph, among all of the set's."""
    questions = run.data.questions()[: run.choose(None, 12)]
    paragraphs = [line.strip() for line in run.data.text().split("\n") if line.strip()[:1] not in ("", "=")]
    passages = sorted({*paragraphs[: run.choose(None, 0)], *(each.context for each in questions)})
    found = run.call(
        run.product, "damage.retrieve", embedder, is_float, [each.question for each in questions], passages
    )
    return 100 * fmean(passages[index] == each.context for index, each in zip(found, questions, strict=True))


def _judge(run: Run, subject: Subject) -> Iterator[Figures]:
    """Yields each result's loss and grade by the labels, and those that the report gives without them."""
    cases = [(options, 0.0) for options in subject.sound] + [
        (["--algorithm", "noise"], each) for each in subject.noises
    ]
    float_recall = None
    for options, noise in cases[run.choose(0, -1) :]:
        folder, report = _quantize(run, subject, options, noise)
        harms = {harm["measure"]: harm for harm in report["fidelity"]["harms"]}
        labelled = harms.pop("labels", None)
        if labelled is None:  # The product takes no labels for an embedder.
            float_recall = float_recall or _recall(run, subject.model, is_float=True)
            labelled = dict(zip(("negligible", "serious"), _RECALL_LIMITS, strict=True))
            labelled["value"] = float_recall - _recall(run, folder, is_float=False)
        grades = [_grade(harm["value"], harm["negligible"], harm["serious"]) for harm in (labelled, *harms.values())]
        yield {
            "case": f"noise {noise:g}" if noise else options[1],
            "labelled": [labelled.get(key) for key in ("value", "low", "high")],
            "unlabelled": {measure: harm["value"] for measure, harm in harms.items()},
            "grade": grades[0],
            "grade_without_labels": max(grades[1:], key=GRADES.index),
        }


def _summarize(cases: Sequence[Figures]) -> Figures:
    pairs = Counter((case["grade"], case["grade_without_labels"]) for case in cases)
    return {
        "results": len(cases),
        "grades": [sum(case["grade"] == grade for case in cases) for grade in GRADES],
        "same_grade": sum(pairs[grade, grade] for grade in GRADES) / len(cases),
        "missed_serious": pairs["serious", "negligible"],
    }


def study(run: Run) -> Rows:
    cases = {subject.title: list(_judge(run, subject)) for subject in _list_subjects(run)}
    rows = {title: _summarize(each) | {"cases": each} for title, each in cases.items()}
    return rows | {ALL: _summarize([case for each in cases.values() for case in each])}
