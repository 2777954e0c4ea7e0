"""Damaged copies of good files. Each must open or end in our own error, soon and without much memory."""

import contextlib
import gzip
import json
import os
import random
import resource
import shutil
import time

import numpy as np
import paddlenlp.transformers as zoo
import pictures
import pyarrow
import pyarrow.parquet
import pytest
import tiny
from internals import stored

import paddle_quant_plugin as pq
from paddle_quant_plugin.cli.app import main
from paddle_quant_plugin.cli.recipe_file import merge_options
from paddle_quant_plugin.datasets.arrays import read_arrays
from paddle_quant_plugin.datasets.images import list_images
from paddle_quant_plugin.datasets.sampler import Sampler
from paddle_quant_plugin.graphs.files import find_graph
from paddle_quant_plugin.graphs.storage import open_program

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "40"))
ODD_VALUES = (None, -1, 0, 3, 10**9, 10**30, 1.5, float("nan"), True, "", "../x", [], [[]], {}, {"a": 1})
ROWS = [{"text": f"Row {number}, with 文字", "label": number % 2} for number in range(6)]


def with_odd_value(value, dice):
    if not (isinstance(value, dict | list) and value) or dice.random() < 0.1:
        return dice.choice(ODD_VALUES)
    key = dice.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if dice.random() < 0.1:
        del value[key]
    else:
        value[key] = with_odd_value(value[key], dice)
    return value


def damaged(data, is_json, dice):
    if is_json and dice.random() < 0.8:
        return json.dumps(with_odd_value(json.loads(data), dice)).encode()
    at = dice.randrange(min(len(data), dice.choice([64, 1024, len(data)])))
    junk = dice.choice([dice.randbytes(1), dice.randbytes(8), b"\xff" * 8, b"[" * 5000, b'"', b"\n", b"9" * 12])
    return data[:at] + dice.choice([b"", junk + data[at:], junk + data[at + len(junk) :]])


@contextlib.contextmanager
def little_memory():
    before = resource.getrlimit(resource.RLIMIT_DATA)
    with open("/proc/self/status") as status:
        used = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmData"))
    resource.setrlimit(resource.RLIMIT_DATA, (used + (1 << 30), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def fuzz(path, read):
    read()
    good, refusals = path.read_bytes(), 0
    for seed in range(ROUNDS):
        path.write_bytes(damaged(good, path.suffix == ".json", random.Random(seed)))
        start = time.process_time()
        try:
            with little_memory():
                read()
        except pq.QuantizationError as error:
            refusals += 1
            assert "MemoryError" not in str(error), seed
        assert time.process_time() - start < 20, seed
    assert refusals


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "model_state.pdparams", "model.safetensors.index.json"]
)
def test_float_checkpoints(tmp_path, name):
    options = {"safe_serialization": "pdparams" not in name} | ({"max_shard_size": "200KB"} if "index" in name else {})
    folder = tiny.save(tiny.build("llama"), tmp_path, **options)
    fuzz(folder / name, lambda: stored(folder).open_float().fingerprint())


@pytest.mark.parametrize("name", ["config.json", "quantization.json", "model.safetensors"])
def test_quantized_checkpoints(tmp_path, name):
    folder = shutil.copytree(tiny.FIXTURES / "format-1", tmp_path / "copy")
    fuzz(folder / name, lambda: stored(folder).load())


@pytest.mark.parametrize("format", ["awq", "compressed-tensors"])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_other_tools_checkpoints(tmp_path, format, name):
    pq.export(pq.quantize(tiny.build("llama", zoo.LlamaForCausalLM), "w4a16", group_size=16), tmp_path / "out", format)
    fuzz(tmp_path / "out" / name, lambda: stored(tmp_path / "out").load())


@pytest.mark.parametrize("name", ["inference.json", "inference.pdiparams"])
def test_static_programs(tmp_path, name):
    fuzz(pictures.save(pictures.cnn(), tmp_path) / name, lambda: open_program(find_graph(tmp_path)))


@pytest.mark.parametrize("name", ["recipe.json", "recipe.yaml"])
def test_recipes(tmp_path, name):
    recipe = {
        "scheme": "w4a16",
        "group_size": 32,
        "bits": {"v_proj": 8},
        "exclude": ["a"],
        "max_size": "9MB",
        "max_drop": 1,
        "threads": 2,
    }
    (tmp_path / name).write_text(
        json.dumps(recipe) if "json" in name else "".join(f"{k}: {v}\n" for k, v in recipe.items())
    )
    fuzz(tmp_path / name, lambda: merge_options(tmp_path / name, {"include": (), "exclude": ()}))


class Bytes:
    has_chat_template = False

    def encode(self, text, pair=None, special=True, limit=None):
        return list(text.encode(errors="replace")[:limit]), []


JSON_LINES = "\n".join(map(json.dumps, ROWS))
CSV = "text,label\n" + "".join(f'"{row["text"]}",{row["label"]}\n' for row in ROWS)
TEXT_FILES = {
    "chats.json": json.dumps([{"messages": [{"role": "user", "content": "Hello"}]}] * 2).encode(),
    "wrapped.json": json.dumps({"data": ROWS}).encode(),
    "array.jsonl": json.dumps(ROWS, indent=1).encode(),  # under this suffix its bytes are damaged, not its values
    "lines.jsonl": JSON_LINES.encode(),
    "lines.txt": JSON_LINES.encode(),
    "lines.jsonl.zst": pyarrow.compress(JSON_LINES.encode(), "zstd", asbytes=True),
    "table.csv": CSV.encode(),
    "table.csv.gz": gzip.compress(CSV.encode(), mtime=0),
    "gbk.csv": CSV.encode("gbk"),
    "utf-16.tsv": "".join(f"{row['text']}\t{row['label']}\n" for row in ROWS).encode("utf-16"),
}


def read_samples(path):
    return list(Sampler(Bytes(), True, 256, 64).read(path))


@pytest.mark.parametrize("name", TEXT_FILES)
def test_texts(tmp_path, name):
    path = tmp_path / name
    path.write_bytes(TEXT_FILES[name])
    fuzz(path, lambda: read_samples(path))


def test_parquet(tmp_path):
    path = tmp_path / "data.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path)
    fuzz(path, lambda: read_samples(path))


def test_arrays(tmp_path):
    archive = tmp_path / "data.npz"
    np.savez(archive, x=pictures.noise(4, 3), label=np.arange(4))
    fuzz(archive, lambda: read_arrays(archive, 8))
    lone = tmp_path / "data.npy"
    np.save(lone, pictures.noise(4, 3))
    fuzz(lone, lambda: read_arrays(lone, 8))


def test_image_lists(tmp_path):
    listing = pictures.write_images(tmp_path / "images").with_suffix(".txt")
    fuzz(listing, lambda: list_images(listing))


@pytest.mark.parametrize("name", ["tokenizer_config.json", "generation_config.json", "quantization.json"])
def test_a_result_in_the_verbs(cli, llama, tmp_path, name):
    folder = tmp_path / "out"
    (llama / "generation_config.json").write_text(json.dumps({"eos_token_id": [2], "top_k": 5, "temperature": 0.5}))
    cli("quantize", llama, "--algorithm", "rtn", "--no-verify", "--work-dir", folder)

    def use():
        for arguments in (["inspect", folder], ["generate", folder, "Hello", "--max-new-tokens", 2]):
            with pytest.raises(SystemExit) as ended:
                main(list(map(str, arguments)))
            if ended.value.code:
                raise pq.QuantizationError(f"status {ended.value.code}")

    fuzz(folder / name, use)
