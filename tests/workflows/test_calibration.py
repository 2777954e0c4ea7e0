import json
import logging

import numpy as np
import paddle
import paddlenlp.transformers as zoo
import pytest
import tiny
from internals import manifest_of

import paddle_quant_plugin as pq
from paddle_quant_plugin.workflows.dynamic import solve

CALIB = [tiny.ids(8, 100, seed) for seed in (5, 6)]


def same_weights(first, second):
    return all(
        np.array_equal(a.numpy(), b.numpy())
        for a, b in zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_calibration_beats_rounding_to_nearest(family):
    exact, held_out = tiny.build(family), tiny.ids(16, 60)
    for name, parameter in exact.named_parameters():
        if "norm" in name and name.endswith("weight"):  # loud channels, as trained models have
            parameter.set_value(np.where(np.arange(64) % 16, 0.5, 3).astype("f") - np.float32(family == "gemma"))
    calibrated, nearest = (
        tiny.error(tiny.output(pq.quantize(exact, "w4a16", calib), held_out), tiny.output(exact, held_out))
        for calib in (CALIB, None)
    )
    assert calibrated < 0.8 * nearest


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "w4a16"},
        {"scheme": "w8a8+kvint8", "static_activations": True, "static_kv": True, "observer": "moving_average"},
    ],
)
def test_order_and_padding_do_not_matter(options):
    exact, long, short = tiny.build("llama"), tiny.ids(1, 423, 1), tiny.ids(1, 36, 2)
    padding = paddle.zeros([1, 387], "int64")
    right, left = (paddle.concat([long, paddle.concat(parts, 1)]) for parts in ([short, padding], [padding + 7, short]))
    mask = paddle.concat([paddle.ones_like(long), paddle.concat([padding, paddle.ones_like(short)], 1)])
    forms = [
        [long, short],
        [short, long],
        [right],
        [{"input_ids": left, "attention_mask": mask}],
        [long[0].tolist(), short[0].tolist()],
    ]
    models = [pq.quantize(exact, calib=calib, **options) for calib in forms]
    assert all(
        same_weights(models[0], each) and np.array_equal(tiny.output(models[0]), tiny.output(each)) for each in models
    )
    assert {manifest_of(each).calibration["tokens"] for each in models} == {459}


def test_one_repeated_token_finishes_and_says_so(caplog):
    exact = tiny.build("llama")
    model = pq.quantize(exact, "w4a16", [paddle.full([4, 64], 7, "int64")], algorithm="gptq")
    assert "only 1 distinct token" in caplog.text and "fell back to round-to-nearest" in caplog.text
    assert tiny.error(tiny.output(model), tiny.output(exact)) < 1.5 * tiny.error(
        tiny.output(pq.quantize(exact, "w4a16")), tiny.output(exact)
    )


def test_spilling_to_disk_changes_nothing():
    exact = tiny.build("llama")
    assert same_weights(pq.quantize(exact, "w4a16", CALIB), pq.quantize(exact, "w4a16", CALIB, memory_budget="150kB"))


def test_each_block_is_calibrated_on_the_quantized_output_of_the_one_before():
    exact = tiny.build("llama")
    first, second = (
        pq.quantize(exact, "w4a16", CALIB, **options).llama.layers[1] for options in ({}, {"exclude": "layers.0"})
    )
    assert not same_weights(first, second)


@pytest.mark.parametrize("family", ["llama", "gpt", "bert", "nezha"])
def test_asymmetric_calibration_lowers_the_error_on_other_tokens(family, monkeypatch):
    exact = tiny.build(family, seed=2, num_hidden_layers=4)
    held_out = tiny.ids(32, 40, seed=9)
    calib = [tiny.ids(32, 100, seed=5)]

    def error():
        quantized = pq.quantize(exact, "w4a16", calib)
        return tiny.error(*(tiny.output(each.base_model, held_out) for each in (quantized, exact)))

    asymmetric = error()
    monkeypatch.setattr(solve, "uses_asymmetric_calibration", lambda *arguments: False)
    assert asymmetric < 0.97 * error()


def test_a_static_scale_is_the_observed_peak():
    exact, peaks = tiny.build("llama"), []
    hook = exact.llama.layers[0].mlp.down_proj.register_forward_pre_hook(
        lambda _, inputs: peaks.append(inputs[0].abs().max().item())
    )
    tiny.output(exact, paddle.concat(CALIB))
    hook.remove()
    model = pq.quantize(exact, "w8a8", CALIB, algorithm="rtn", static_activations=True, observer="abs_max")
    assert model.llama.layers[0].mlp.down_proj.step == pytest.approx(peaks[0] / 127, rel=1e-4)
    assert tiny.error(tiny.output(model), tiny.output(exact)) < 0.08


def test_eight_lines_of_jsonl_without_a_network(cli, llama, tmp_path, no_network):
    lines = [f"This is line number {number}." for number in range(8)]
    (tmp_path / "calib.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    report = cli(
        "quantize",
        llama,
        "--w-bits",
        4,
        "--calib-dataset",
        tmp_path / "calib.jsonl",
        "--work-dir",
        tmp_path / "out",
        "--json",
    ).json
    assert (report["calibration"]["samples"], report["calibration"]["tokens"]) == (8, sum(map(len, lines)))
    assert (report["recipe"]["scheme"], report["recipe"]["algorithm"]) == ("w4a16", "awq+gptq")
    assert report["fidelity"]["kl"] < 0.05


def test_the_command_calibrates_without_data_and_from_pretrained_only_with_it(cli, llama, tmp_path, no_network):
    assert (
        cli("quantize", llama, "--work-dir", tmp_path / "out", "--no-verify", "--json").json["calibration"]["tokens"]
        > 5000
    )
    quick, careful = (
        zoo.AutoModelForCausalLM.from_pretrained(str(llama), quantize=each)
        for each in ("w4a16", {"scheme": "w4a16", "calib": ["some text"] * 3})
    )
    assert manifest_of(quick).calibration is None
    assert manifest_of(careful).calibration["tokens"] == 27


def test_an_unknown_architecture_gets_gptq(cli, tmp_path, caplog):
    caplog.set_level(logging.WARNING)
    source = tiny.save(tiny.build("nezha"), tmp_path / "nezha")
    report = cli(
        "quantize",
        source,
        "--scheme",
        "w4a16",
        "--calib-samples",
        8,
        "--eval-samples",
        8,
        "--work-dir",
        tmp_path / "out",
        "--json",
    ).json
    assert report["runtime"]["reason"] == "there is no architecture table for nezha"
    assert "scale search of awq was skipped" in report["notes"][0]
    assert report["fidelity"]["kl"] < 0.01
