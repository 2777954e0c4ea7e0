import numpy as np
import paddlenlp.transformers as zoo
import pytest
import tiny
from internals import manifest_of
from scipy.special import log_softmax

import paddle_quant_plugin as pq
from paddle_quant_plugin.workflows import sequence
from paddle_quant_plugin.workflows.dynamic import backend, promotions

QUICK = ("--scheme", "w4a16", "--calib-samples", 6, "--calib-seqlen", 128, "--json")


def weight_bytes(folder):
    return (folder / "model.safetensors").stat().st_size


def test_a_size_budget_is_spent_on_the_most_sensitive_layer(cli, tmp_path):
    model = tiny.build("llama")
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight") and name != "llama.layers.1.mlp.down_proj.weight":
            weight.set_value(np.where(weight.numpy() > 0, 8, -7).astype("f") / 64)  # exact in four bits
    source = tiny.save(model, tmp_path / "source")
    plain = cli("quantize", source, *QUICK, "--algorithm", "rtn", "--work-dir", tmp_path / "plain").json
    limit = weight_bytes(tmp_path / "plain") + 5000
    spent = cli(
        "quantize", source, *QUICK, "--algorithm", "rtn", "--max-size", f"{limit}B", "--work-dir", tmp_path / "spent"
    ).json
    assert spent["budget"]["raised"]["llama.layers.1.mlp.down_proj"] == "6 bits"
    assert weight_bytes(tmp_path / "spent") <= limit
    assert spent["fidelity"]["kl"] < 0.5 * plain["fidelity"]["kl"]


def test_a_loss_budget_holds_on_the_reloaded_model(cli, llama, tmp_path):
    report = cli("quantize", llama, *QUICK, "--max-drop", "0.02%", "--work-dir", tmp_path / "out").json
    assert report["budget"]["met"] and report["budget"]["raised"]
    assert (
        report["budget"]["drop"] == pytest.approx(report["fidelity"]["drop"], abs=1e-3)
        and report["fidelity"]["drop"] <= 0.02
    )
    assert weight_bytes(tmp_path / "out") < 0.75 * weight_bytes(llama)


def test_layers_raised_to_float_keep_their_rescaling(cli, llama, tmp_path):
    report = cli("quantize", llama, *QUICK, "--max-size", "1MB", "--work-dir", tmp_path / "out").json
    assert set(report["float_layers"].values()) == {"raised to float for the budget"}
    model, exact = (zoo.AutoModelForCausalLM.from_pretrained(str(path)) for path in (tmp_path / "out", llama))
    assert tiny.error(tiny.output(model), tiny.output(exact)) < 0.02


def test_a_budget_that_cannot_hold_ends_with_status_3_and_its_figures(cli, tmp_path):
    source = tiny.save(tiny.build("bert", zoo.BertModel), tmp_path / "source")
    result = cli("quantize", source, *QUICK, "--max-drop", 0, "--work-dir", tmp_path / "out", status=3)
    assert not result.json["budget"]["met"] and result.json["fidelity"]["drop"] > 0
    assert "over --max-drop" in result.err and not (tmp_path / "out").exists()


def test_a_budget_needs_evaluation_data_that_did_not_calibrate(refused, llama, tmp_path):
    (tmp_path / "both.txt").write_text("the same text " * 20)
    assert "needs them apart" in refused(
        "quantize",
        llama,
        "--max-drop",
        1,
        "--calib",
        tmp_path / "both.txt",
        "--eval",
        tmp_path / "both.txt",
        "--work-dir",
        tmp_path / "out",
    )


@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize(("calib_seqlen", "eval_seqlen"), [(128, 512), (100, 37), (16, 64)])
def test_one_file_is_kept_apart_at_any_lengths(cli, tmp_path, monkeypatch, family, calib_seqlen, eval_seqlen):
    random = np.random.default_rng(0)
    lines = ["".join(random.choice(list("abcdefghijklmnopqrstuvwxyz"), 150)) for _ in range(40)]
    (tmp_path / "both.txt").write_text("\n".join(lines))
    chosen = []
    choose_data = sequence.choose_data
    monkeypatch.setattr(sequence, "choose_data", lambda *args: chosen.append(choose_data(*args)) or chosen[-1])
    data = "--calib", tmp_path / "both.txt", "--eval", tmp_path / "both.txt", "--eval-samples", 3, "--calib-samples", 4
    lengths = "--calib-seqlen", calib_seqlen, "--eval-seqlen", eval_seqlen
    command = "quantize", tiny.save(tiny.build(family), tmp_path / "source"), *data, *lengths, "--json"
    cli(*command, "--max-drop", 50, "--no-verify", "--work-dir", tmp_path / "out")

    def runs_of_eight(samples):
        return {tuple(each.ids[start : start + 8]) for each in samples for start in range(len(each.ids) - 7)}

    (data,) = chosen
    assert data.calibration
    assert not runs_of_eight(data.evaluation) & runs_of_eight(data.calibration)


def test_without_a_budget_the_report_tells_of_shared_data(cli, llama, tmp_path):
    (tmp_path / "both.txt").write_text(" ".join(map(str, range(200))))
    data = "--calib", tmp_path / "both.txt", "--eval", tmp_path / "both.txt"
    notes = cli("quantize", llama, *QUICK, *data, "--work-dir", tmp_path / "out").json["notes"]
    assert any("2 of the 2 evaluation samples also calibrated" in note for note in notes)


