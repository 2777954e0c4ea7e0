"""The search for a budget, and the scheme `auto`."""

import math

import numpy as np
import paddle
import paddlenlp.transformers as zoo
import pictures
import pytest
import tiny
import tiny_documents
from internals import manifest_of

import paddle_quant_plugin as pq
from paddle_quant_plugin.workflows.backend import Step
from paddle_quant_plugin.workflows.dynamic.solve import ModelSolver
from paddle_quant_plugin.workflows.search import Finding, choose_next_step

QUICK = ("--calib-samples", 6, "--calib-seqlen", 128, "--eval-samples", 6, "--eval-seqlen", 128, "--json")


def weight_bytes(folder):
    return (folder / "model.safetensors").stat().st_size


@pytest.fixture
def solves(monkeypatch):
    calls = []
    solve = ModelSolver._solve_all_parts
    monkeypatch.setattr(ModelSolver, "_solve_all_parts", lambda *given: calls.append(1) or solve(*given))
    return calls


@pytest.mark.parametrize("power", [0.7, 1, 1.5])
@pytest.mark.parametrize("plain_loss", [1.5, 4, 20])
def test_a_few_measurements_find_a_step_near_the_cheapest_that_passes(plain_loss, power):
    steps = [Step(math.exp(-number / 25), 100 + number / 2) for number in range(200)]
    losses = [plain_loss * step.error**power for step in steps]
    findings, step = {}, 0
    while step is not None:
        findings[step] = Finding(losses[step], 1, "", losses[step], is_shown=losses[step] > 1)
        step = choose_next_step(steps, findings)
    best, found = (min(each for each in some if losses[each] <= 1) for some in (range(200), findings))
    assert steps[found].cost < 1.05 * steps[best].cost and len(findings) <= 6


def test_one_changed_answer_in_calibration_leaves_a_passing_result_as_it_is():
    model, ids = tiny.build("ernie", num_labels=2), tiny.ids(900, 10)

    def margins(some_model):
        return np.diff(tiny.output(some_model, ids))[:, 0]

    model.classifier.bias.set_value(model.classifier.bias + paddle.to_tensor([np.median(margins(model)), 0], "float32"))
    plain = pq.quantize(model, "w8a8", algorithm="rtn")
    is_changed = (margins(model) > 0) != (margins(plain) > 0)
    changed, steady = list(ids.numpy()[is_changed]), list(ids.numpy()[~is_changed])
    result = pq.quantize(model, "w8a8", changed[:1] + steady[:50], algorithm="rtn", max_drop=1, eval=steady[50:350])
    assert changed and manifest_of(result).layers == manifest_of(plain).layers


def test_a_start_that_passes_is_kept_and_calibrated_once(cli, llama, tmp_path, solves):
    report = cli("quantize", llama, "--scheme", "auto", "--max-drop", 50, *QUICK, "--work-dir", tmp_path / "out").json
    assert {layer["bits"] for layer in report["per_layer"].values()} == {4} and report["recipe"]["rotate"]
    assert len(solves) == len(report["budget"]["candidates"]) == 1


def test_without_a_budget_it_takes_the_smallest_candidate_with_a_negligible_loss(cli, tmp_path):
    model = tiny.build("llama", tie_word_embeddings=False)
    model.lm_head.weight.set_value(3 * model.lm_head.weight)
    source = tiny.save(model, tmp_path / "source")
    report = cli("quantize", source, "--scheme", "auto", *QUICK, "--work-dir", tmp_path / "out").json
    candidates = report["budget"]["candidates"]
    (chosen,) = (each for each in candidates if each.get("is_chosen"))
    assert candidates[0]["loss"] > 0.02 >= chosen["loss"] == pytest.approx(report["fidelity"]["kl"], rel=1e-3)
    assert chosen["bytes"] == min(each["bytes"] for each in candidates if each["passes"])
    assert chosen["bytes"] == pytest.approx(weight_bytes(tmp_path / "out"), rel=0.01)
    assert report["verdict"]["loss"] == "negligible"
    assert (tmp_path / "out/report.html").read_text("utf-8").count("<circle") == len(candidates)


def test_within_a_size_it_is_more_faithful_than_the_default_of_that_size(cli, llama, tmp_path, solves):
    plain = cli("quantize", llama, "--scheme", "w4a16", *QUICK, "--work-dir", tmp_path / "plain").json
    limit = "--max-size", f"{weight_bytes(tmp_path / 'plain')}B"
    found = cli("quantize", llama, "--scheme", "auto", *limit, *QUICK, "--work-dir", tmp_path / "out").json
    assert weight_bytes(tmp_path / "out") <= weight_bytes(tmp_path / "plain")
    assert found["fidelity"]["kl"] < plain["fidelity"]["kl"] and len(solves) == 3


