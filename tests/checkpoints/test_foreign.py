"""Other tools' formats. The tests marked `peers` run the real ones, in the Python that PADDLE_QUANT_PEERS names."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import paddlenlp.transformers as zoo
import pytest
import tiny
from safetensors.numpy import save_file

import paddle_quant_plugin as pq

WIDE = {"intermediate_size": 128}
STATIC = {"scheme": "w8a8", "static_activations": True, "calib": list(tiny.ids(4, 32, seed=3).numpy())}


def exported(folder, format, recipe, family="llama", **changes):
    model = pq.quantize(tiny.build(family, **WIDE | changes), recipe)
    model.save_pretrained(folder / "ours")
    pq.export(folder / "ours", folder / format, format)
    return model, folder / format


def load(folder, **options):
    return zoo.AutoModelForCausalLM.from_pretrained(str(folder), **options)


@pytest.mark.parametrize(
    ("format", "recipe"),
    [
        ("awq", {"scheme": "w4a16", "group_size": 32, "exclude": "layers.1.mlp.down_proj"}),
        ("compressed-tensors", {"scheme": "w4a16", "group_size": 32, "bits": {"v_proj": 8}}),
        ("compressed-tensors", {"scheme": "w4a16", "symmetric": True}),
        ("compressed-tensors", "w8a8"),
        ("compressed-tensors", STATIC),
    ],
)
def test_export_then_import_gives_the_same_integers(tmp_path, format, recipe):
    model, folder = exported(tmp_path, format, recipe, "qwen2")
    imported = load(folder)
    imported.save_pretrained(tmp_path / "again")
    before, after = tiny.tensors(tmp_path / "ours"), tiny.tensors(tmp_path / "again")
    for name in (name for name in before if ".layers." in name):
        np.testing.assert_array_equal(before[name], after[name], name)
    assert tiny.error(tiny.output(imported), tiny.output(model)) < 0.04
    given_config = load(folder, config=zoo.AutoConfig.from_pretrained(str(folder)))
    np.testing.assert_array_equal(tiny.output(given_config), tiny.output(imported))


def test_awq_nibbles_lie_where_its_kernels_read_them(cli, tmp_path):
    model, folder = exported(tmp_path, "awq", {"scheme": "w4a16", "group_size": 32})
    tensors, name = tiny.tensors(folder), "model.layers.0.mlp.down_proj"
    shifts = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7])
    codes, zeros = ((tensors[f"{name}.{x}"][..., None] >> shifts & 15).reshape(-1, 64) for x in ("qweight", "qzeros"))
    weight = (codes - zeros.repeat(32, 0)) * tensors[f"{name}.scales"].astype("f").repeat(32, 0)
    with pytest.warns(UserWarning):
        np.testing.assert_array_equal(weight, model.llama.layers[0].mlp.down_proj.weight.numpy())
    assert "Path: fused" in cli("inspect", folder).out


@pytest.mark.parametrize(
    ("format", "recipe", "family", "remedy"),
    [
        ("awq", "w8a8", "llama", "--scheme w4a16"),
        ("awq", "w4a16", "llama", "--group-size 16"),
        ("compressed-tensors", "w4a16", "llama", "--group-size 16"),
        ("compressed-tensors", "w8a8+kvint8", "llama", "without \\+kvint8"),
        ("compressed-tensors", "w8a8", "bert", "onnx"),
        ("paddlenlp", "w8a8", "llama", "--static-activations"),
        ("paddlenlp", STATIC | {"scheme": "w8a8+kvint8"}, "llama", "--static-kv"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_with_the_recipe(tmp_path, format, recipe, family, remedy):
    with pytest.raises(pq.QuantizationError, match=remedy):
        pq.export(pq.quantize(tiny.build(family), recipe), tmp_path / "out", format)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"version": "gemv"}, "gemv"), ({"quant_method": "gptq"}, "only compressed-tensors and awq"), ({}, "down_proj")],
)
def test_a_folder_that_cannot_be_read_never_loads_without_its_weights(tmp_path, changes, cause):
    folder = exported(tmp_path, "awq", "w4a16")[1]
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    tiny.edit_json(folder / "config.json", quantization_config=settings | changes)
    save_file(
        {k: v for k, v in tiny.tensors(folder).items() if "1.mlp.down_proj.qzeros" not in k},
        folder / "model.safetensors",
    )
    with pytest.raises(pq.QuantizationError, match=cause):
        load(folder)


@pytest.mark.parametrize("family", ["llama-fused", "qwen2"])
def test_paddlenlps_loaders_read_ranges_that_restore_the_model(tmp_path, family):
    from paddlenlp.experimental import model_utils as host
    from paddlenlp.transformers.model_utils import load_tp_checkpoint

    recipe = STATIC | {"scheme": "w8a8+kvint8", "static_kv": True, "algorithm": "rtn", "observer": "abs_max"}
    model, folder = exported(tmp_path, "paddlenlp", recipe, family)
    exact, prefix = tiny.build(family, **WIDE), model.base_model_prefix
    keys = json.loads(Path(host.__file__).with_name("transformers").joinpath(prefix, "ptq_scales_map.json").read_text())
    config = zoo.AutoConfig.from_pretrained(str(folder))
    codes = load_tp_checkpoint(str(folder), type(model), config, return_numpy=True)[
        f"{prefix}.layers.1.mlp.down_proj.weight"
    ]
    ranges = host.WeightScalesLoader(folder / "weight_scales.json", keys["weight_scale"], 2).scale["ffn2_weight_scale"]
    assert tiny.error(codes * ranges[1] / 127, exact.base_model.layers[1].mlp.down_proj.weight.numpy()) < 0.01
    inputs = exact.base_model.layers[0].input_layernorm(exact.base_model.embed_tokens(tiny.ids(4, 32, seed=3)))
    inverse = host.ActScalesLoader(folder / "act_scales.json", keys["act_scale"], 2).scale["qkv_in_scale"]
    assert 1 / inverse[0] == pytest.approx(float(inputs.abs().max()), rel=1e-3)
    cache = host.CacheScaleLoader(folder / "cachekv_scales.json", keys["cachekv_scale"], 2, 4, 2).scale
    values = exact(tiny.ids(4, 32, seed=3), use_cache=True)[1][0][1].numpy()
    np.testing.assert_allclose(127 / cache["cache_v_scale"][0], np.abs(values).max((0, 1, 3)), rtol=1e-3)
    assert config.quantization_config.quant_type == "a8w8c8"
    with pytest.raises(pq.QuantizationError, match="fused GPU inference"):
        load(folder)


def peers(folder, *arguments):
    if not (python := os.environ.get("PADDLE_QUANT_PEERS")):
        assert not os.environ.get("CI"), "CI must run these"
        pytest.skip("PADDLE_QUANT_PEERS is not set")
    np.save(folder / "ids.npy", tiny.ids().numpy())
    result = subprocess.run(
        [python, Path(__file__).with_name("peers.py"), *arguments], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]


def largest_error(model, folder):
    theirs = np.load(folder / "logits.npy")
    return np.abs(tiny.output(model) - theirs).max() / np.ptp(theirs)


@pytest.mark.peers
def test_transformers_gives_our_logits(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_QUANT_KERNELS", "portable")
    cases = [
        ("llama", {"scheme": "w4a16", "group_size": 32}, 1e-3),
        ("qwen2-fused", "w8a16", 1e-3),
        ("mistral", {"scheme": "w4a16", "symmetric": True, "bits": {"v_proj": 8}, "exclude": "layers.0.mlp"}, 1e-3),
        ("gemma", {"scheme": "w4a16", "group_size": 32}, 1e-3),
        ("llama-fused", STATIC, 0.03),
        ("llama", "w8a8", 0.03),
    ]
    made = [exported(tmp_path / str(index), "compressed-tensors", x[1], x[0]) for index, x in enumerate(cases)]
    peers(tmp_path, "run", *(folder for _, folder in made))
    for (model, folder), case in zip(made, cases, strict=True):
        assert largest_error(model, folder) < case[2], case[0]


@pytest.mark.peers
def test_transformers_gives_our_logits_of_the_families_that_we_supply(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_QUANT_KERNELS", "portable")
    monkeypatch.setattr(tiny, "VOCABULARY", 64)
    names = ["qwen3", "ernie4_5", "llama-wide", "mistral-window", "qwen2-window"]
    models = [load(tiny.FIXTURES / "hugging_face" / name, quantize="w8a16") for name in names]
    for name, model in zip(names, models, strict=True):
        pq.export(model, tmp_path / name, "compressed-tensors")
    peers(tmp_path, "run", *names)
    for name, model in zip(names, models, strict=True):
        assert largest_error(model, tmp_path / name) < 1e-3, name


@pytest.mark.peers
def test_we_give_the_logits_of_what_llm_compressor_wrote(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_QUANT_KERNELS", "portable")
    schemes = {"W4A16_ASYM": 1e-3, "W4A16": 1e-3, "W8A16": 1e-3, "W8A8": 0.03}
    peers(tmp_path, "compress", *schemes)
    for scheme, tolerance in schemes.items():
        assert largest_error(load(tmp_path / scheme), tmp_path / scheme) < tolerance, scheme
    monkeypatch.delenv("PADDLE_QUANT_KERNELS")
    assert all(largest_error(load(tmp_path / scheme), tmp_path / scheme) < 0.03 for scheme in schemes)