def test_texts_that_begin_with_the_same_line_are_not_the_same_data(cli, llama, tmp_path):
    for name, numbers in (("calib.txt", range(200)), ("eval.txt", range(900, 700, -1))):
        (tmp_path / name).write_text(" \n" + " ".join(map(str, numbers)))
    data = "--calib", tmp_path / "calib.txt", "--eval", tmp_path / "eval.txt"
    notes = cli("quantize", llama, *QUICK, *data, "--work-dir", tmp_path / "out").json["notes"]
    assert not any("also calibrated" in note for note in notes)


def test_a_small_harmful_table_is_promoted_and_the_large_one_stays(cli, tmp_path):
    model = tiny.build("bert", zoo.BertModel, vocab_size=4000)
    table = model.embeddings.token_type_embeddings.weight
    values = table.numpy()
    values[:, 0] = 40  # the rest of each row rounds to nothing
    table.set_value(values)
    model.embeddings.layer_norm.weight.set_value(np.float32([0] + [20] * 63))
    source = tiny.save(model, tmp_path / "source")
    options = "--calib-samples", 6, "--eval-samples", 6, "--algorithm", "rtn", "--json"
    report = cli("quantize", source, *options, "--max-drop", 1, "--work-dir", tmp_path / "out").json
    assert report["budget"]["met"] and "embeddings.token_type_embeddings" in report["budget"]["raised"]
    assert "embeddings.word_embeddings" not in report["budget"]["raised"]


@pytest.mark.parametrize("room", [3000, 9000, 20000, 60000])
def test_a_decoders_joined_projections_are_promoted_together(cli, llama, tmp_path, room):
    options = *QUICK, "--algorithm", "rtn", "--no-verify"
    cli("quantize", llama, *options, "--work-dir", tmp_path / "plain")
    limit = weight_bytes(tmp_path / "plain") + room
    report = cli("quantize", llama, *options, "--max-size", f"{limit}B", "--work-dir", tmp_path / "out").json
    raised = report["budget"]["raised"]
    assert raised
    for block in ("llama.layers.0", "llama.layers.1"):
        assert len({raised.get(f"{block}.self_attn.{name}_proj") for name in "qkv"}) == 1
        assert len({raised.get(f"{block}.mlp.{name}_proj") for name in ("gate", "up")}) == 1


def kl(exact, other):
    wanted, given = (
        log_softmax(tiny.output(each, tiny.ids(16, 128, seed=3)).astype("d"), -1) for each in (exact, other)
    )
    return (np.exp(wanted) * (wanted - given)).sum(-1).mean()


def test_a_layers_rank_is_the_kl_that_its_rounding_alone_adds(monkeypatch):
    found = []
    ranked = backend.rank_promotions
    monkeypatch.setattr(
        backend, "rank_promotions", lambda *given: found.append(given[1].sensitivities) or ranked(*given)
    )
    exact = tiny.build("qwen2")
    pq.quantize(exact, "w8a16", list(tiny.ids(16, 128, seed=3).numpy()), algorithm="rtn", max_size="1MB")
    for name in ("qwen2.embed_tokens", "qwen2.layers.0.self_attn.v_proj", "qwen2.layers.1.mlp.up_proj", "lm_head"):
        assert found[0][name] == pytest.approx(kl(exact, pq.quantize(exact, "w8a16", include=name)), rel=0.4)


def test_an_encoders_ranks_are_the_squared_errors_of_its_output(monkeypatch):
    found = []
    ranked = backend.rank_promotions
    monkeypatch.setattr(
        backend, "rank_promotions", lambda *given: found.append(given[1].sensitivities) or ranked(*given)
    )
    exact, ids = tiny.build("bert", zoo.BertModel), tiny.ids(48, 32, seed=3)
    for name, parameter in exact.named_parameters():
        if "norm" in name and name.endswith("weight"):
            parameter.set_value(0.3 * parameter)  # Paddle's gradient would ignore it, were it frozen
    pq.quantize(exact, "w8a16", list(ids.numpy()), algorithm="rtn", max_size="1MB")
    for name in ("embeddings.word_embeddings", "encoder.layers.1.linear2"):
        errors = tiny.output(pq.quantize(exact, "w8a16", include=name), ids) - tiny.output(exact, ids)
        assert found[0][name] == pytest.approx(np.square(errors).sum(-1).mean() / 2, rel=0.4)


def test_a_tight_size_takes_the_embedding_to_4_bits_and_a_loose_one_leaves_it_8(cli, tmp_path):
    source = tiny.save(tiny.build("llama", vocab_size=4000), tmp_path / "source")
    for name, size, bits in (("tight", "205kB", 4), ("loose", "450kB", 8)):
        cli("quantize", source, *QUICK, "--max-size", size, "--no-verify", "--work-dir", tmp_path / name)
        assert tiny.manifest(tmp_path / name)["layers"]["llama.embed_tokens"]["format"]["bits"] == bits


def test_the_chosen_bits_are_solved_as_if_the_recipe_had_named_them(monkeypatch):
    monkeypatch.setattr(promotions, "MIDDLE_BITS", ())  # which no recipe can name
    exact = tiny.build("llama")
    calib = list(tiny.ids(8, 64, seed=3).numpy())
    spent = pq.quantize(exact, "w4a16", calib, max_size="80kB")
    manifest = manifest_of(spent)
    bits = {name: spec.format.bits for name, spec in manifest.layers.items()}
    assert set(bits.values()) == {4, 8}
    named = pq.quantize(exact, "w4a16", calib, bits=bits, exclude=list(manifest.float_layers))
    np.testing.assert_array_equal(tiny.output(spent), tiny.output(named))
