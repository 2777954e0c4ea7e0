"""A stored result is the one that was written, or its loader says that it is not."""

import errno
import json
import logging
import shutil
import tempfile
from collections import namedtuple

import paddlenlp.transformers as zoo
import pictures
import pytest
import tiny
import xxhash

import paddle_quant_plugin as pq
from paddle_quant_plugin.runtime.staging import Staging
from paddle_quant_plugin.workflows import sequence

QUICK = ("--algorithm", "rtn", "--no-verify")


@pytest.fixture
def result(cli, llama, tmp_path):
    cli("quantize", llama, *QUICK, "--work-dir", tmp_path / "out")
    return tmp_path / "out"


def load(folder):
    return zoo.AutoModelForCausalLM.from_pretrained(str(folder))


def flip_a_bit(path, place=-5):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def test_every_file_but_the_reports_has_its_checksum(result):
    checksums = tiny.manifest(result)["checksums"]
    del checksums["quantization.json"]
    names = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    assert checksums == {name: xxhash.xxh3_128_hexdigest((result / name).read_bytes()) for name in names}


def test_one_wrong_bit_in_any_shard(refused, tmp_path):
    pq.quantize(tiny.build("llama")).save_pretrained(tmp_path / "out", max_shard_size="30KB")
    shards = sorted((tmp_path / "out").glob("*.safetensors"))
    assert len(shards) > 2
    for shard in shards:
        flip_a_bit(shard)
        with pytest.raises(pq.QuantizationError, match=f"{shard.name} is damaged"):
            load(tmp_path / "out")
        flip_a_bit(shard)
    flip_a_bit(shards[0])
    for verb in (["inspect"], ["export", "--format", "compressed-tensors", "--work-dir", tmp_path / "x"]):
        assert "checksum" in refused(verb[0], tmp_path / "out", *verb[1:])


def test_a_changed_meaning_is_refused(result):
    original = (result / "config.json").read_text()
    tiny.edit_json(result / "config.json", rope_theta=10001.0)
    with pytest.raises(pq.QuantizationError, match="rope_theta set to 10000"):
        load(result)
    (result / "config.json").write_text(original)

    layers = tiny.manifest(result)["layers"]
    layers["llama.layers.0.mlp.up_proj"]["activations"] = "int16"
    tiny.edit_json(result / "quantization.json", layers=layers)
    with pytest.raises(pq.QuantizationError, match=r"quantization\.json is damaged"):
        load(result)


def test_what_users_edit_on_purpose_loads_with_a_warning(result, caplog):
    expected = tiny.output(load(result))
    tiny.edit_json(result / "config.json", max_position_embeddings=1024, eos_token_id=5)
    tiny.edit_json(result / "tokenizer_config.json", padding_side="left")
    tiny.edit_json(result / "quantization.json", source={})
    (result / "report.html").unlink()
    with caplog.at_level(logging.WARNING):
        assert (tiny.output(load(result)) == expected).all()
    assert "/config.json has changed" in caplog.text and "tokenizer_config.json has changed" in caplog.text


def test_a_loaded_result_saves_and_loads_again_in_silence(result, tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "paddle_quant_plugin"):
        load(result).save_pretrained(tmp_path / "again", max_shard_size="30KB")
        assert (tiny.output(load(tmp_path / "again")) == tiny.output(load(result))).all()
    assert "has changed" not in caplog.text


@pytest.mark.parametrize("scheme", ["w8a16", "w8a8"])
def test_a_static_result_cut_in_half(cli, refused, tmp_path, scheme):
    import paddlex

    source = pictures.colour_classifier(tmp_path / "source")
    images = pictures.write_images(tmp_path / "images", 8)
    cli("quantize", source, "--scheme", scheme, "--calib", images, "--no-verify", "--work-dir", tmp_path / "out")
    weights = tmp_path / "out" / ("inference.onnx" if scheme == "w8a8" else "inference.pdiparams")
    whole = weights.read_bytes()
    weights.write_bytes(whole[: len(whole) // 2])
    assert f"{weights.name} is damaged" in refused("inspect", tmp_path / "out")
    assert f"{weights.name} is damaged" in refused("eval", tmp_path / "out", "--eval", images)
    with pytest.raises(pq.QuantizationError, match="checksum"):
        paddlex.create_model(pictures.CLASSIFIER, str(tmp_path / "out"))

    weights.write_bytes(whole)
    for name in ("inference.json", "inference.pdiparams"):  # a float model is exported over it
        shutil.copy(source / name, tmp_path / "out")
    assert "inference." in refused("inspect", tmp_path / "out")


def test_a_float_model_saved_over_a_result(result):
    new = tiny.build("llama", seed=3)
    new.save_pretrained(str(result))
    with pytest.raises(pq.QuantizationError, match=r"two models: a float one \(model_state.pdparams\)"):
        load(result)
    new.save_pretrained(str(result), safe_serialization=True)  # this one replaces our weights
    assert tiny.error(tiny.output(load(result)), tiny.output(new)) < 1e-5


@pytest.mark.parametrize("content", [{"note": "mine"}, {"files": ["config.json"], "format_version": 1}, [1]])
def test_a_quantization_json_of_the_users_own(cli, refused, llama, tmp_path, content):
    static = pictures.save(pictures.cnn(), tmp_path / "static")
    for folder in (llama, static):
        (folder / "quantization.json").write_text(json.dumps(content))
    assert tiny.error(tiny.output(load(llama)), tiny.output(tiny.build("llama"))) < 1e-5
    cli("quantize", llama, *QUICK, "--work-dir", tmp_path / "out")
    cli("quantize", static, "--scheme", "w8a16", "--no-verify", "--work-dir", tmp_path / "static-out")

    before = tiny.snapshot(llama)
    assert "did not write" in refused("quantize", static, "--scheme", "w8a16", "--work-dir", llama, "--overwrite")
    assert tiny.snapshot(llama) == before


def test_a_run_that_finishes_second_does_not_replace_the_first(cli, refused, llama, tmp_path, monkeypatch):

    choose_data = sequence.choose_data

    def finishing_another_run(*arguments):
        with Staging(tmp_path / "out", overwrite=False).publishing() as folder:
            (folder / "first").write_text("kept")
        return choose_data(*arguments)

    monkeypatch.setattr(sequence, "choose_data", finishing_another_run)
    assert "--overwrite" in refused("quantize", llama, *QUICK, "--work-dir", tmp_path / "out")
    assert (tmp_path / "out/first").read_text() == "kept"


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), pq.QuantizationError("paddle2onnx failed")])
def test_a_full_temporary_folder_is_named(refused, tmp_path, monkeypatch, error):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    source = pictures.save(pictures.cnn(), tmp_path / "source")
    usage = namedtuple("usage", "free")

    def fail(*arguments):
        raise error

    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(0 if path == temporary else 1 << 40))
    monkeypatch.setattr("paddle_quant_plugin.workflows.static.solution.StaticSolution.write", fail)
    message = refused("quantize", source, "--scheme", "w8a16", "--work-dir", tmp_path / "out")
    assert str(temporary) in message and "TMPDIR" in message and "work-dir" not in message
