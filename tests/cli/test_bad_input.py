import json
import os

import numpy as np
import paddlenlp.transformers as zoo
import pytest
import tiny
import tokenizers
from safetensors.numpy import save_file

import paddle_quant_plugin as pq

QUICK = ("--algorithm", "rtn", "--no-verify")


def first_shard(folder):
    return sorted(folder.glob("*.safetensors"))[0]


def point_index(folder, target):
    index = folder / "model.safetensors.index.json"
    tiny.edit_json(index, weight_map=json.loads(index.read_text())["weight_map"] | {"llama.norm.weight": target})


DAMAGE = {
    "is missing": lambda folder: first_shard(folder).unlink(),
    "truncated or damaged": lambda folder: first_shard(folder).write_bytes(first_shard(folder).read_bytes()[:-10]),
    "Cannot read": lambda folder: (folder / "model.safetensors.index.json").write_text("{"),
    "no usable weight_map": lambda folder: (folder / "model.safetensors.index.json").write_text('{"weight_map": []}'),
    "outside its folder, to '../x": lambda folder: point_index(folder, "../x.safetensors"),
    "outside its folder, to '/": lambda folder: point_index(folder, str(first_shard(folder))),
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "builds from its config": lambda folder: tiny.edit_json(folder / "config.json", intermediate_size=100),
    "has no tensor for llama.layers.2": lambda folder: tiny.edit_json(folder / "config.json", num_hidden_layers=3),
    "cannot build": lambda folder: tiny.edit_json(folder / "config.json", hidden_size="wide"),
    "no model class 'Novel'": lambda folder: tiny.edit_json(folder / "config.json", architectures=["Novel"]),
    "already quantized: its config names awq": lambda folder: tiny.edit_json(
        folder / "config.json", quantization_config={"quant_method": "awq"}
    ),
    "Cannot load the tokenizer": lambda folder: (folder / "tokenizer.json").write_text("{}"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_source(refused, tmp_path, message):
    source = tiny.save(tiny.build("llama"), tmp_path / "source", max_shard_size="100KB")
    DAMAGE[message](source)
    assert message in refused("quantize", source, "--work-dir", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--scheme", "w3"], "Choose from: w8a8"),
        (["--scheme", "w8a8+w4a16"], "two weight schemes"),
        (["--algorithm", "awq+gtpq"], "Did you mean gptq"),
        (["--group-size", "0"], "Bad group size"),
        (["--w-bits", "4", "--scheme", "w8a8"], "contradicts"),
        (["--static-kv"], "need an int8 cache"),
        (["--max-drop", "much"], "bad value for 'max_drop'"),
        (["--calib", "absent.jsonl"], "absent.jsonl does not exist"),
        (["--exclude", "re:("], "no regular expression"),
        (["--device", "gpu"], "--device cpu"),
        (["--recipe", "absent.yaml"], "Cannot read the recipe"),
    ],
)
def test_a_bad_option(refused, llama, tmp_path, options, message, no_network):
    assert message in refused("quantize", llama, "--work-dir", tmp_path / "out", *options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bytes.txt", bytes(range(256)), "--encoding"),
        ("cut.jsonl", b'{"text": "fine"}\n{"text": "sl', "line 2: invalid JSON"),
        ("plain.txt.gz", b"never compressed", "Cannot read"),
    ],
    ids=["binary", "cut", "not gzip"],
)
def test_a_bad_data_file(refused, llama, tmp_path, name, content, message):
    data = tmp_path / name
    data.write_bytes(content)
    assert message in refused("quantize", llama, "--work-dir", tmp_path / "out", "--scheme", "w4a16", "--calib", data)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_nan_weight_is_named(refused, llama, tmp_path, value):
    stored = tiny.tensors(llama)
    stored["llama.layers.1.mlp.up_proj.weight"][3, 4] = value
    save_file(stored, llama / "model.safetensors", {"format": "np"})
    assert "llama.layers.1.mlp.up_proj.weight holds NaN" in refused("quantize", llama, "--work-dir", tmp_path / "out")


def test_our_own_output_as_the_source(cli, refused, llama, tmp_path):
    cli("quantize", llama, *QUICK, "--work-dir", tmp_path / "out")
    assert "already quantized" in refused("quantize", tmp_path / "out", "--work-dir", tmp_path / "again")
    with pytest.raises(pq.QuantizationError, match="already quantized"):
        zoo.AutoModelForCausalLM.from_pretrained(str(tmp_path / "out"), quantize="w4a16")


def test_a_work_dir_that_overlaps_the_source(refused, llama, tmp_path):
    (tmp_path / "link").symlink_to(llama)
    before = tiny.snapshot(llama)
    for target in (llama, tmp_path, tmp_path / "link", llama / "inside"):
        assert "source model" in refused("quantize", llama, "--work-dir", target, "--overwrite")
    assert tiny.snapshot(llama) == before


