"""The grade, what the report says of its check, and the commands that it suggests, which are run."""

import itertools
import json
import re
import shlex
from pathlib import Path

import paddlenlp.transformers as zoo
import pictures
import pytest
import tiny
import tiny_tasks
import yaml
from test_report import Page

import paddle_quant_plugin as pq
from paddle_quant_plugin.evaluation import tasks, text
from paddle_quant_plugin.evaluation.report import Report, Speed, Verdict
from paddle_quant_plugin.plugin_api import Location
from paddle_quant_plugin.recipe import make_recipe, recipe_record
from paddle_quant_plugin.workflows.advice import CommandLine, advise

PACKAGE = Path(text.__file__).parents[1]


def test_the_documented_limits_are_those_of_the_tasks():
    page = (PACKAGE.parent / "docs/report.md").read_text("utf-8")
    rows = {line.split("|")[1].strip(): line for line in page.splitlines() if line.startswith("|")}
    for task in (each for each in vars(tasks).values() if isinstance(each, tasks.Task)):
        if task is tasks.DECODED_TAGS:  # which has a sentence of its own
            continue
        (row,) = (line for names, line in rows.items() if task.name in names.split(", "))
        negligible, serious, enough = (
            float(re.search(r"[\d.]+", cell.replace(",", ""))[0]) for cell in row.split("|")[3:6]
        )
        assert (negligible, serious) == task.limits, task.name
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
    assert lines[0].endswith("The loss is negligible.")
    assert f"{report['fidelity']['kl']:.4f}" in lines[1]
    assert "built-in data" in lines[2] and "built-in data" in report["verdict"]["doubts"]
    table = "\n".join(lines).split("\n\n")[1].splitlines()[1:]
    assert len(table) == 12 and all(meaning.startswith("  ") and meaning.endswith(".") for meaning in table[1::2])
    assert "a prompt of 64 tokens, at batch size 1" in table[3] and "times float PaddleNLP" in table[2]

    checked = follow(cli, report, write_texts(tmp_path / "my texts.jsonl", 3))
    assert checked["verdict"]["doubts"] == ["little data"] and checked["fidelity"]["data"].endswith("my texts.jsonl")


@pytest.fixture
def limit_kl(monkeypatch):
    return lambda *limits: monkeypatch.setitem(vars(tasks.LANGUAGE_MODEL), "limits", tasks.Limits(*limits))


@pytest.mark.parametrize("flags", [["w4a16", "--group-size", 32, "--rotate"], ["w8a8"], ["w8a16"]], ids=str)
def test_a_suggestion_keeps_the_users_options_and_helps(cli, tmp_path, limit_kl, flags):
    source = tiny.save(tiny.build("llama"), tmp_path / "my models/llama")
    data = ["--eval", write_texts(tmp_path / "dev.jsonl", 100), "--text-column", "body", "--exclude", "layers.0"]
    command = ["quantize", source.parent, "--subfolder", "llama", *data, "--scheme", *flags, "--algorithm", "rtn"]
    limit_kl(4e-5, 1)
    first = cli(*command, "--work-dir", tmp_path / "out", "--json").json
    assert first["verdict"]["loss"] == "noticeable" and "--rotate" not in first["verdict"]["next_command"]
    second = follow(cli, first, None)
    assert second["recipe"]["exclude"] == ["layers.0"] and second["recipe"]["text_column"] == ["body"]
    assert second["verdict"]["loss"] == "negligible" and second["verdict"].get("goal") != "fidelity"


@pytest.mark.parametrize("engine", [None, "onnxruntime"])
@pytest.mark.parametrize("speedup", [0.5, 2])
@pytest.mark.parametrize("loss", ["negligible", "serious"])
@pytest.mark.parametrize("scheme", ["w8a8", "w8a16", "w4a16", "w16", "auto", "auto+kvint8"])
def test_following_advice_ends_even_if_nothing_helps(scheme, loss, speedup, engine):
    class Obedient:
        def quantize_command(self, options, changes):
            recipes.append({**options, **changes})
            return "again"

    recipes = [recipe_record(pq.Recipe(scheme))]
    speed = Speed(threads=1, batch_size=1, speedup=speedup, speedup_spread=(speedup, speedup))
    for recipe in itertools.islice(recipes, 6):
        report = Report.model_construct(
            recipe=recipe, verdict=Verdict(loss=loss), speed=speed, engine=engine, calibration={}
        )
        advise(report, Obedient())
    assert len(recipes) <= 4 and all(recipes.count(recipe) == 1 for recipe in recipes)


@pytest.mark.parametrize(("format", "advice"), [("paddle-int8", "--export-to onnx"), ("onnx", None), ("awq", None)])
def test_auto_is_not_suggested_where_the_format_would_make_it_choose_the_same(format, advice):
    report = Report.model_construct(
        recipe=recipe_record(make_recipe({"export_to": format})), verdict=Verdict(loss="serious")
    )
    advise(report, CommandLine(Location("model"), Path("out")))
    assert report.verdict.next_command == (
        advice and f"paddle-quant quantize model --scheme w8a8 {advice} --work-dir out-next"
    )


def test_a_suggestion_lifts_the_limits_that_starved_the_calibration_and_the_check(cli, llama, tmp_path, limit_kl):
    limit_kl(1e-5, 1)
    limits = ["--calib-samples", 2, "--calib-seqlen", 16, "--eval-samples", 1, "--eval-seqlen", 16]
    first = cli("quantize", llama, *limits, "--work-dir", tmp_path / "out", "--json").json
    second = follow(cli, first, None)
    assert second["calibration"]["tokens"] > 1000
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


@pytest.mark.parametrize(("flags", "verb"), [([], "quantize"), (["--static-activations"], "qat")])
def test_training_is_suggested_only_where_it_pays_and_only_once(cli, llama, tmp_path, limit_kl, flags, verb):
    limit_kl(0, 0)  # any loss is serious
    report = cli("quantize", llama, *flags, "--calib-samples", 2, "--work-dir", tmp_path / "out", "--json").json
    _, *suggested = shlex.split(report["verdict"]["next_command"])
    assert suggested[0] == verb
    if verb == "qat":
        (tmp_path / "text.txt").write_text("A few words, and then some more of them. " * 100)
        suggested = [tmp_path / "text.txt" if word == "YOUR_DATA" else word for word in suggested]
        trained = cli(*suggested, "--json").json
        assert trained["recipe"]["static_activations"] and " quantize " in trained["verdict"]["next_command"]


def test_a_missed_budget_opens_with_that_and_with_no_verdict(cli, llama, tmp_path):
    flags = ["--algorithm", "rtn", "--max-size", "1kB", "--work-dir", tmp_path / "out"]
    printed = cli("quantize", llama, *flags, status=3).out
    assert printed.startswith("No model was written.") and "smaller" not in printed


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
        is_assembled = longest.startswith(("Paddle Inference", "ONNX Runtime", "points of")) or longest.endswith(
            "activations"
        )
        assert is_assembled or longest in joined, english


def test_users_words_in_a_note_stay_as_they_are():
    note = "ranking stays in float: no sample page reached it."
    assert text.translate(note).chinese == "ranking 保持浮点：样例页面都没有经过该模块。"
    assert text.translate("A plugin's {own} note.").chinese == "A plugin's {own} note."
