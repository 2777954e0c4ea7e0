"""The verdict on a whole OCR pipeline: by labels, on a finished result, and for the keyword."""

import json
import shutil

import numpy as np
import paddle
import paddlex
import pictures
import pytest
import tiny_ocr
import yaml
from paddle import nn
from PIL import Image
from plugged import installed, offering
from scipy.special import softmax

import paddle_quant_plugin as pq
from paddle_quant_plugin.datasets import built_in


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_QUANT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "ocr.yaml").write_text(yaml.safe_dump(tiny_ocr.write(tmp_path)))
    return tmp_path / "ocr.yaml"


def write_labels(folder, *texts, count=10):
    label = json.dumps([{"transcription": text, "points": [[0, 0], [9, 0], [9, 9], [0, 9]]} for text in texts])
    page = Image.open(folder / "pages/0.png")
    (folder / "labelled").mkdir(exist_ok=True)
    for number in range(count):
        page.putpixel((number, 0), (254, 254, 254))
        page.save(folder / f"labelled/{number}.png")
    (folder / "Label.txt").write_text("".join(f"labelled/{number}.png\t{label}\n" for number in range(count)))
    return folder / "Label.txt"


def test_labels_decide_for_a_new_result_and_for_a_finished_one(cli, refused, config, tmp_path):
    labels, out = write_labels(tmp_path, "r", "G", "b", "x"), tmp_path / "out"
    made = cli("quantize", config, "--scheme", "w8a16", "--eval", labels, "--work-dir", out, "--json").json
    moved = out.rename(tmp_path / "moved")
    for report in (made, cli("eval", moved, "--eval", labels, "--json").json):
        assert report["verdict"]["harm"]["measure"] == "labels" and report["speed"]["baseline"] == "the float pipeline"
        assert report["fidelity"]["float_accuracy"] == report["fidelity"]["accuracy"] == 0.75

    assert "meets none of the labels" in refused("eval", moved, "--eval", write_labels(tmp_path, "x", "y"))
    labels.write_text("".join(f"pages/{number}.png 3\n" for number in range(4)))
    assert "is no label for page reading" in refused("eval", moved, "--eval", labels)


def test_a_pipeline_is_inspected_and_timed_without_its_float_models(cli, refused, config, tmp_path):
    folders = [tmp_path / "w8a16", tmp_path / "w16"]
    for folder in folders:
        cli("quantize", config, "--scheme", folder.name, "--no-verify", "--work-dir", folder)
    shutil.rmtree(tmp_path / "det")
    assert "--speed-only" in refused("eval", folders[0], "--eval", tmp_path / "pages")
    speed = cli("eval", folders[0], "--speed-only", "--eval", tmp_path / "pages", "--json").json["speed"]
    assert speed["spread"][0] <= speed["samples_per_second"] <= speed["spread"][1] and "speedup" not in speed
    reports = cli("inspect", *folders, "--json").json
    assert [list(report["stages"]) for report in reports] == [["TextDetection", "TextRecognition"]] * 2
    assert reports[0]["size"]["bytes"] < reports[1]["size"]["bytes"]


def test_enough_of_the_users_pages_are_set_aside(cli, config, tmp_path):
    write_labels(tmp_path, count=30)
    options = "--scheme", "w16", "--calib", tmp_path / "labelled", "--work-dir", tmp_path / "out", "--json"
    report = cli("quantize", config, *options).json
    assert report["fidelity"]["samples"] == 10 and "little data" not in report["verdict"]["doubts"]


def test_a_classifiers_changes_are_weighed_though_its_config_lists_one_class(cli, tmp_path):
    source, images = pictures.save(pictures.cnn(), tmp_path / "source", name=pictures.CLASSIFIER), tmp_path / "images"
    pictures.write_images(images, 32)
    shift = pq.Algorithm("shift", round=lambda problem, grid: problem.rounded(np.roll(problem.weight, 1, 1), grid))
    options = "--algorithm", "shift", "--calib", images, "--eval", pictures.write_images(tmp_path / "dev", 32, seed=1)
    with installed(offering("algorithms", shift)):
        report = cli("quantize", source, *options, "--max-drop", 100, "--work-dir", tmp_path / "out", "--json").json
    inputs = pictures.preprocessed(pictures.colour_images(32, 1)[0])
    exact = softmax(pictures.run_paddle(source / "inference.json", inputs), 1)
    own, other = exact.max(1), exact[range(32), pictures.run_onnx(tmp_path / "out/inference.onnx", inputs)[0].argmax(1)]
    assert 1 < report["fidelity"]["drop"] == pytest.approx(100 * np.mean((own - other) / (own + other)), rel=0.1)


