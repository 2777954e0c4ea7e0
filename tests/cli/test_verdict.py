"""The grade, what the report says of its check, and the commands that it suggests, which are run."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import paddlenlp.transformers as zoo
import pictures
import pytest
import tiny
import tiny_tasks
import yaml
from test_report import Page

from paddle_quant_plugin.evaluation import tasks, text
from paddle_quant_plugin.evaluation.fidelity import Reference, measure
from paddle_quant_plugin.evaluation.metrics import FoundItems, GeneratedText
from paddle_quant_plugin.evaluation.tasks import Answer
from paddle_quant_plugin.evaluation.verdict import grade

PACKAGE = Path(text.__file__).parents[1]


def verdict_of(task, exact, rounded, truths=None):
    places = range(len(exact))
    reference = Reference(places, lambda place: Answer(task, exact[place], truths[place] if truths else None))
    return grade(measure(reference, lambda place: Answer(task, rounded[place])))


@pytest.mark.parametrize(
    ("changed", "loss"), [(0, "negligible"), (4, "negligible"), (5, "noticeable"), (20, "noticeable"), (21, "serious")]
)
def test_changed_answers_are_graded_at_two_and_ten_percent(changed, loss):
    verdict = verdict_of(tasks.TOP_1, [0] * 200, [1] * changed + [0] * (200 - changed))
    assert (verdict.loss, verdict.doubts) == (loss, [])


@pytest.mark.parametrize(
    ("spoilt", "mended", "loss"),
    [(2, 0, "negligible"), (3, 0, "noticeable"), (11, 0, "serious"), (8, 8, "negligible"), (11, 11, "serious")],
)
def test_labels_decide_unless_a_tenth_of_the_answers_changed(spoilt, mended, loss):
    exact = [1] * 100 + [0] * 100
    rounded = [0] * spoilt + [1] * (100 - spoilt + mended) + [0] * (100 - mended)
    assert verdict_of(tasks.TOP_1, exact, rounded, truths=[1] * 200).loss == loss


@pytest.mark.parametrize(
    ("share", "loss"), [(0.59, "negligible"), (0.6, "noticeable"), (0.78, "noticeable"), (0.79, "serious")]
)
def test_a_language_model_is_graded_by_its_kl(share, loss):
    # KL((½, ½) ‖ (p, 1 - p)) is -½ ln(4 p (1 - p)): 0.0165, 0.0204, 0.188 and 0.205.
    logits = np.log(np.tile([share, 1 - share], (2000, 1)))
    verdict = verdict_of(tasks.LANGUAGE_MODEL, [np.zeros((2000, 2))], [logits], [np.zeros(2000, int)])
    assert (verdict.loss, verdict.doubts) == (loss, [])


def test_a_document_model_with_floats_probabilities_is_still_held_to_floats_text():
    exact, rounded = (GeneratedText(text, np.zeros((4, 3))) for text in ("abcdefghij", "abcdefghix"))
    verdict = verdict_of(tasks.DOCUMENT_READING, [exact], [rounded])
    assert (verdict.loss, verdict.doubts) == ("serious", ["little data"])


@pytest.mark.parametrize(("found", "doubts"), [(0, ["little data"]), (149, ["little data"]), (150, [])])
def test_an_f1_needs_enough_spans_however_many_samples_have_none(found, doubts):
    answers = [FoundItems(frozenset([(1, 2)] if place < found else []), np.ones(2)) for place in range(300)]
    assert verdict_of(tasks.INFORMATION_EXTRACTION, answers, answers).doubts == doubts


def test_the_documented_limits_are_those_of_the_tasks():
    page = (PACKAGE.parent / "docs/report.md").read_text("utf-8")
    rows = {line.split("|")[1].strip(): line for line in page.splitlines() if line.startswith("|")}
    for task in (each for each in vars(tasks).values() if isinstance(each, tasks.Task)):
        (row,) = (line for names, line in rows.items() if task.name in names.split(", "))
        negligible, serious, enough = (
            float(re.search(r"[\d.]+", cell.replace(",", ""))[0]) for cell in row.split("|")[3:6]
        )
        assert (negligible, serious) == (task.limits or tasks.KL_LIMITS), task.name
        assert enough == (2000 if task is tasks.LANGUAGE_MODEL else task.enough_samples), task.name


def follow(cli, report, data):
    program, *words = shlex.split(report["verdict"]["next_command"])
    assert program == "paddle-quant"
    return cli(*(data if word == "YOUR_DATA" else word for word in words), "--json").json


def write_texts(path, count):
    path.write_text("\n".join(json.dumps({"body": f"Line {number} of {path.name}."}) for number in range(count)))
    return path


def test_the_summary_opens_with_the_verdict_and_explains_each_figure(cli, llama, tmp_path):
    lines = cli("quantize", llama, "--algorithm", "rtn", "--work-dir", tmp_path / "out").out.splitlines()
    report = json.loads((tmp_path / "out/report.json").read_text())
    sizes = [(folder / "model.safetensors").stat().st_size for folder in (tmp_path / "out", llama)]
    assert lines[0].startswith(f"{1 - sizes[0] / sizes[1]:.0%} smaller, and ") and "float PaddleNLP" in lines[0]
    assert lines[0].endswith("The loss seems negligible, but the check is weak.")
    assert f"{report['fidelity']['kl']:.4f}" in lines[1]
    assert "built-in data" in lines[2] and "built-in data" in report["verdict"]["doubts"]
    table = "\n".join(lines).split("\n\n")[1].splitlines()[1:]
    assert len(table) == 12 and all(meaning.startswith("  ") and meaning.endswith(".") for meaning in table[1::2])
    assert "a prompt of 64 tokens, at batch size 1" in table[3] and "times float PaddleNLP" in table[2]

    checked = follow(cli, report, write_texts(tmp_path / "my texts.jsonl", 3))
    assert checked["verdict"]["doubts"] == ["little data"] and checked["fidelity"]["data"].endswith("my texts.jsonl")


def test_each_suggestion_keeps_the_users_options_and_loses_less(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("paddle_quant_plugin.evaluation.verdict.KL_LIMITS", tasks.Limits(0, 1))  # no loss is negligible
    source = tiny.save(tiny.build("llama"), tmp_path / "my models/llama")
    data = ["--eval", write_texts(tmp_path / "dev.jsonl", 8), "--text-column", "body", "--exclude", "layers.0"]
    flags = ["--w-bits", 4, "--group-size", 32, "--algorithm", "rtn", "--work-dir", tmp_path / "out", "--json"]
    reports = [cli("quantize", source.parent, "--subfolder", "llama", *data, *flags).json]
    for _ in range(5):
        reports.append(follow(cli, reports[-1], write_texts(tmp_path / "train.jsonl", 40)))
    recipes = [report["recipe"] for report in reports]
    assert [(recipe["scheme"], recipe["algorithm"], recipe["group_size"]) for recipe in recipes] == [
        ("w4a16", "rtn", 32),
        *[("w4a16", "awq+gptq", 32)] * 3,
        ("w8a8", "smoothquant+gptq", None),
        ("w8a16", "gptq", None),
    ]
    assert all(recipe["exclude"] == ["layers.0"] and recipe["text_column"] == ["body"] for recipe in recipes)
    assert [bool(recipe["calib"]) for recipe in recipes[1:3]] == [False, True] and recipes[3]["rotate"]
    assert reports[-1]["fidelity"]["kl"] < reports[0]["fidelity"]["kl"] / 10
    assert "--max-drop 2 " in reports[-1]["verdict"]["next_command"]


def test_a_suggestion_lifts_the_limits_that_starved_the_calibration_and_the_check(cli, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("paddle_quant_plugin.evaluation.verdict.KL_LIMITS", tasks.Limits(0, 1))
    limits = ["--calib-samples", 2, "--calib-seqlen", 16, "--eval-samples", 1, "--eval-seqlen", 16]
    first = cli("quantize", llama, *limits, "--work-dir", tmp_path / "out", "--json").json
    second = follow(cli, first, None)
    assert second["recipe"]["scheme"] == "w8a8" and second["calibration"]["tokens"] > 1000
    assert second["fidelity"]["predictions"] > 10 * first["fidelity"]["predictions"]


def test_data_that_uie_cannot_be_judged_by_is_named_and_blamed_first(cli, tmp_path):
    source = tiny_tasks.save(zoo.UIE, tmp_path / "float")
    flags = ["--algorithm", "rtn", "--eval-seqlen", 16, "--work-dir", tmp_path / "out", "--json"]
    bare = tiny_tasks.write_rows(tmp_path / "doccano.json", [{"id": 1, "text": "张三去了北京。", "entities": []}])
    report = cli("quantize", source, "--eval", bare, *flags).json
    assert report["verdict"]["doubts"] == ["no prompts", "little data"]
    assert "without a prompt" in Page(tmp_path / "out/report.html").text

    late = {"prompt": "地点", "content": "好" * 600 + "北京", "result_list": [{"start": 600, "end": 602}]}
    report = follow(cli, report, tiny_tasks.write_rows(tmp_path / "long.txt", [late]))
    assert report["verdict"]["doubts"] == ["long texts", "little data"]


def test_a_budget_that_is_missed_on_the_built_in_text_asks_for_the_users_own(cli, tmp_path):
    flags = ["--scheme", "w8a16", "--algorithm", "rtn", "--calib-samples", 1, "--eval-samples", 1, "--max-drop", 0]
    source = tiny_tasks.save(zoo.ErnieModel, tmp_path / "float")
    message = cli("quantize", source, *flags, "--work-dir", tmp_path / "out", status=3).err
    assert "on built-in text" in message and "give some as --eval" in message


def test_training_that_did_harm_is_named_and_compared_with_none(cli, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("paddle_quant_plugin.evaluation.verdict.KL_LIMITS", tasks.Limits(0, 0))  # any loss is serious
    flags = ["--scheme", "w4a16", "--algorithm", "rtn", "--steps", 2]
    printed = cli("qat", llama, *flags, "--work-dir", tmp_path / "out").out
    assert "The loss is serious." in printed and "too high an --lr" in printed
    assert f"paddle-quant quantize {llama} --scheme w4a16 " in printed


def test_a_missed_budget_opens_with_that_and_with_no_verdict(cli, llama, tmp_path):
    flags = ["--algorithm", "rtn", "--max-size", "1kB", "--work-dir", tmp_path / "out"]
    printed = cli("quantize", llama, *flags, status=3).out
    assert printed.startswith("No model was written.") and str(llama) in printed and "smaller" not in printed


def test_a_check_on_noise_or_none_gives_no_grade(cli, llama, tmp_path):
    source = pictures.colour_classifier(tmp_path / "source")
    on_noise = cli("quantize", source, "--scheme", "w8a16", "--work-dir", tmp_path / "out", "--json").json
    assert (on_noise["verdict"]["loss"], on_noise["verdict"]["doubts"]) == ("unknown", ["noise"])
    assert "checked only on random input" in Page(tmp_path / "out/report.html").text
    pictures.write_images(tmp_path / "images")
    checked = follow(cli, on_noise, tmp_path / "images")
    assert checked["verdict"]["loss"] == "negligible" and checked["speed"]["sample_shape"][:2] == [1, 3]

    printed = cli("quantize", llama, "--algorithm", "rtn", "--no-verify", "--work-dir", tmp_path / "unchecked").out
    assert "smaller. Its speed was not measured. The loss is unknown.\nIt was not compared" in printed


@pytest.mark.parametrize("family", ["llama", "ernie"])
def test_the_chinese_page_holds_no_english_sentence(cli, tmp_path, family):
    source = tiny.save(tiny.build(family), tmp_path / "source")
    cli("quantize", source, "--scheme", "w4a16", "--calib-samples", 2, "--work-dir", tmp_path / "out")
    assert_is_chinese(tmp_path / "out/report.html")


def assert_is_chinese(page):
    texts = re.findall(r'<span lang="zh-CN">(.*?)</span>', page.read_text("utf-8"), re.DOTALL)
    assert "体积减小" in texts[0]
    assert [text for text in texts if re.search(r"[a-z]+ [a-z]+ [a-z]+", text)] == []


def test_the_catalogue_has_only_sentences_that_the_code_writes():
    code = "".join(path.read_text("utf-8") for path in PACKAGE.rglob("*.py"))
    joined = re.sub(r'"\s+f?"', "", code)
    for english, translation in yaml.safe_load(text.CATALOGUE.read_bytes()).items():
        assert sorted(text.SLOT.findall(english)) == sorted(text.SLOT.findall(translation))
        longest = max(text.SLOT.split(english)[::2], key=len).strip(" .,")
        is_assembled = longest.startswith(("Paddle Inference", "ONNX Runtime")) or longest.endswith("activations")
        assert is_assembled or longest in joined, english


def test_users_words_in_a_note_stay_as_they_are():
    note = "ranking stays in float: no sample page reached it."
    assert text.translate(note).chinese == "ranking 保持浮点：样例页面都没有经过该模块。"
    assert text.translate("A plugin's {own} note.").chinese == "A plugin's {own} note."
