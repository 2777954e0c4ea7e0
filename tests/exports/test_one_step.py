"""`quantize --export-to`."""

import pictures
import pytest
import tiny

QUICK = ["--algorithm", "rtn", "--calib-samples", 8, "--eval-samples", 2, "--eval-seqlen", 32]


@pytest.mark.parametrize(
    ("family", "format", "file", "chosen"),
    [
        ("ernie", "paddle-int8", "inference.pdmodel", {"scheme": "w8a8", "static_activations": True}),
        ("llama", "awq", "model.safetensors", {"scheme": "w4a16"}),
        ("llama", "gguf", "model.gguf", {"scheme": "w8a8", "group_size": 32}),
    ],
)
def test_it_chooses_the_options_and_writes_both_folders(cli, tmp_path, family, format, file, chosen):
    source = tiny.save(tiny.build(family, intermediate_size=128), tmp_path / "source")
    printed = cli("quantize", source, "--export-to", format, *QUICK, "--work-dir", tmp_path / "out").out
    assert tiny.manifest(tmp_path / "out")["recipe"].items() >= chosen.items()
    assert (tmp_path / f"out-{format}" / file).exists() and f"Wrote {tmp_path}/out-{format}" in printed


def test_the_users_own_option_wins(cli, tmp_path):
    source = tiny.save(tiny.build("llama", intermediate_size=128), tmp_path / "source")
    options = ["--scheme", "w4a16", "--group-size", 64, "--export-to", "gguf", "--json"]
    report = cli("quantize", source, *options, *QUICK, "--work-dir", tmp_path / "out").json
    assert report["recipe"]["group_size"] == 64 and report["export"]["layers"]["Q4_0"] == 14


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llama", ["--export-to", "onnx"], "gguf"),
        ("ernie", ["--export-to", "gguf"], "ErnieForSequenceClassification"),
        ("llama", ["--export-to", "gguf", "--rotate"], "rotated"),
        ("llama", ["--export-to", "gguf"], "--exclude down_proj"),
        ("qwen2", ["--export-to", "gguf", "--scheme", "w4a16", "--group-size", 48], "--group-size 32"),
        ("ernie", ["--export-to", "paddle-int8", "--scheme", "w4a16", "--group-size", 32], "--scheme w8a8"),
        ("llama", ["--export-to", "guff"], "Did you mean gguf"),
    ],
)
def test_a_model_that_the_format_cannot_hold_is_refused_before_any_work(refused, tmp_path, family, options, cause):
    source = tiny.save(tiny.build(family), tmp_path / "source")
    assert cause in refused("quantize", source, *options, "--work-dir", tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_an_inference_model_needs_no_export(refused, tmp_path):
    source = pictures.save(pictures.cnn(), tmp_path / "source")
    assert "needs no export" in refused("quantize", source, "--export-to", "onnx", "--work-dir", tmp_path / "out")


def test_a_folder_in_the_exports_way_is_found_first_and_kept(refused, llama, tmp_path):
    (tmp_path / "out-gguf").mkdir()
    (tmp_path / "out-gguf/notes.txt").write_text("mine")
    assert "out-gguf" in refused("quantize", llama, "--export-to", "gguf", "--work-dir", tmp_path / "out")
    assert not (tmp_path / "out").exists() and (tmp_path / "out-gguf/notes.txt").read_text() == "mine"


def test_the_result_is_kept_if_only_its_export_fails(refused, tmp_path):
    source = tiny.save(tiny.build("qwen2", intermediate_size=128, hidden_act="relu"), tmp_path / "source")
    message = refused("quantize", source, "--export-to", "gguf", *QUICK, "--work-dir", tmp_path / "out")
    assert "was written, but not its export" in message and "relu activation" in message
    assert (tmp_path / "out/quantization.json").exists() and not (tmp_path / "out-gguf").exists()