def test_the_built_in_pages_are_labelled_and_enough():
    pages, lines = built_in.list_pages("evaluation"), built_in.read_lines("evaluation")
    assert len(pages) >= 10 and len(lines) >= 150 and all(line.label for line in lines)
    assert not {line.label for line in lines} & {line.label for line in built_in.read_lines("calibration")}


class Fragile(tiny_ocr.Reader):
    """A weight that no input reaches rounds away the one that reads red, in one or both of its layers."""

    def __init__(self, fragile_layers=2):
        super().__init__()
        self.letters = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 5))
        for index, weight in enumerate((np.eye(64), 10 * np.eye(64, 5, 1))):
            weight[:, -1] = 0
            weight[-1, index] = 10_000 * (index < fragile_layers)
            self.letters[index].weight.set_value(weight.astype("f"))

    def forward(self, x):
        colours = x[:, :, 20:28, 40:80].mean(2).transpose([0, 2, 1])
        unused = (0 * colours[:, :, :1]).tile([1, 1, 61])  # oneDNN crashes on a pad here
        return nn.functional.softmax(self.letters(paddle.concat([colours, unused], 2)))


def test_the_keyword_never_serves_a_serious_result_unasked(config, tmp_path, caplog):
    pictures.save(Fragile(), tmp_path / "rec", (None, 3, 48, None))
    recipe = {"scheme": "w8a16", "eval": str(write_labels(tmp_path, "r", "g", "b"))}
    for _ in ("first", "cached"):
        with pytest.raises(pq.BudgetError, match=r'(?s)loss is serious.*quantize=\{"scheme": "w16"'):
            paddlex.create_pipeline(str(config), quantize=recipe)

    for _ in ("first", "cached"):
        caplog.clear()
        paddlex.create_pipeline(str(config), quantize=recipe | {"max_drop": 100})
        assert "The loss is serious." in caplog.text
    mended = paddlex.create_pipeline(str(config), quantize=recipe | {"scheme": "w16"})
    assert next(mended.predict(str(tmp_path / "pages/0.png")))["rec_texts"] == ["r", "g", "b"]


def test_a_pipeline_says_which_layers_stay_in_float(cli, config, tmp_path):
    pictures.save(Fragile(), tmp_path / "rec", (None, 3, 48, None))
    options = "--scheme", "w8a16", "--calib", tmp_path / "pages", "--work-dir", tmp_path / "out"
    assert (
        "TextRecognition: To stay close to float, 1 of its 2 layers compute in float."
        in cli("quantize", config, *options).out
    )


def test_the_keyword_takes_auto(config, tmp_path):
    pipeline = paddlex.create_pipeline(str(config), quantize={"scheme": "auto", "calib": str(tmp_path / "pages")})
    assert next(pipeline.predict(str(tmp_path / "pages/0.png")))["rec_texts"] == ["r", "g", "b"]
    (report,) = (json.loads(path.read_text()) for path in (tmp_path / "cache").glob("*/report.json"))
    assert report["verdict"]["loss"] == "negligible" and len(report["budget"]["candidates"]) == 1


def test_a_budget_is_spent_by_the_pipelines_own_results(cli, config, tmp_path):
    pictures.save(Fragile(fragile_layers=1), tmp_path / "rec", (None, 3, 48, None))
    options = "--scheme", "w8a16", "--eval", write_labels(tmp_path, "r", "g", "b"), "--json"
    kept = cli("quantize", config, *options, "--max-drop", 100, "--work-dir", tmp_path / "kept").json
    assert kept["fidelity"]["accuracy"] == pytest.approx(2 / 3) and kept["budget"]["raised"] == []

    report = cli("quantize", config, *options, "--max-drop", 1, "--work-dir", tmp_path / "out").json
    assert report["fidelity"]["accuracy"] == 1 and report["recipe"]["max_drop"] == 1
    assert [name.partition(":")[0] for name in report["budget"]["raised"]] == ["TextRecognition"]
    assert report["budget"]["candidates"][0]["loss"] == kept["fidelity"]["drop"]


def test_eval_says_nothing_of_built_in_pages_that_it_never_read(cli, config, tmp_path):
    cli("quantize", config, "--calib", tmp_path / "pages", "--no-verify", "--work-dir", tmp_path / "out")
    assert "built-in" not in cli("eval", tmp_path / "out", "--eval", tmp_path / "pages").out
