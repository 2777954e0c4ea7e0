import os
import shutil

import numpy as np
import paddlenlp.transformers as zoo
import pytest
import tiny

import paddle_quant_plugin as pq

SCHEMES = {"w8a8": 0.04, "w8a16": 0.03, "w4a16": 0.35, "kvint8": 0.02, "w4a16+kvint8": 0.35}
RELOAD = """
import sys, numpy as np, paddle
from paddlenlp.transformers import AutoModelForCausalLM
for folder in sys.argv[1:]:
    model, expected = AutoModelForCausalLM.from_pretrained(folder), np.load(folder + ".npz")
    ids = paddle.to_tensor(expected["ids"])
    assert np.array_equal(model(ids)[0].numpy(), expected["logits"])
    assert np.array_equal(model.generate(ids, max_new_tokens=8)[0].numpy(), expected["tokens"])
print("same")
"""


def test_every_scheme_reloads_in_a_new_process(llama, tmp_path):
    exact = tiny.output(tiny.build("llama"))
    for scheme, limit in SCHEMES.items():
        model = zoo.AutoModelForCausalLM.from_pretrained(str(llama), quantize=scheme)
        assert 0 < tiny.error(tiny.output(model), exact) < limit
        model.save_pretrained(tmp_path / scheme)
        np.savez(
            tmp_path / f"{scheme}.npz",
            ids=tiny.ids().numpy(),
            logits=tiny.output(model),
            tokens=model.generate(tiny.ids(), max_new_tokens=8)[0].numpy(),
        )
    result = tiny.python(RELOAD, *(tmp_path / scheme for scheme in SCHEMES))
    assert result.stdout.strip() == "same", result.stderr


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(
    "options", [{"scheme": "w8a8", "static_activations": True, "calib": [tiny.ids(100, 20, 3)]}, {"scheme": "w4a16"}]
)
def test_every_family_saves_and_loads(family, options, tmp_path):
    exact = tiny.build(family)
    model = pq.quantize(exact, options)
    assert tiny.error(tiny.output(model), tiny.output(exact)) < (0.4 if options["scheme"] == "w4a16" else 0.1)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    np.testing.assert_array_equal(tiny.output(type(exact).from_pretrained(str(tmp_path))), tiny.output(model))


