"""`--adapter`. The oracle is PaddleNLP's own LoRAModel, or for PEFT's files the merge written out."""

import json
import shutil

import numpy as np
import pytest
import tiny
from paddlenlp.peft import LoRAConfig, LoRAModel
from safetensors.numpy import load_file, save_file

import paddle_quant_plugin as pq

QUICK = "--scheme", "w8a16", "--algorithm", "rtn", "--no-verify"


def trained(family, folder, **settings):
    """Saves the adapter, and returns the model with it."""
    targets = [".*q_proj", ".*down_proj", ".*linear2"]
    lora = LoRAModel(tiny.build(family), LoRAConfig(target_modules=targets, r=4, dtype="float32", **settings))
    lora.mark_only_lora_as_trainable()
    random = np.random.default_rng(1)
    for parameter in lora.parameters():
        if not parameter.stop_gradient:
            parameter.set_value(0.15 * random.standard_normal(parameter.shape, np.float32))
    lora.eval()
    lora.save_pretrained(str(folder))
    return lora


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("qwen2", {"rslora": True, "lora_alpha": 3}),
        ("llama", {"lora_use_mixer": True, "lora_alpha": 32}),
        ("ernie", {"trainable_modules": [".*classifier.*"]}),
    ],
)
def test_an_adapter_is_merged_and_the_base_keeps_its_tokenizer(cli, tmp_path, family, settings):
    base = tiny.save(tiny.build(family), tmp_path / "base")
    expected = tiny.output(trained(family, tmp_path / "adapter", **settings))
    assert tiny.error(tiny.output(tiny.build(family)), expected) > 0.2
    before = tiny.snapshot(base), tiny.snapshot(tmp_path / "adapter")

    out = tmp_path / "out"
    cli("quantize", base, "--adapter", tmp_path / "adapter", *QUICK, "--work-dir", out)
    assert tiny.error(tiny.output(tiny.FAMILIES[family][0].from_pretrained(str(out))), expected) < 0.04
    assert (out / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()
    assert (tiny.snapshot(base), tiny.snapshot(tmp_path / "adapter")) == before


def test_eval_compares_with_the_merged_model_wherever_its_adapter_is(cli, refused, llama, tmp_path):
    trained("llama", tmp_path / "adapter")
    out = tmp_path / "out"
    cli("quantize", llama, "--adapter", tmp_path / "adapter", *QUICK, "--work-dir", out)
    check = ("eval", out, "--eval-samples", 1, "--json")
    assert cli(*check).json["fidelity"]["kl"] < 0.001
    (tmp_path / "adapter").rename(tmp_path / "moved")
    assert "lora_config.json" in refused(*check[:-1])
    assert cli(*check, "--adapter", tmp_path / "moved").json["fidelity"]["kl"] < 0.001


@pytest.mark.parametrize(
    ("name", "layer", "settings", "scaling"),
    [
        ("llama", "model.layers.1.mlp.down_proj", {}, 2),
        ("llama", "model.layers.0.self_attn.o_proj", {"use_rslora": True, "alpha_pattern": {"o_proj": 6}}, 3),
        ("bert", "bert.encoder.layer.0.attention.self.value", {"r": 2, "rank_pattern": {"value": 4}}, 2),
    ],
)
def test_a_peft_adapter_gives_what_its_merged_checkpoint_gives(cli, tmp_path, name, layer, settings, scaling):
    base = tiny.FIXTURES / "hugging_face" / name
    tensors = load_file(base / "model.safetensors")
    weight = tensors[f"{layer}.weight"].astype(np.float32)
    random = np.random.default_rng(0)
    down = random.standard_normal((4, weight.shape[1]), np.float32) / 8
    up = random.standard_normal((weight.shape[0], 4), np.float32) / 8

    adapter = tmp_path / "adapter"
    adapter.mkdir()
    factors = {f"base_model.model.{layer}.lora_A.weight": down, f"base_model.model.{layer}.lora_B.weight": up}
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8} | settings))
    merged = shutil.copytree(base, tmp_path / "merged")
    tensors[f"{layer}.weight"] = weight + np.float32(scaling) * (up @ down)
    save_file(tensors, merged / "model.safetensors", {"format": "pt"})

    cli("quantize", base, "--adapter", adapter, *QUICK, "--work-dir", tmp_path / "one")
    cli("quantize", merged, *QUICK, "--work-dir", tmp_path / "other")
    np.testing.assert_equal(tiny.tensors(tmp_path / "one"), tiny.tensors(tmp_path / "other"))


def test_an_adapter_that_does_not_fit_is_refused(refused, llama, tmp_path):
    adapter = tmp_path / "adapter"
    lora = trained("llama", adapter)
    options = ("--adapter", adapter, *QUICK, "--work-dir", tmp_path / "out")
    assert "--adapter" in refused("quantize", adapter, *options[2:])
    assert "lora.merge()" in refused("quantize", tiny.save(lora.model, tmp_path / "unmerged"), *options[2:])
    with pytest.raises(pq.QuantizationError, match="Merge the adapter"):
        pq.quantize(lora)

    assert "which the base model lacks" in refused("quantize", tiny.save(tiny.build("gpt"), tmp_path / "gpt"), *options)
    wider = tiny.save(tiny.build("llama", intermediate_size=128), tmp_path / "wider")
    assert "[112, 64] in the adapter" in refused("quantize", wider, *options)
    assert "inside the source" in refused("quantize", llama, *options[:-1], adapter / "out")
    assert "takes no --adapter" in refused("quantize", tiny.FIXTURES / "released-1/sources/lcnet", *options)
    for change, message in (({"r": 8}, "rank 8"), ({"r": "four"}, "damaged at r"), ({"pissa": True}, "no plain LoRA")):
        tiny.edit_json(adapter / "lora_config.json", **change)
        assert message in refused("quantize", llama, *options)
    assert not (tmp_path / "out").exists()
