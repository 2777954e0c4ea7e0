import json

import numpy as np
import pytest
import tiny

from paddle_quant_plugin.workflows.qat import loop


def write_rows(path, count, seed):
    """Texts of a few tokens, so that what is learned on some holds for others. The first token gives the label."""
    ids = np.random.default_rng(seed).integers(3, 9, (count, 12))
    rows = ({"input_ids": each[: 6 + index % 7].tolist(), "label": int(each[0] % 2)} for index, each in enumerate(ids))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def command(tmp_path):
    def make(family, *options):
        data = (
            "--train",
            write_rows(tmp_path / "train.jsonl", 256, 0),
            "--eval",
            write_rows(tmp_path / "dev.jsonl", 64, 1),
        )
        source = tiny.save(tiny.build(family), tmp_path / "source")
        return "qat", source, *data, "--scheme", "w4a16", "--algorithm", "rtn", *options

    return make


@pytest.mark.parametrize(
    ("family", "options"),
    [("ernie", []), ("llama", []), ("gpt", ["--rotate"]), ("llama", ["--static-activations", "--group-size", 48])],
)
def test_distillation_brings_the_model_closer_to_float_on_unseen_data(cli, command, tmp_path, family, options):
    trained = cli(
        *command(family, *options), "--steps", 40, "--lr", 3e-4, "--work-dir", tmp_path / "qat", "--json"
    ).json
    options = *options, "--scheme", "w4a16", "--algorithm", "rtn", "--eval", tmp_path / "dev.jsonl", "--json"
    rounded = cli(
        "quantize", tmp_path / "source", *options, "--calib", tmp_path / "train.jsonl", "--work-dir", tmp_path / "rtn"
    ).json
    assert trained["fidelity"]["kl"] < 0.5 * rounded["fidelity"]["kl"] and trained["size"] == rounded["size"]


def test_training_that_does_harm_leaves_what_quantize_gives(cli, command, tmp_path):
    printed = cli(*command("llama"), "--steps", 8, "--lr", 0.05, "--work-dir", tmp_path / "qat").out
    assert "the calibrated start was kept" in printed and "then QAT" not in printed
    cli("quantize", tmp_path / "source", "--scheme", "w4a16", "--algorithm", "rtn", "--work-dir", tmp_path / "rtn")
    assert (tmp_path / "qat/model.safetensors").read_bytes() == (tmp_path / "rtn/model.safetensors").read_bytes()


@pytest.mark.parametrize(("family", "share"), [("ernie", 0.75), ("llama", 0.97)])
def test_two_sided_rounding_starts_closer_to_float_than_quantize_ends(cli, tmp_path, family, share):
    rows = [json.dumps({"input_ids": ids.tolist()}) + "\n" for ids in tiny.ids(640, 12).numpy()]
    (tmp_path / "train.jsonl").write_text("".join(rows[:512]))
    (tmp_path / "dev.jsonl").write_text("".join(rows[512:]))
    source = tiny.save(tiny.build(family), tmp_path / "source")
    options = "--scheme", "w4a16", "--calib", tmp_path / "train.jsonl", "--eval", tmp_path / "dev.jsonl", "--json"
    calibrated = cli("quantize", source, *options, "--work-dir", tmp_path / "calibrated").json
    start = cli("qat", source, *options, "--steps", 1, "--lr", 0, "--work-dir", tmp_path / "start").json
    assert start["calibration"] == calibrated["calibration"]
    assert start["fidelity"]["kl"] < share * calibrated["fidelity"]["kl"]


def test_a_size_limit_is_spent_before_training_and_still_holds_after_it(cli, command, tmp_path):
    plain = cli(*command("llama"), "--steps", 1, "--work-dir", tmp_path / "plain", "--json").json["size"]["bytes"]
    limit = round(1.15 * plain)
    options = "--scheme", "auto", "--max-size", f"{limit}B", "--steps", 20, "--lr", 1e-4, "--json"
    report = cli(*command("llama"), *options, "--work-dir", tmp_path / "out").json
    assert plain < report["size"]["bytes"] <= limit and report["budget"]["raised"] and report["training"]["kept_step"]


def test_a_limit_on_the_loss_keeps_its_evaluation_data_out_of_a_separate_calibration(cli, refused, command, tmp_path):
    arguments = *command("llama"), "--algorithm", "gptq", "--max-drop", 50, "--steps", 1, "--work-dir", tmp_path / "out"
    assert "nothing but the evaluation data" in refused(*arguments, "--calib", tmp_path / "dev.jsonl")
    mixed = write_rows(tmp_path / "mixed.jsonl", 5, 2)
    mixed.write_text((tmp_path / "dev.jsonl").read_text() + mixed.read_text())
    assert cli(*arguments, "--calib", mixed, "--json").json["calibration"]["samples"] == 5


@pytest.mark.parametrize(("family", "figure"), [("distilbert", "accuracy"), ("gpt", "perplexity")])
def test_labels_teach_it_too(cli, command, tmp_path, family, figure):
    options = "--no-distill", "--steps", 80, "--lr", 2e-3, "--json"
    figures = cli(*command(family), *options, "--work-dir", tmp_path / "out").json["fidelity"]
    assert figures["drop"] < -25 and figure in figures


def test_too_little_data_is_named(cli, refused, command, tmp_path):
    arguments = command("llama", "--steps", 1, "--no-verify", "--work-dir", tmp_path / "out")
    assert "none is left to train on" in refused(*arguments, "--train-samples", 1)
    assert "Give over 20,000 tokens" in cli(*arguments, "--algorithm", "gptq").err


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
    assert "same command resumes" in cli(*arguments, "--work-dir", tmp_path / "broken", status=130).err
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
    assert (report["training"]["steps"], report["training"]["loss"]) == (3 * 28, "cross-entropy")
    assert report["recipe"]["calib_seqlen"] == 9
    report = cli(*arguments, tmp_path / "flags", "--epochs", 1, "--distill", "--seqlen", 128).json
    assert (report["training"]["steps"], report["training"]["loss"]) == (28, "distillation")
    assert report["recipe"]["calib_seqlen"] == 128
