import json
import os
import pickle
import shutil

import numpy as np
import paddle
import paddlenlp.transformers as zoo
import pytest
import tiny
from internals import stored
from safetensors.numpy import save_file

import paddle_quant_plugin as pq
from paddle_quant_plugin.checkpoints.lazy_tensors import BFLOAT16
from paddle_quant_plugin.checkpoints.weight_files import open_weights

HUGGING_FACE = tiny.FIXTURES / "hugging_face"
OUTPUTS = np.load(HUGGING_FACE / "outputs.npz")


def float_output(*where, ids=None):
    source = stored(*where).open_float()
    with source.loaded(source.tensors):
        return tiny.output(source.model, ids)


@pytest.mark.parametrize("name", sorted(set(OUTPUTS) - {"input_ids"}))
def test_hugging_face_checkpoints_give_what_transformers_gave(name):
    before, ids = tiny.snapshot(HUGGING_FACE / name), paddle.to_tensor(OUTPUTS["input_ids"])
    # PaddleNLP's Gemma takes the exact GELU, and transformers its tanh form.
    assert tiny.error(float_output(HUGGING_FACE / name, ids=ids), OUTPUTS[name]) < (1e-3 if name == "gemma" else 1e-4)
    owner = type(stored(HUGGING_FACE / name).open_float().model)
    assert (
        tiny.error(tiny.output(owner.from_pretrained(str(HUGGING_FACE / name), quantize="w8a16"), ids), OUTPUTS[name])
        < 0.03
    )
    assert tiny.snapshot(HUGGING_FACE / name) == before


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("shard", ["10GB", "100KB"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_what_paddlenlp_saves(tmp_path, safe, shard, dtype):
    model = tiny.build("qwen2", vocab_size=600)
    state = {name: value.astype(dtype) for name, value in model.state_dict().items()}
    tiny.save(model, tmp_path, state_dict=dict(state), safe_serialization=safe, max_shard_size=shard)
    model.set_state_dict({name: value.astype("float32") for name, value in state.items()})
    np.testing.assert_array_equal(float_output(tmp_path), tiny.output(model))


def test_a_subfolder_a_single_file_and_a_legacy_config(tmp_path):
    model = tiny.build("ernie")
    folder = tiny.save(model, tmp_path / "模型 one", safe_serialization=False)
    config = json.loads((folder / "config.json").read_text())
    legacy = {"init_class": config.pop("architectures")[0], "init_args": [config | {"init_class": "ErnieModel"}]}
    (folder / "config.json").unlink()
    (folder / "model_config.json").write_text(json.dumps(legacy), encoding="utf-8-sig")
    paddle.save(model.state_dict(), str(folder / "best.pdparams"), protocol=2)
    for where in ((tmp_path, "模型 one"), (folder / "best.pdparams",)):
        np.testing.assert_array_equal(float_output(*where), tiny.output(model))


def test_a_paddlenlp_name_comes_from_the_hosts_cache(tmp_path, no_network):
    name = "ernie-3.0-nano-zh"
    model = zoo.ErnieModel(zoo.ErnieConfig(**zoo.ErnieModel.pretrained_init_configuration[name]))
    model.eval()
    paddle.save(model.state_dict(), str(tmp_path / name / "model_state.pdparams"))
    small = zoo.AutoModel.from_pretrained(name, cache_dir=str(tmp_path), quantize="w8a16")
    assert tiny.error(tiny.output(small), tiny.output(model)) < 0.02


@pytest.mark.parametrize("name", ["model_state.pdparams", "pytorch_model.bin"])
@pytest.mark.parametrize("function", [os.mkdir, eval])
def test_a_checkpoint_never_runs_code(tmp_path, name, function):
    class Payload:
        def __reduce__(self):
            return function, (str(tmp_path / "ran"),) if function is os.mkdir else (
                f"open({str(tmp_path / 'ran')!r}, 'w')",
                {},
            )

    (tmp_path / name).write_bytes(pickle.dumps({"weight": Payload()}))
    with pytest.raises(pq.QuantizationError, match=r"asks to (run|evaluate)"):
        open_weights([tmp_path / name])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "file", ["qwen2/pytorch_model.bin", "gpt2/pytorch_model.bin", "llama/model.safetensors", "model_state.pdparams"]
)
def test_a_file_cut_anywhere_is_refused(tmp_path, file):
    path = tmp_path / os.path.basename(file)
    shutil.copy(HUGGING_FACE / file, path) if "/" in file else paddle.save({"a": paddle.ones([300, 300])}, str(path))
    whole = path.read_bytes()
    for length in np.linspace(0, len(whole) - 1, 25, dtype=int):
        path.write_bytes(whole[:length])
        with pytest.raises(pq.QuantizationError, match="truncated or damaged"):
            open_weights([path])


def test_a_tensor_that_the_host_would_drop_is_refused(tmp_path):
    folder = shutil.copytree(HUGGING_FACE / "llama", tmp_path / "llama")
    save_file(
        tiny.tensors(folder) | {"model.layers.0.self_attn.q_proj.bias": np.ones(16, "f")}, folder / "model.safetensors"
    )
    with pytest.raises(pq.QuantizationError, match=r"no place for .*q_proj\.bias"):
        stored(folder).open_float()


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16, np.uint16])
def test_a_large_tensor_is_whole_although_it_is_read_in_pieces(tmp_path, dtype):
    values = np.random.default_rng(0).integers(1 << 14, size=(9001, 1000)).astype(dtype)
    save_file({"table": values}, tmp_path / "model.safetensors")
    read = open_weights([tmp_path / "model.safetensors"]).tensors["table"].read()
    assert read.dtype == (np.float32 if dtype is np.float32 else BFLOAT16)
    assert read.shape == values.shape and read.tobytes() == values.tobytes()
