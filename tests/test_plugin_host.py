"""A plugin adds a library of models, by public names alone."""

import json
from pathlib import Path

import numpy as np
import paddle
import pytest
import tiny
from plugged import example_plugin, installed, offering
from safetensors.numpy import save_file

import paddle_quant_plugin as pq


class Speech(pq.Host):
    """Its models are a convolution, a norm and an MLP over spectrograms. Its data is a NumPy file of those."""

    name = "speech"
    companions = ("speech.json", "*.vocab")

    def claims(self, location: pq.Location) -> bool:
        return Path(location.model, "speech.json").is_file()

    def build(self, folder: Path) -> paddle.nn.Layer:
        width = json.loads((folder / "speech.json").read_text())["width"]
        nn = paddle.nn
        front = nn.Conv2D(1, 4, 3), nn.BatchNorm2D(4), nn.Flatten()
        return nn.Sequential(*front, nn.Linear(4 * 6 * 6, width), nn.GELU(), nn.Linear(width, 48))

    def read_batches(self, path: str) -> list[np.ndarray]:
        return list(np.load(path))


def spectrograms(seed):
    return np.random.default_rng(seed).standard_normal((8, 16, 1, 8, 8), np.float32)


@pytest.fixture
def speech(tmp_path, monkeypatch):
    """The float model, which also lies in the folder `float`."""
    monkeypatch.chdir(tmp_path)
    folder = Path("float")
    folder.mkdir()
    (folder / "speech.json").write_text('{"width": 256}')
    (folder / "phones.vocab").write_text("a\nb\n")
    (folder / "notes.txt").write_text("private")
    paddle.seed(0)
    model = Speech().build(folder)
    model(paddle.to_tensor(3 * spectrograms(0)[0] + 1))  # gives the norm statistics of its own
    model.eval()
    save_file({name: tensor.numpy() for name, tensor in model.state_dict().items()}, folder / "weights.safetensors")
    np.save("calib.npy", spectrograms(1))
    np.save("dev.npy", spectrograms(2))
    with installed(offering("hosts", Speech())):
        yield model


def test_its_model_goes_through_every_command(cli, speech):
    report = cli("quantize", "float", "--calib", "calib.npy", "--eval", "dev.npy", "--work-dir", "int8", "--json").json
    assert report["recipe"]["algorithm"] != "rtn" and list(report["per_layer"]) == ["3", "5"]
    assert report["size"]["ratio"] < 0.3
    assert {"speech.json", "phones.vocab"} <= {path.name for path in Path("int8").iterdir()}
    assert not Path("int8/notes.txt").exists()

    batches = paddle.to_tensor(np.concatenate(spectrograms(2)))
    error = tiny.error(pq.load("int8")(batches).numpy(), speech(batches).numpy())
    assert 1e-4 < error < 0.03
    assert report["fidelity"]["relative_error"] == pytest.approx(error, rel=0.01)

    again = cli("eval", "int8", "--eval", "dev.npy", "--json").json
    assert again["fidelity"]["relative_error"] == pytest.approx(error, rel=0.01)
    assert cli("inspect", "int8", "--json").json["layers"] == {"int8, per channel": 2}
    exported = cli("export", "int8", "--format", "onnx", "--eval", "dev.npy", "--json").json
    assert exported["fidelity"]["relative_error"] < 0.03


def test_the_report_counts_samples_and_not_batches(cli, speech):
    report = cli("quantize", "float", "--calib", "calib.npy", "--eval", "dev.npy", "--work-dir", "a", "--json").json
    assert report["calibration"]["samples"] == report["fidelity"]["samples"] == 8 * 16
    assert report["speed"]["batch_size"] == 16 and not report["verdict"].get("doubts")
    other = cli("quantize", "float", "--calib", "dev.npy", "--no-verify", "--work-dir", "b", "--json").json
    assert other["calibration"]["fingerprint"] != report["calibration"]["fingerprint"]


def test_data_that_its_host_cannot_read_is_bad_input(refused, speech):
    assert "speech cannot read missing.npy" in refused("quantize", "float", "--calib", "missing.npy")


def test_without_data_it_is_rounded_to_nearest(cli, speech):
    report = cli("quantize", "float", "--work-dir", "int8", "--json").json
    assert report["recipe"]["algorithm"] == "rtn" and report["verdict"]["loss"] == "unknown"


def test_weights_that_do_not_fit_are_refused(refused, speech):
    Path("float/speech.json").write_text('{"width": 128}')
    assert "3.weight has shape [144, 256]" in refused("quantize", "float")


def test_a_result_without_its_plugin_is_not_misread(cli, refused, speech):
    cli("quantize", "float", "--work-dir", "int8")
    with installed():
        assert "is a model of speech. Install the plugin" in refused("inspect", "int8")


def test_the_example_plugins_host(cli, tmp_path):
    (tmp_path / "mlp").mkdir()
    (tmp_path / "mlp/mlp.json").write_text("[64, 128, 16]")
    model = paddle.nn.Sequential(paddle.nn.Linear(64, 128), paddle.nn.ReLU(), paddle.nn.Linear(128, 16))
    paddle.save(model.state_dict(), str(tmp_path / "mlp/model.pdparams"))
    rows = np.random.default_rng(0).standard_normal((256, 64), np.float32)
    np.save(tmp_path / "rows.npy", rows)
    with installed(example_plugin()):
        cli("quantize", tmp_path / "mlp", "--calib", tmp_path / "rows.npy", "--work-dir", tmp_path / "int8")
        quantized = pq.load(tmp_path / "int8")
    assert 1e-4 < tiny.error(*(each(paddle.to_tensor(rows)).numpy() for each in (quantized, model))) < 0.03