@pytest.mark.parametrize("format", ["awq", "compressed-tensors", "onnx"])
def test_it_keeps_to_what_the_format_can_hold(cli, tmp_path, format):
    source = tiny.save(tiny.build("ernie" if format == "onnx" else "llama", intermediate_size=128), tmp_path / "source")
    cli("quantize", source, "--scheme", "auto", "--export-to", format, *QUICK, "--work-dir", tmp_path / "out")
    cli("export", tmp_path / "out", "--format", format, "--work-dir", tmp_path / "exported")
    assert any((tmp_path / "exported").glob("*.onnx" if format == "onnx" else "*.safetensors"))


def test_an_encoder_gets_no_format_that_would_be_slower_than_8_bits():
    rows = list(tiny.ids(80, 16).numpy())
    result = pq.quantize(tiny.build("bert", zoo.BertModel), "auto", rows[:40], max_drop=6, eval=rows[40:])
    specs = {name: spec for name, spec in manifest_of(result).layers.items() if spec.kind == "linear"}
    assert {spec.format.group_size for spec in specs.values()} == {-1}
    assert {4, 5} <= {spec.format.bits for spec in specs.values()}
    assert all(spec.rotated != name.endswith("linear2") for name, spec in specs.items())


def test_spare_size_is_not_spent_on_slow_float_layers(cli, llama, tmp_path):
    report = cli(
        "quantize", llama, "--scheme", "auto", "--max-size", "1MB", *QUICK, "--work-dir", tmp_path / "out"
    ).json
    assert {layer["bits"] for layer in report["per_layer"].values()} == {8} and not report["float_layers"]


def test_an_unreachable_size_is_refused_before_any_work_with_the_true_floor(cli, llama, tmp_path, solves):
    command = "quantize", llama, "--scheme", "auto", *QUICK, "--work-dir", tmp_path / "out", "--max-size"
    message = cli(*command, "10kB", status=3).err
    assert not solves and "layers in 4 bits" in message and "for what stays in float" in message
    floor = 1000 * float(message.split(" takes ")[1].split(" kB")[0])
    cli(*command, f"{floor + 100}B")
    assert 0.97 * floor < weight_bytes(tmp_path / "out") <= floor + 100


def test_the_keyword_refuses_a_serious_loss_unless_max_drop_allows_it(tmp_path):
    model = tiny.build("llama", tie_word_embeddings=False)
    model.lm_head.weight.set_value(8 * model.lm_head.weight)
    source = str(tiny.save(model, tmp_path / "source"))
    with pytest.raises(pq.BudgetError, match=r'(?s)serious.*quantize=\{"scheme": "auto"'):
        zoo.AutoModelForCausalLM.from_pretrained(source, quantize="w4a16")
    allowed = {"scheme": "w4a16", "algorithm": "rtn", "max_drop": 10_000, "calib_samples": 2, "eval_samples": 2}
    served = zoo.AutoModelForCausalLM.from_pretrained(source, quantize=allowed)
    assert 4 in {spec.format.bits for spec in manifest_of(served).layers.values()}


def test_the_keyword_takes_it_with_an_int8_cache_and_the_result_saves(llama, tmp_path):
    recipe = {"scheme": "auto+kvint8", "calib_samples": 4, "eval_samples": 4}
    model = zoo.AutoModelForCausalLM.from_pretrained(str(llama), quantize=recipe)
    model.save_pretrained(str(tmp_path / "saved"))
    reloaded = zoo.AutoModelForCausalLM.from_pretrained(str(tmp_path / "saved"))
    assert manifest_of(reloaded).kv_cache and manifest_of(reloaded).recipe["scheme"] == "auto+kvint8"
    np.testing.assert_array_equal(tiny.output(reloaded), tiny.output(model))


def test_any_layer_takes_it_and_needs_data_for_it():
    layer = paddle.nn.Sequential(paddle.nn.Linear(64, 128), paddle.nn.ReLU(), paddle.nn.Linear(128, 8))
    batches = [pictures.noise(32, 64, seed=seed) for seed in range(40)]
    result = pq.quantize(layer, "auto", batches)
    inputs = paddle.to_tensor(pictures.noise(500, 64, seed=99))
    assert 0 < tiny.error(result(inputs).numpy(), layer(inputs).numpy()) < 0.1
    with pytest.raises(pq.QuantizationError, match="calib"):
        pq.quantize(layer, "auto")


def test_a_users_own_training_loop_refuses_it():
    with pytest.raises(pq.QuantizationError, match="w4a16"):
        pq.prepare_qat(tiny.build("llama"), "auto")


def test_a_document_model_takes_it(cli, tmp_path):
    source = tiny_documents.write(tmp_path / "float", tiny_documents.VL)
    options = "--calib-samples", 2, "--eval-samples", 2, "--eval-seqlen", 16, "--work-dir", tmp_path / "out", "--json"
    report = cli("quantize", source, "--scheme", "auto", *options).json
    assert report["verdict"]["loss"] == "negligible" and report["budget"]["candidates"]
