"""What release 1 stored still opens, and gives the same outputs."""

import shutil
from pathlib import Path

import numpy as np
import paddle
import paddlex
import pytest
import release_1
from release_1 import CLASSIFIER, read_json
from safetensors.numpy import load_file

import paddle_quant_plugin as pq

# CPUs differ in a float's last bits. Now and then that flips an activation's rounding, and so moves one sample by a
# whole step. A wrong scale moves every sample. So the typical sample has a tight limit, and the worst a loose one.
# They are limits for the native kernels: the portable ones round fewer activations.
TYPICAL_ERROR = 1e-3
WORST_ERROR = 0.1
# Weights that are solved again may round otherwise, and that moves every sample.
SOLVED_AGAIN_ERROR = 0.03


def assert_same_outputs(actual, expected, typical=TYPICAL_ERROR):
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors) < typical
    assert errors.max() < WORST_ERROR


def assert_same_logits(folder, stored_as=None, typical=TYPICAL_ERROR):
    stored = np.load(f"{stored_as or folder}.npz")
    actual = release_1.logits(release_1.load(folder), stored["input_ids"])
    assert_same_outputs(actual, stored["logits"], typical)


def assert_same_scores(predictor, outputs):
    stored = np.load(outputs)
    assert_same_outputs(release_1.class_scores(predictor, stored["images"]), stored["scores"])


def assert_same_page(pipeline, outputs):
    stored = np.load(outputs)
    page = release_1.read_page(pipeline)
    assert page["texts"] == stored["texts"].tolist()
    np.testing.assert_allclose(page["boxes"], stored["boxes"], atol=1)
    # The scores are close to 1, so a wrong scale shows in what they lack of it.
    np.testing.assert_allclose(1 - np.array(page["scores"]), 1 - stored["scores"], rtol=0.25)


DYNAMIC = ["static-scales", "float-head", "layer-by-layer", "encoder"]


@pytest.mark.parametrize("name", DYNAMIC)
def test_a_dynamic_model(root, name):
    assert_same_logits(f"results/{name}")


@pytest.mark.parametrize("name", ["static-scales", "float-head"])
def test_decoding_from_its_int8_cache(root, name):
    stored = np.load(f"results/{name}.npz")
    actual = release_1.decoded_logits(release_1.load(f"results/{name}"), stored["input_ids"])
    assert_same_outputs(actual, stored["decoded_logits"])


@pytest.mark.parametrize("name", DYNAMIC)
def test_saving_it_again_keeps_every_tensor(root, name):
    def tensors(folder):
        return {key: value for path in Path(folder).glob("*.safetensors") for key, value in load_file(path).items()}

    release_1.load(f"results/{name}").save_pretrained("saved")
    saved = tensors("saved")
    for key, released in tensors(f"results/{name}").items():
        np.testing.assert_array_equal(saved[key], released, err_msg=key)
    assert_same_logits("saved", stored_as=f"results/{name}")


@pytest.mark.parametrize("name", ["onnx", "weight-only"])
def test_a_static_model_picks_its_engine(root, name):
    assert_same_scores(paddlex.create_model(CLASSIFIER, f"results/{name}"), f"results/{name}.npz")


def test_a_pipeline(root):
    assert_same_page(paddlex.create_pipeline("results/pipeline/pipeline.yaml"), "results/pipeline.npz")


@pytest.mark.parametrize("name", [*DYNAMIC, "onnx", "weight-only", "pipeline/TextRecognition"])
def test_inspect_shows_what_the_manifest_holds(cli, root, name):
    manifest = read_json(f"results/{name}/quantization.json")
    shown = cli("inspect", f"results/{name}", "--json").json
    bits = {layer: spec.get("format", spec)["bits"] for layer, spec in manifest["layers"].items()}
    assert {layer: entry["bits"] for layer, entry in shown["per_layer"].items()} == bits
    assert shown["float_layers"] == manifest["float_layers"]
    assert {field: shown["recipe"][field] for field in manifest["recipe"]} == manifest["recipe"]


def test_eval_knows_a_moved_float_model_and_repeats_the_report(cli, root):
    shutil.move("sources/lcnet", "moved")
    released = read_json("results/weight-only/report.json")
    repeated = cli("eval", "results/weight-only", "--reference", "moved", "--eval", "data/dev.npz", "--json").json
    assert repeated["size"]["bytes"] == released["size"]["bytes"]
    assert repeated["fidelity"]["relative_error"] == pytest.approx(released["fidelity"]["relative_error"], rel=0.01)


@pytest.mark.parametrize(
    ("name", "source", "gone"),
    [
        ("encoder", "sources/ernie --algorithm rtn", "*-of-*.safetensors"),
        ("onnx", "sources/lcnet --scheme w16", "*.onnx"),
        ("pipeline", "sources/ocr.yaml --scheme w16", "*.onnx"),
    ],
)
def test_overwrite_replaces_its_files_and_no_others(cli, root, name, source, gone):
    folder = root / "results" / name
    (folder / "mine.md").write_text("Mine.")
    assert list(folder.rglob(gone))
    cli("quantize", *source.split(), "--no-verify", "--overwrite", "--work-dir", folder)
    assert not list(folder.rglob(gone))
    assert (folder / "mine.md").read_text() == "Mine."


@pytest.mark.parametrize("name", release_1.CACHED_MODELS)
def test_a_cached_model_opens_by_its_path_and_is_not_served_again(root, name):
    old = root / "cache" / read_json("cached/keys.json")[name]
    assert_same_scores(paddlex.create_model(CLASSIFIER, str(old)), f"cached/{name}.npz")
    assert paddlex.create_model(CLASSIFIER, "sources/lcnet", quantize=release_1.CACHED_MODELS[name]).model_dir != old


def test_a_cached_pipeline_opens_by_its_path(root):
    config = root / "cache" / release_1.pipeline_key(root) / "pipeline.yaml"
    assert_same_page(paddlex.create_pipeline(str(config)), "cached/pipeline.npz")


def test_a_run_that_the_release_left_unfinished_starts_afresh(cli, root):
    cli(*release_1.INTERRUPTED_QUANTIZE.split())
    assert "Resumed" not in Path("interrupted/quantize/quantize.log").read_text()
    assert_same_logits("interrupted/quantize", typical=SOLVED_AGAIN_ERROR)
    assert not Path("interrupted/.quantize.paddle-quant-partial").exists()


def test_the_state_dict_of_prepare_qat_loads_and_converts(root):
    stored = np.load("results/qat-state.npz")
    student = pq.prepare_qat(release_1.small_cnn(), distill=True)
    student.set_state_dict(load_file("results/qat-state.safetensors"))
    actual = pq.convert(student)(paddle.to_tensor(stored["images"]))
    assert_same_outputs(actual.numpy(), stored["logits"])