@pytest.mark.parametrize(("group", "groups"), [(128, 2), (-1, 1)])
def test_the_files_decode_as_the_format_page_says(tmp_path, group, groups):
    exact = tiny.build("llama", hidden_size=200)
    pq.quantize(exact, "w4a16", group_size=group).save_pretrained(tmp_path)
    stored, name = tiny.tensors(tmp_path), "llama.layers.0.mlp.up_proj.weight"
    assert (stored[name].dtype, stored[name].shape, stored[f"{name}@scales"].shape) == (
        np.uint8,
        (100, 112),
        (groups, 112),
    )
    codes = np.stack([stored[name] & 15, stored[name] >> 4], 1).reshape(200, 112).astype("f")
    scales, zeros = (
        stored[f"{name}@{part}"][np.arange(200) // 128 * (group > 0)] for part in ("scales", "zero_points")
    )
    assert (np.abs((codes - zeros) * scales - exact.state_dict()[name].numpy()) <= 0.52 * scales).all()
    name = "llama.embed_tokens.weight"
    assert stored[name].dtype == np.int8
    assert tiny.error(stored[name] * stored[f"{name}@scales"], exact.state_dict()[name].numpy()) < 0.01


def test_a_large_tied_bfloat16_embedding_shrinks_and_stays_tied(cli, tmp_path):
    model = tiny.build("llama", vocab_size=8000)
    state = {name: value.astype("bfloat16") for name, value in model.state_dict().items() if name != "lm_head.weight"}
    source = tiny.save(model, tmp_path / "source", state_dict=state)
    assert (
        cli("quantize", source, "--algorithm", "rtn", "--no-verify", "--work-dir", tmp_path / "out", "--json").json[
            "size"
        ]["ratio"]
        < 0.56
    )
    loaded = zoo.AutoModelForCausalLM.from_pretrained(str(tmp_path / "out"))
    assert loaded.lm_head.qweight is loaded.llama.embed_tokens.qweight
    assert "lm_head.weight" not in tiny.tensors(tmp_path / "out")


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16", "w4a16"])
@pytest.mark.parametrize("calib", [None, [tiny.ids(4, 50, 3)]])
def test_dead_channels_and_outliers_stay_finite(scheme, calib, tmp_path):
    exact = tiny.build("llama")
    block = exact.llama.layers[0]
    for parameter, where, value in (
        (block.mlp.up_proj.weight, np.s_[:, 3], 0),
        (block.mlp.up_proj.weight, np.s_[5], 0),
        (block.input_layernorm.weight, 7, 0),
        (exact.llama.layers[1].input_layernorm.weight, np.s_[:], 0),
        (block.mlp.down_proj.weight, (1, 1), 1e4),
    ):
        values = parameter.numpy()
        values[where] = value
        parameter.set_value(values)
    model = pq.quantize(exact, scheme, calib)
    model.save_pretrained(tmp_path)
    assert all(np.isfinite(value).all() for value in tiny.tensors(tmp_path).values())
    # The outlier's sign decides a token's whole output, and rounding flips a few.
    tokens = zip(tiny.output(model).reshape(40, -1), tiny.output(exact).reshape(40, -1), strict=True)
    assert np.median([tiny.error(*pair) for pair in tokens]) < 0.05


def test_a_checkpoint_loads_without_its_head_but_never_with_a_random_one(tmp_path):
    model = pq.quantize(tiny.build("bert"))
    model.save_pretrained(tmp_path / "tagger")
    base = zoo.AutoModel.from_pretrained(str(tmp_path / "tagger"))
    np.testing.assert_array_equal(tiny.output(base), tiny.output(model.bert))
    base.save_pretrained(tmp_path / "base")
    with pytest.raises(pq.QuantizationError, match=r"no tensor classifier\.weight"):
        zoo.AutoModelForTokenClassification.from_pretrained(str(tmp_path / "base"))


def test_loading_never_builds_float_weights(tmp_path):
    model = pq.quantize(tiny.build("llama", vocab_size=100_000, hidden_size=512), inplace=True)
    model.save_pretrained(tmp_path)
    code = """
import re, sys
from paddlenlp.transformers import AutoModelForCausalLM
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak()
AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(peak() - before)
"""
    assert int(tiny.python(code, tmp_path).stdout) < 0.9 * 4 * 100_000 * 512


def test_saving_refuses_a_float_models_folder(llama):
    before = tiny.snapshot(llama)
    with pytest.raises(pq.QuantizationError, match="did not write"):
        zoo.AutoModelForCausalLM.from_pretrained(str(llama), quantize="w8a8").save_pretrained(llama)
    assert tiny.snapshot(llama) == before


def test_without_the_plugin_nothing_loads(tmp_path):
    pq.quantize(tiny.build("llama")).save_pretrained(tmp_path)
    code = """
import sys, paddlenlp.transformers as zoo
config = zoo.LlamaConfig(272, 64, 112, num_hidden_layers=2, num_attention_heads=4)
for options in ({}, {"convert_from_torch": True}, {"config": config}):
    try:
        zoo.AutoModelForCausalLM.from_pretrained(sys.argv[1], **options)
    except (ValueError, OSError) as error:
        print("refused", "paddle-quant-plugin" in str(error))
"""
    result = tiny.python(code, tmp_path, env=os.environ | {"PADDLE_QUANT_DISABLE": "1"})
    assert result.stdout.splitlines() == ["refused True", "refused True", "refused False"], result.stderr


def test_a_folder_of_format_version_1_still_opens(tmp_path):
    folder = shutil.copytree(tiny.FIXTURES / "format-1", tmp_path / "model")
    model = zoo.AutoModelForCausalLM.from_pretrained(str(folder))
    # A last-bit difference between CPUs can flip an activation's rounding.
    assert tiny.error(tiny.output(model), np.load(folder / "logits.npy")) < 0.01
