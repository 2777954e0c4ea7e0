import numpy as np
import paddlenlp.transformers as zoo
import pytest
import tiny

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
    assert spent["budget"]["raised"]["llama.layers.1.mlp.down_proj"] == "8 bits"
    assert weight_bytes(tmp_path / "spent") <= limit
    assert spent["fidelity"]["kl"] < 0.4 * plain["fidelity"]["kl"]


def test_a_loss_budget_holds_on_the_reloaded_model(cli, llama, tmp_path):
    report = cli("quantize", llama, *QUICK, "--max-drop", "0.2%", "--work-dir", tmp_path / "out").json
    assert report["budget"]["met"] and report["budget"]["raised"]
    assert (
        report["budget"]["drop"] == pytest.approx(report["fidelity"]["drop"], abs=1e-3)
        and report["fidelity"]["drop"] <= 0.2
    )
    assert weight_bytes(tmp_path / "out") < 0.5 * weight_bytes(llama)


def test_layers_raised_to_float_keep_their_rescaling(cli, llama, tmp_path):
    report = cli("quantize", llama, *QUICK, "--max-size", "1MB", "--work-dir", tmp_path / "out").json
    assert set(report["float_layers"].values()) == {"raised to float for the budget"}
    model, exact = (zoo.AutoModelForCausalLM.from_pretrained(str(path)) for path in (tmp_path / "out", llama))
    assert tiny.error(tiny.output(model), tiny.output(exact)) < 0.02


def test_a_budget_that_cannot_hold_ends_with_status_3_and_its_figures(cli, llama, tmp_path):
    (tmp_path / "greedy.txt").write_text("abcdefghij" * 30)
    result = cli(
        "quantize",
        llama,
        *QUICK,
        "--max-drop",
        0,
        "--max-size",
        "10kB",
        "--eval",
        tmp_path / "greedy.txt",
        "--work-dir",
        tmp_path / "out",
        status=3,
    )
    assert not result.json["budget"]["met"] and result.json["fidelity"]["kl"] > 0
    assert "over --max-size" in result.err and not (tmp_path / "out").exists()


def test_the_search_never_sees_the_evaluation_data(refused, llama, tmp_path):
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
