"""Qwen3, ERNIE 4.5, head sizes and sliding windows, against the logits that transformers saved with each fixture."""

import shutil

import numpy as np
import paddle
import paddlenlp.transformers as zoo
import pytest
import tiny
from internals import fuse, path_of, stored
from safetensors.numpy import save_file

import paddle_quant_plugin as pq

FOLDER = tiny.FIXTURES / "hugging_face"
EXPECTED = np.load(FOLDER / "outputs.npz")
IDS = paddle.to_tensor(EXPECTED["input_ids"])
SUPPLIED = ["qwen3", "ernie4_5"]
NAMES = [*SUPPLIED, "llama-wide", "mistral-window", "qwen2-window"]


def load(folder, **options):
    return zoo.AutoModelForCausalLM.from_pretrained(str(folder), **options)


@pytest.mark.parametrize("name", SUPPLIED)
def test_a_supplied_class_loads_and_saves_in_float(name, tmp_path):
    model = load(FOLDER / name)
    assert tiny.error(tiny.output(model, IDS), EXPECTED[name]) < 1e-5
    model.save_pretrained(str(tmp_path))
    assert tiny.error(tiny.output(load(tmp_path), IDS), EXPECTED[name]) < 1e-5
    assert type(zoo.AutoConfig.from_pretrained(str(tmp_path))) is type(model.config)

    base = zoo.AutoModel.from_pretrained(str(FOLDER / name))
    np.testing.assert_array_equal(tiny.output(base, IDS), tiny.output(model.base_model, IDS))
    with pytest.raises(pq.QuantizationError, match="AutoModelForCausalLM"):
        zoo.AutoModelForSequenceClassification.from_pretrained(str(FOLDER / name))


@pytest.mark.parametrize("name", SUPPLIED)
def test_in_float_it_goes_on_after_a_cache_and_generates_without_a_mask(name):
    model = load(FOLDER / name)
    _, cache = model(IDS[:, :5], use_cache=True)
    logits, _ = model(IDS[:, 5:], past_key_values=cache, use_cache=True)
    assert tiny.error(logits.numpy(), EXPECTED[name][:, 5:]) < 1e-5
    assert model.generate(IDS, max_new_tokens=2)[0][0, 0] == EXPECTED[name][0, -1].argmax()


@pytest.mark.parametrize("options", [{}, {"quantize": "w8a16"}])
@pytest.mark.parametrize("name", SUPPLIED)
def test_its_mixture_of_experts_is_refused_as_such(name, options, tmp_path):
    shutil.copytree(FOLDER / name, tmp_path / name)
    tiny.edit_json(tmp_path / name / "config.json", model_type=f"{name}_moe", architectures=["MoeForCausalLM"])
    with pytest.raises(pq.QuantizationError, match="is a mixture of experts"):
        load(tmp_path / name, **options)


@pytest.mark.parametrize("name", NAMES)
def test_the_fused_block_gives_those_logits_in_float(name):
    model = stored(FOLDER / name).open_float().load_all()
    fuse(model)
    assert tiny.error(tiny.output(model, IDS), EXPECTED[name]) < 1e-5
    assert path_of(model)[0] == "fused"


@pytest.mark.parametrize("kernels", ["auto", "portable"])
@pytest.mark.parametrize("name", NAMES)
def test_the_reloaded_result_gives_those_logits_on_both_paths(name, kernels, tmp_path, monkeypatch):
    if kernels != "auto":
        monkeypatch.setenv("PADDLE_QUANT_KERNELS", kernels)
    load(FOLDER / name, quantize="w8a16").save_pretrained(tmp_path)
    model = load(tmp_path)
    assert tiny.error(tiny.output(model, IDS), EXPECTED[name]) < 0.04
    assert kernels == "portable" or path_of(model)[0] == "fused"
    assert tiny.error(tiny.output(tiny.layer_by_layer(model), IDS), EXPECTED[name]) < 0.04


@pytest.mark.parametrize("scheme", ["w8a16", "w8a16+kvint8"])
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_cache_gives_them_token_by_token(name, hooked, scheme):
    model = load(FOLDER / name, quantize=scheme)
    model = tiny.layer_by_layer(model) if hooked else model
    cache = None
    logits = []
    for piece in (IDS[:, :5], *IDS[:, 5:].split(7, 1)):
        with paddle.no_grad():
            output, cache = model(piece, past_key_values=cache, use_cache=True)
        logits.append(output.numpy())
    assert tiny.error(np.concatenate(logits, 1), EXPECTED[name]) < 0.04


@pytest.mark.parametrize("name", NAMES)
def test_a_padded_batch_generates_the_same_on_both_paths(name):
    mask = paddle.to_tensor([[1] * 12, [0] * 5 + [1] * 7])
    options = {"attention_mask": mask, "max_new_tokens": 12, "eos_token_id": -1}
    model = load(FOLDER / name, quantize="w8a16")
    fused = model.generate(IDS.tile([2, 1]), **options)[0].tolist()
    assert tiny.layer_by_layer(model).generate(IDS.tile([2, 1]), **options)[0].tolist() == fused


@pytest.mark.parametrize("name", NAMES)
def test_calibration_beats_rounding(name):
    calib = list(np.random.default_rng(0).integers(3, 64, (32, 32)))
    rounded, calibrated = (
        tiny.error(tiny.output(load(FOLDER / name, quantize={"scheme": "w4a16"} | data), IDS), EXPECTED[name])
        for data in ({}, {"calib": calib})
    )
    assert calibrated < rounded


@pytest.mark.parametrize("name", ["llama-wide", "qwen2-window"])
def test_paddlenlps_gpu_format_refuses_what_it_would_run_wrong(name, tmp_path):
    model = load(FOLDER / name, quantize={"static_activations": True, "calib": list(IDS.numpy())})
    with pytest.raises(pq.QuantizationError, match="no sliding window, and takes head_dim"):
        pq.export(model, tmp_path / "out", "paddlenlp")


def test_a_head_dim_that_paddlenlp_ignored_when_it_made_the_model_stays_ignored(tmp_path):
    exact = tiny.build("llama", head_dim=128)
    model = load(tiny.save(exact, tmp_path), quantize="w8a16")
    assert tiny.error(tiny.output(model), tiny.output(exact)) < 0.04


@pytest.mark.parametrize("is_joined", [False, True])
def test_baidus_own_edition_of_ernie_4_5(tmp_path, is_joined):
    folder = shutil.copytree(FOLDER / "ernie4_5", tmp_path / "edition")
    tiny.edit_json(folder / "config.json", architectures=["Ernie4_5_ForCausalLM"])
    tensors = {
        name.replace("model.", "ernie."): np.ascontiguousarray(values.T)
        if "proj" in name or "lm_head" in name
        else values
        for name, values in tiny.tensors(folder).items()
    }
    for joined, parts in {"qkv": "qkv", "up_gate": ("gate", "up")}.items() if is_joined else ():
        for name in [name for name in tensors if f".{parts[0]}_proj" in name]:
            values = [tensors.pop(name.replace(f".{parts[0]}_proj", f".{part}_proj")) for part in parts]
            tensors[name.replace(f".{parts[0]}_proj", f".{joined}_proj")] = np.concatenate(values, -1)
    save_file(tensors, folder / "model.safetensors", {"format": "np"})
    assert tiny.error(tiny.output(load(folder), IDS), EXPECTED["ernie4_5"]) < 1e-5
    assert tiny.error(tiny.output(load(folder, quantize="w8a16"), IDS), EXPECTED["ernie4_5"]) < 0.04
