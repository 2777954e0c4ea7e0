"""Through the real PaddleX."""

import json
import os
import subprocess
import sys
from pathlib import Path

import paddle
import paddlex
import pictures
import pytest
import tiny_ocr
import yaml
from paddle import nn
from pictures import CLASSIFIER
from PIL import Image

from paddle_quant_plugin import QuantizationError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_QUANT_CACHE", str(tmp_path / "cache"))
    return lambda: sorted(path for path in (tmp_path / "cache").glob("[!.]*") if path.is_dir())


@pytest.fixture
def classifier(tmp_path):
    return pictures.colour_classifier(tmp_path / "classifier")


def classes(model, images):
    return [int(each["class_ids"][0]) for each in model.predict(str(images))]


def test_the_script_writes_a_folder_that_picks_its_engine_and_also_runs_without_us(classifier, tmp_path):
    images, script = pictures.write_images(tmp_path / "images", 8), Path(sys.executable).with_name("paddlex")
    result = subprocess.run(
        [script, "quantize", classifier, "--calib", images, "--work-dir", "out"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "Engine: onnxruntime" in result.stdout, result.stderr
    assert classes(paddlex.create_model(CLASSIFIER, str(tmp_path / "out")), images) == [0, 0, 1, 1, 2, 2, 3, 3]
    model = f"paddlex.create_model({CLASSIFIER!r}, 'out', engine='onnxruntime')"
    code = f"import paddlex; print(*next({model}.predict('images/007.png'))['class_ids'])"
    stock = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env=os.environ | {"PADDLE_QUANT_DISABLE": "1"},
        capture_output=True,
        text=True,
    )
    assert stock.stdout.split()[-1:] == ["[3]"], stock.stderr


def test_results_are_cached_by_content_and_recipe(classifier, cache, tmp_path):
    images = pictures.write_images(tmp_path / "images", 8)

    def folder(scheme):
        model = paddlex.create_model(CLASSIFIER, str(classifier), quantize=scheme)
        assert classes(model, images) == [0, 0, 1, 1, 2, 2, 3, 3]
        return model.model_dir

    first = folder("w8")
    written = (first / "inference.pdiparams").stat()
    assert written.st_size < 0.5 * (classifier / "inference.pdiparams").stat().st_size
    assert (
        folder({"scheme": "w8a16"}) == first
        and (first / "inference.pdiparams").stat().st_mtime_ns == written.st_mtime_ns
    )
    (first / "inference.pdiparams").write_bytes(b"damaged")
    assert folder("w8") == first and folder("w16") != first
    pictures.colour_classifier(classifier, width=24)
    assert folder("w8") != first and len(cache()) == 3


def test_concurrent_processes_build_one_result(classifier, cache):
    code = f"import paddlex; print(paddlex.create_model({CLASSIFIER!r}, {str(classifier)!r}, quantize='w8').model_dir)"
    processes = [
        subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        for _ in range(2)
    ]
    outputs = [each.communicate()[0] for each in processes]
    assert [each.split()[-1] for each in outputs] == [str(*cache())] * 2, outputs
    assert sum("Quantizing to w8" in each for each in outputs) == 1


@pytest.fixture
def ocr(tmp_path):
    return tiny_ocr.write(tmp_path)


def written(config, tmp_path):
    (tmp_path / "ocr.yaml").write_text(yaml.safe_dump(config))
    return str(tmp_path / "ocr.yaml")


def read(pipeline, tmp_path):
    """The page's text, and the kind of file that each model runs from."""
    models = pipeline.text_det_model, pipeline.text_rec_model
    kinds = [
        json.loads(x.read_text())["recipe"]["scheme"]
        if (x := each.model_dir / "quantization.json").exists()
        else "float"
        for each in models
    ]
    return next(pipeline.predict(str(tmp_path / "pages/0.png")))["rec_texts"], kinds


def test_quantize_on_a_module_on_the_pipeline_and_as_an_argument(ocr, tmp_path):
    text = ["r", "g", "b"]
    assert read(paddlex.create_pipeline(config=ocr, quantize="w16"), tmp_path) == (text, ["w16", "w16"])
    ocr["engine_config"] = {"run_mode": "paddle"}
    assert read(paddlex.create_pipeline(config=ocr), tmp_path) == (text, ["float", "float"])
    ocr["SubModules"]["TextRecognition"]["quantize"] = "w8"
    assert read(paddlex.create_pipeline(written(ocr, tmp_path)), tmp_path) == (text, ["float", "w8a16"])
    ocr["quantize"] = {"scheme": "w8a8", "calib": "pages"}
    assert read(paddlex.create_pipeline(written(ocr, tmp_path)), tmp_path) == (text, ["w8a8", "w8a16"])
    ocr["quantize"], ocr["SubModules"]["TextRecognition"]["quantize"] = "w8", False
    assert read(paddlex.create_pipeline(written(ocr, tmp_path)), tmp_path) == (text, ["w8a16", "float"])


def test_the_verb_calibrates_each_stage_on_what_reaches_it_and_writes_a_ready_config(cli, ocr, tmp_path):
    command = "quantize", written(ocr, tmp_path), "--work-dir", tmp_path / "out"
    cli(*command, "--scheme", "w8")
    report = cli(*command, "--calib", tmp_path / "pages", "--overwrite", "--json").json
    assert [stage["calibration"]["samples"] for stage in report["stages"].values()] == [6, 18]
    assert (report["fidelity"]["task"], report["fidelity"]["agreement"]) == ("page reading", 1)
    assert not list((tmp_path / "out").rglob("*.pdiparams"))
    assert read(paddlex.create_pipeline(str(tmp_path / "out/pipeline.yaml")), tmp_path) == (
        ["r", "g", "b"],
        ["w8a8"] * 2,
    )


@pytest.mark.parametrize(
    "entry",
    [
        {"quantize": "w9"},
        {"quantize": True},
        {"quantize": ""},
        {"quantize": {"sheme": "w8"}},
        {"quantise": "w8"},
        {"quantize": "w4a16"},
    ],
)
@pytest.mark.parametrize("on_module", [True, False])
def test_a_mistake_is_never_a_float_run(ocr, entry, on_module):
    (ocr["SubModules"]["TextRecognition"] if on_module else ocr).update(entry)
    with pytest.raises(QuantizationError):
        paddlex.create_pipeline(config=ocr)


def test_its_own_from_pretrained_takes_quantize(tmp_path):
    from paddlex.inference.models.doc_vlm.modeling.qwen2 import Qwen2Config, Qwen2Model

    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    config = Qwen2Config(**sizes, num_attention_heads=4, num_key_value_heads=4, dtype="float32")
    paddle.save(pictures.randomized(Qwen2Model(config)).state_dict(), str(tmp_path / "model_state.pdparams"))
    exact, small = (
        Qwen2Model.from_pretrained(str(tmp_path), config=config, **each) for each in ({}, {"quantize": "w8a8"})
    )
    exact.eval()
    ids = paddle.arange(12)[None]
    assert not any(isinstance(layer, nn.Linear) for layer in small.sublayers())
    assert 0 < pictures.error(small(ids)[0].numpy(), exact(ids)[0].numpy()) < 0.05


NEVER_PADDLENLP = """
import sys
import paddlex
import paddle
from paddlex.inference.models.doc_vlm.modeling.qwen2 import Qwen2Config, Qwen2Model
from paddle_quant_plugin.cli.app import main

classifier, images, pipeline = sys.argv[1:]
for command in (
    ["quantize", classifier, "--calib", images, "--work-dir", "static"],
    ["eval", "static", "--eval", images],
    ["inspect", "static"],
    ["quantize", pipeline, "--scheme", "w8a16", "--no-verify", "--work-dir", "pipeline"],
):
    try:
        main(command)
    except SystemExit as ended:
        assert not ended.code, command

config = Qwen2Config(
    vocab_size=64, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=4, dtype="float32",
)
paddle.save(Qwen2Model(config).state_dict(), "model_state.pdparams")
ids = paddle.arange(48).reshape([4, 12])
model = Qwen2Model.from_pretrained(".", config=config, quantize={"scheme": "w4a16", "calib": [ids]})
assert model.layers[1].mlp.down_proj.spec.format.bits == 4 and model(ids)[0].shape == [4, 12, 64]
print("imported:", [name for name in sys.modules if name.partition(".")[0] == "paddlenlp"])
"""


def test_neither_its_static_nor_its_dynamic_models_import_paddlenlp(classifier, ocr, tmp_path):
    arguments = classifier, pictures.write_images(tmp_path / "images", 8), written(ocr, tmp_path)
    result = subprocess.run(
        [sys.executable, "-c", NEVER_PADDLENLP, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert "imported: []" in result.stdout


def test_the_cache_sees_a_change_in_any_file_of_the_source(classifier):
    def folder():
        return paddlex.create_model(CLASSIFIER, str(classifier), quantize="w8").model_dir

    (classifier / "label_list.txt").write_text("old")
    first = folder()
    (classifier / "label_list.txt").write_text("new")
    assert (folder() / "label_list.txt").read_text() == "new" and (first / "label_list.txt").read_text() == "old"
    (folder() / "label_list.txt").write_text("damaged")
    assert (folder() / "label_list.txt").read_text() == "new"


def test_blank_pages_measure_nothing(cli, refused, ocr, tmp_path):
    (tmp_path / "blank").mkdir()
    for number in range(2):
        Image.new("RGB", (96 + 32 * number, 96), "white").save(tmp_path / f"blank/{number}.png")
    detector = ocr["SubModules"]["TextDetection"]["model_dir"]
    for number, model in enumerate([detector, written(ocr, tmp_path)]):
        command = "quantize", model, "--calib", tmp_path / "pages", "--eval", tmp_path / "blank"
        result = cli(*command, "--work-dir", tmp_path / f"out{number}")
        assert "Nothing was measured" in result.out and "100" not in result.out.partition("Scheme")[0]
        assert not json.loads((tmp_path / f"out{number}/report.json").read_text()).get("fidelity")
        assert "Nothing was measured" in refused(*command, "--max-drop", 1, "--work-dir", tmp_path / "budget")


def test_given_flags_win_over_a_pipelines_key_and_defaults_do_not(cli, ocr, tmp_path):
    ocr["quantize"] = {"scheme": "w16", "calib": "pages", "calib_samples": 3}
    command = "quantize", written(ocr, tmp_path), "--overwrite", "--no-verify", "--work-dir", tmp_path / "out", "--json"
    for flags, scheme in ((["--scheme", "w8a8"], "w8a8"), (["--seed", 1], "w16"), (["--w-bits", 8], "w8a16")):
        recipe = cli(*command, *flags).json["recipe"]
        assert (recipe["scheme"], recipe["calib_samples"]) == (scheme, 3)


@pytest.mark.parametrize("lines", ["quantize: w8\nquantize: w16\n", "quantize:\n  exclude: [a]\n  exclude: [b]\n"])
def test_a_repeated_key_in_a_pipelines_recipe(ocr, tmp_path, lines):
    path = Path(written(ocr, tmp_path))
    path.write_text(path.read_text() + lines)
    with pytest.raises(QuantizationError, match="a second time"):
        paddlex.create_pipeline(str(path))
