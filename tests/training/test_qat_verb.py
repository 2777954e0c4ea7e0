import json

import numpy as np
import pytest
import tiny

from paddle_quant_plugin.workflows.qat import loop


@pytest.fixture
def command(tmp_path):
    def make(family, *options):
        rows = (
            {"input_ids": ids[: 6 + index % 7].tolist(), "label": index % 2}
            for index, ids in enumerate(tiny.ids(32, 12).numpy())
        )
        (data := tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        source = tiny.save(tiny.build(family), tmp_path / "source")
        return "qat", source, "--train", data, "--eval", data, "--scheme", "w4a16", "--algorithm", "rtn", *options

    return make


@pytest.mark.parametrize("family", ["ernie", "llama"])
def test_distillation_brings_the_model_closer_to_float(cli, command, tmp_path, family):
    trained = cli(*command(family), "--steps", 40, "--lr", 3e-4, "--work-dir", tmp_path / "qat", "--json").json
    options = "--scheme", "w4a16", "--algorithm", "rtn", "--eval", tmp_path / "train.jsonl", "--json"
    rounded = cli("quantize", tmp_path / "source", *options, "--work-dir", tmp_path / "rtn").json
    assert trained["fidelity"]["kl"] < 0.5 * rounded["fidelity"]["kl"] and trained["size"] == rounded["size"]


def test_a_classifier_starts_closer_to_float_than_quantize_ends(cli, tmp_path):
    rows = [json.dumps({"input_ids": ids.tolist()}) + "\n" for ids in tiny.ids(640, 12).numpy()]
    (tmp_path / "train.jsonl").write_text("".join(rows[:512]))
    (tmp_path / "dev.jsonl").write_text("".join(rows[512:]))
    source = tiny.save(tiny.build("ernie"), tmp_path / "source")
    options = "--scheme", "w4a16", "--calib", tmp_path / "train.jsonl", "--eval", tmp_path / "dev.jsonl", "--json"
    calibrated = cli("quantize", source, *options, "--work-dir", tmp_path / "calibrated").json
    training = "--train", tmp_path / "train.jsonl", "--steps", 1, "--lr", 1e-12
    start = cli("qat", source, *options, *training, "--work-dir", tmp_path / "start").json
    assert start["fidelity"]["kl"] < 0.75 * calibrated["fidelity"]["kl"]


@pytest.mark.parametrize(("family", "figure"), [("distilbert", "accuracy"), ("gpt", "perplexity")])
def test_labels_teach_it_too(cli, command, tmp_path, family, figure):
    figures = cli(
        *command(family), "--no-distill", "--epochs", 15, "--lr", 2e-3, "--work-dir", tmp_path / "out", "--json"
    ).json["fidelity"]
    assert figures["drop"] < -25 and figure in figures


def test_an_interrupted_run_resumes_to_the_same_bytes(cli, command, tmp_path, monkeypatch):
    arguments, step, calls = (
        command("ernie", "--steps", 8, "--save-steps", 3, "--lr", 1e-3, "--no-verify"),
        loop.Trainer._backward,
        [],
    )
    cli(*arguments, "--work-dir", tmp_path / "whole")

    def interrupted(self, batch):
        calls.append(batch)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return step(self, batch)

    monkeypatch.setattr(loop.Trainer, "_backward", interrupted)
    cli(*arguments, "--work-dir", tmp_path / "broken", status=130)
    assert "Resumed from step 3" in cli(*arguments, "--work-dir", tmp_path / "broken").err
    assert (tmp_path / "broken/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


def test_a_nan_loss_stops_and_keeps_the_last_good_checkpoint(cli, refused, command, tmp_path):
    arguments = command("ernie", "--steps", 6, "--save-steps", 1, "--no-verify", "--work-dir", tmp_path / "out")
    assert "The loss is nan" in refused(*arguments, "--lr", 1e30) and not (tmp_path / "out").exists()
    (checkpoint,) = tmp_path.rglob("training.safetensors")
    assert all(np.isfinite(each).all() for each in tiny.load_file(checkpoint).values())
    cli(*arguments)


def test_a_recipes_options_win_over_defaults_and_flags_over_both(cli, command, tmp_path):
    (tmp_path / "recipe.yaml").write_text("epochs: 3\nbatch-size: 8\ncalib_seqlen: 9\ndistill: false\nlr: 1e-4\n")
    arguments = *command("ernie"), "--recipe", tmp_path / "recipe.yaml", "--no-verify", "--json", "--work-dir"
    report = cli(*arguments, tmp_path / "recipe").json
    assert (report["training"]["steps"], report["training"]["loss"]) == (3 * 4, "cross-entropy")
    assert report["recipe"]["calib_seqlen"] == 9
    report = cli(*arguments, tmp_path / "flags", "--epochs", 1, "--distill", "--seqlen", 128).json
    assert (report["training"]["steps"], report["training"]["loss"]) == (4, "distillation")
    assert report["recipe"]["calib_seqlen"] == 128
