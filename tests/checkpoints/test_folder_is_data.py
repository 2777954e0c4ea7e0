"""Opening or quantizing a model folder runs none of its code, reads nothing outside it, and ends."""

import json
import os
import pickle
import shutil

import numpy as np
import onnx
import paddlenlp.transformers as zoo
import paddlex
import pictures
import pytest
import tiny
import tiny_ocr
import tiny_tasks
import yaml

import paddle_quant_plugin as pq
from paddle_quant_plugin.graphs.conversion import convert_to_onnx
from paddle_quant_plugin.graphs.files import find_graph

QUICK = ("--scheme", "w8a16", "--algorithm", "rtn", "--no-verify")


@pytest.fixture
def classifier(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_QUANT_CACHE", str(tmp_path / "cache"))
    return pictures.colour_classifier(tmp_path / "classifier")


def set_scale(folder, scale):
    config = yaml.safe_load((folder / "inference.yml").read_text())
    config["PreProcess"]["transform_ops"][2]["NormalizeImage"] = {"scale": scale}
    (folder / "inference.yml").write_text(yaml.safe_dump(config))


@pytest.mark.parametrize("scale", ["open({marker!r}, 'w') and 1", "9**9**9"])
def test_only_arithmetic_reaches_paddlexs_eval(cli, refused, tmp_path, scale):
    tiny_ocr.write(tmp_path)
    command = "quantize", tmp_path / "det", "--calib", tmp_path / "pages", "--work-dir"
    set_scale(tmp_path / "det", "1./255.")
    assert cli(*command, tmp_path / "out", "--json").json["fidelity"]["agreement"] == 1

    for folder in ("det", "out"):
        set_scale(tmp_path / folder, scale.format(marker=str(tmp_path / "ran")))
    assert "no arithmetic" in refused(*command, tmp_path / "no")
    for folder, quantize in (("det", "w8a16"), ("out", None)):
        with pytest.raises(pq.QuantizationError, match="no arithmetic"):
            paddlex.create_model("PP-OCRv4_mobile_det", str(tmp_path / folder), quantize=quantize)
    assert not (tmp_path / "ran").exists()


ALIASES = "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("lines", "cause"),
    [(f"a0: &a0 x\n{ALIASES}", "expands to over"), ("a: !!python/object/apply:os.getpid []", "Python object")],
)
def test_a_config_is_plain_yaml(refused, classifier, tmp_path, lines, cause):
    (classifier / "inference.yml").write_text((classifier / "inference.yml").read_text() + lines)
    assert cause in refused("quantize", classifier, *QUICK, "--work-dir", tmp_path / "out")


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_time_series_scaler_runs_no_code(classifier, tmp_path):
    config = {"Global": {"model_name": "DLinear"}, "scale": True, "size": {}, "info_params": {}, "input_data": {}}
    (classifier / "inference.yml").write_text(yaml.safe_dump(config))
    (classifier / "scaler.pkl").write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran")))
    with pytest.raises(pq.QuantizationError, match=r"asks to run \w+\.mkdir"):
        paddlex.create_model("DLinear", str(classifier), quantize="w8a16")
    assert not (tmp_path / "ran").exists()


def test_a_link_out_of_the_folder_is_not_followed(cli, refused, llama, tmp_path):
    (tmp_path / "key").write_text("private")
    (llama / "README.md").symlink_to(tmp_path / "key")
    cli("quantize", llama, *QUICK, "--work-dir", tmp_path / "out")
    assert not (tmp_path / "out/README.md").exists()
    (llama / "merges.txt").symlink_to(tmp_path / "key")
    assert "leads out of the model's folder" in refused("quantize", llama, *QUICK, "--work-dir", tmp_path / "no")


def test_the_links_of_a_hubs_cache_are_followed(cli, llama, tmp_path):
    repository = tmp_path / "hub/models--someone--llama"
    shutil.copytree(llama, repository / "blobs")
    (snapshot := repository / "snapshots/0123").mkdir(parents=True)
    for path in llama.iterdir():
        (snapshot / path.name).symlink_to(f"../../blobs/{path.name}")
    cli("quantize", snapshot, *QUICK, "--work-dir", tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (llama / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "model.safetensors"])
def test_a_pipe_is_not_opened(refused, llama, tmp_path, name):
    (llama / name).unlink()
    os.mkfifo(llama / name)
    assert str(llama) in refused("quantize", llama, *QUICK, "--work-dir", tmp_path / "out")


def test_an_onnx_files_weights_must_lie_in_its_folder(refused, classifier, tmp_path):
    (folder := tmp_path / "graph").mkdir()
    model = onnx.load(convert_to_onnx(find_graph(classifier), tmp_path))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights", convert_attribute=True)
    (folder / "weights").symlink_to((folder / "weights").rename(tmp_path / "outside"))
    assert "leads out of the model's folder" in refused("quantize", folder, *QUICK, "--work-dir", tmp_path / "out")


def test_a_program_may_not_touch_files(refused, classifier, tmp_path):
    program = classifier / "inference.json"
    program.write_text(program.read_text().replace('"1.relu"', '"1.save_combine"', 1))
    assert "save_combine, which reaches outside" in refused(
        "quantize", classifier, *QUICK, "--work-dir", tmp_path / "o"
    )


def test_a_tokenizers_config_names_no_file_outside(cli, tmp_path):
    source = tiny_tasks.save(zoo.ErnieForSequenceClassification, tmp_path / "source")
    expected = zoo.AutoTokenizer.from_pretrained(str(source))("北京")["input_ids"]
    (tmp_path / "other.txt").write_text("[UNK]\n[CLS]\n[SEP]\n")
    tiny.edit_json(source / "tokenizer_config.json", vocab_file=str(tmp_path / "other.txt"))
    cli("quantize", source, *QUICK, "--work-dir", tmp_path / "out")
    assert zoo.AutoTokenizer.from_pretrained(str(tmp_path / "out"))("北京")["input_ids"] == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "needs over 5 seconds"),
        ("{{ 'a' * 10**10 }}", "needs over 5 seconds or 1 GB"),
        ("{{ 1 // 0 }}", "rejects these messages"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "rejects these messages"),
    ],
)
def test_a_chat_template_cannot_hang_or_crash(refused, llama, tmp_path, template, cause):
    tiny.edit_json(llama / "tokenizer_config.json", chat_template=template)
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Hello there"}]}))
    assert cause in refused("quantize", llama, "--calib", tmp_path / "chat.jsonl", "--work-dir", tmp_path / "out")


def test_an_absurd_config_is_refused_before_it_is_built(refused, llama, tmp_path):
    tiny.edit_json(llama / "config.json", num_hidden_layers=10**9)
    assert "the limit is 4,096" in refused("quantize", llama, *QUICK, "--work-dir", tmp_path / "out")


def test_a_module_in_the_current_folder_is_not_imported_by_a_helper_process(cli, classifier, tmp_path, monkeypatch):
    for module in ("paddle2onnx", "jinja2", "json"):
        (classifier / f"{module}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    program = classifier / "inference.json"
    program.write_text(program.read_text() + " ")  # so that no other test has converted it
    np.savez(tmp_path / "calib.npz", x=pictures.noise(4, 3, 32, 32))
    monkeypatch.chdir(classifier)
    cli("quantize", ".", "--calib", tmp_path / "calib.npz", "--no-verify", "--work-dir", tmp_path / "out")
    assert not (tmp_path / "ran").exists()