def test_overwrite_removes_only_what_we_wrote(cli, refused, llama, tmp_path):
    out = tmp_path / "out"
    zoo.AutoModelForCausalLM.from_pretrained(str(llama), quantize="w8a8").save_pretrained(out, max_shard_size="30KB")
    (out / "notes.txt").write_text("mine")
    tiny.edit_json(out / "quantization.json", files=[*tiny.manifest(out)["files"], "../llama/config.json"])
    assert "--overwrite" in refused("quantize", llama, *QUICK, "--work-dir", out)
    cli("quantize", llama, *QUICK, "--scheme", "w4a16", "--work-dir", out, "--overwrite")
    assert sorted(path.name for path in out.iterdir()) == sorted(["notes.txt", *tiny.manifest(out)["files"]])
    assert (out / "notes.txt").read_text() == "mine" and (llama / "config.json").exists()
    other = tiny.save(tiny.build("bert"), tmp_path / "other")
    assert "did not write" in refused("quantize", llama, *QUICK, "--work-dir", other, "--overwrite")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "Upgrade paddle-quant-plugin"),
        ({"layers": {"a": 1}}, "is damaged at layers.a"),
        ({"layers": {}}, "is damaged"),
    ],
)
def test_a_newer_or_damaged_result(cli, refused, llama, tmp_path, change, message):
    cli("quantize", llama, *QUICK, "--work-dir", tmp_path / "out")
    tiny.edit_json(tmp_path / "out/quantization.json", **change)
    assert message in refused("inspect", tmp_path / "out")


@pytest.mark.parametrize(
    "lines",
    [
        "exclude: [down_proj]\nexclude: [up_proj]",
        "group-size: 32\ngroup_size: 64",
        "calib: a.txt\ncalib_dataset: b.txt",
        "bits:\n  v_proj: 8\n  v_proj: 4",
    ],
)
def test_a_repeated_key_in_a_recipe(refused, llama, tmp_path, lines):
    (tmp_path / "recipe.yaml").write_text(lines)
    message = refused("quantize", llama, "--recipe", tmp_path / "recipe.yaml", "--work-dir", tmp_path / "out")
    assert f"line {lines.count(chr(10)) + 1} gives" in message and "a second time" in message


def test_two_spellings_of_an_option_in_python():
    with pytest.raises(pq.QuantizationError, match="'group_size' twice"):
        pq.quantize(tiny.build("llama"), {"group-size": 32, "group_size": 64})


def test_a_prompt_that_the_model_cannot_take(cli, refused, tmp_path):
    source = tiny.save(tiny.build("llama", vocab_size=259), tmp_path / "source")
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_special_tokens(["[NEW]"])
    tokenizer.save(str(source / "tokenizer.json"))
    cli("quantize", source, *QUICK, "--work-dir", tmp_path / "out")
    assert "token 259, and the model has only 259" in refused("generate", tmp_path / "out", "a [NEW]")
    assert "not valid UTF-8" in refused("generate", tmp_path / "out", os.fsdecode(b"caf\xe9"))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", {"eos_token_id": "</s>"}, "'</s>' as its eos_token_id"),
        ("config.json", {"pad_token_id": [0]}, "[0] as its pad_token_id"),
        ("generation_config.json", {"top_k": "5"}, "generation_config.json has '5' as its top_k"),
        ("tokenizer_config.json", {"pad_token": {"lstrip": False}}, "tokenizer_config.json has a bad value for 'pad_t"),
        ("tokenizer_config.json", {"chat_template": [{"name": "default"}]}, "a bad value for 'chat_template'"),
        ("tokenizer_config.json", {"chat_template": 3}, "a bad value for 'chat_template'"),
    ],
)
def test_a_setting_of_the_wrong_type_is_named(refused, llama, tmp_path, name, change, message):
    tiny.edit_json(llama / name, **change)
    assert message in refused("quantize", llama, "--work-dir", tmp_path / "out")


def test_a_source_name_that_is_no_text(cli, refused, llama, tmp_path):
    cli("quantize", llama, *QUICK, "--work-dir", tmp_path / "out")
    tiny.edit_json(tmp_path / "out" / "quantization.json", source={"name": 3})
    assert "damaged at source.name" in refused("inspect", tmp_path / "out")


@pytest.mark.parametrize("algorithm", ["rtn", "gptq"])
def test_a_model_that_needs_more_than_a_text_is_not_blamed_on_the_data(cli, refused, tmp_path, algorithm):
    config = zoo.ErnieDocConfig(vocab_size=tiny.VOCABULARY, hidden_size=64, num_attention_heads=4, num_hidden_layers=2)
    source = tiny.save(zoo.ErnieDocForSequenceClassification(config), tmp_path / "source")
    message = refused("quantize", source, "--algorithm", algorithm, "--work-dir", tmp_path / "out")
    assert "cannot run this ErnieDocForSequenceClassification on a text's tokens" in message
    cli("quantize", source, *QUICK, "--work-dir", tmp_path / "out")
