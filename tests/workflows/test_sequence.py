"""What every backend gets from the one sequence."""

import numpy as np
import paddle
import pictures
import pytest
import tiny
from paddle import nn
from plugged import installed, offering

import paddle_quant_plugin as pq


def test_a_dynamic_result_that_is_nonsense_is_not_written(cli, llama, tmp_path):
    negate = pq.Algorithm("negate", round=lambda problem, grid: problem.rounded(-problem.weight, grid))
    with installed(offering("algorithms", negate)):
        options = "--algorithm", "negate", "--calib-samples", 2, "--eval-samples", 2, "--json"
        result = cli("quantize", llama, *options, "--work-dir", tmp_path / "out", status=3)
    assert result.json["fidelity"]["agreement"] < 0.5
    assert "away from float (language model)" in result.err
    assert not (tmp_path / "out").exists()


def test_a_static_model_with_one_output_is_scored_by_its_error(cli, tmp_path):
    model = pictures.randomized(nn.Sequential(nn.Linear(20, 30), nn.Tanh(), nn.Linear(30, 1)))
    source = pictures.save(model, tmp_path / "source", (None, 20))
    x = pictures.noise(16, 20)
    np.savez(tmp_path / "dev.npz", x=x, label=np.zeros(16, int))
    options = "--scheme", "w8a16", "--eval", tmp_path / "dev.npz", "--json"
    fidelity = cli("quantize", source, *options, "--work-dir", tmp_path / "out").json["fidelity"]
    expected = pictures.error(
        pictures.run_paddle(tmp_path / "out/inference.json", x), model(paddle.to_tensor(x)).numpy()
    )
    assert fidelity["task"] == "output error"
    assert fidelity["relative_error"] == pytest.approx(expected, rel=0.01)


def test_a_file_that_appears_in_the_work_dir_meanwhile_is_not_replaced(refused, llama, tmp_path):
    def intrude(problem, grid):
        (tmp_path / "out").mkdir(exist_ok=True)
        (tmp_path / "out/config.json").write_text("mine")
        return problem.rounded(problem.weight, grid)

    with installed(offering("algorithms", pq.Algorithm("intrude", round=intrude))):
        options = "--algorithm", "intrude", "--calib-samples", 2, "--no-verify", "--overwrite"
        assert "did not write" in refused("quantize", llama, *options, "--work-dir", tmp_path / "out")
    assert tiny.snapshot(tmp_path / "out") == {"config.json": b"mine"}


def test_the_encoding_is_named_for_calibration_and_evaluation(cli, refused, llama, tmp_path):
    text = "Проверка качества."
    (tmp_path / "text.txt").write_bytes((text * 5).encode("koi8-r"))
    options = "--calib", tmp_path / "text.txt", "--eval", tmp_path / "text.txt", "--work-dir", tmp_path / "out"
    assert "Unknown encoding 'koi9'" in refused("quantize", llama, *options, "--encoding", "koi9")
    report = cli("quantize", llama, *options, "--encoding", "koi8-r", "--json").json
    assert report["calibration"]["tokens"] == 5 * len(text.encode())
    assert report["fidelity"]["examples"][0]["input"].startswith("Проверка")


@pytest.mark.parametrize("family", ["llama", "nezha"])
def test_sharing_the_memory_of_large_tensors_changes_nothing(cli, tmp_path, monkeypatch, family):
    command = "quantize", tiny.save(tiny.build(family), tmp_path / "source"), "--calib-samples", 4, "--eval-samples", 4
    copied = cli(*command, "--work-dir", tmp_path / "copied", "--json").json
    monkeypatch.setattr("paddle_quant_plugin.checkpoints.float_model._SHARED_BYTES", 0)
    shared = cli(*command, "--work-dir", tmp_path / "shared", "--json").json
    assert shared["fidelity"]["kl"] == pytest.approx(copied["fidelity"]["kl"], rel=0.1)
    assert shared["fidelity"]["examples"] == copied["fidelity"]["examples"]
