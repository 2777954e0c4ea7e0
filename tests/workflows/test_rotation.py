import numpy as np
import paddle
import paddlenlp.transformers as zoo
import pytest
import scipy.linalg
import tiny

import paddle_quant_plugin as pq

CALIB = list(tiny.ids(8, 48, seed=3).numpy())
SIGNS = "".join(reversed(f"{0x9E3779B97F4A7C15:064b}"))  # as docs/format.md gives them


def test_the_stored_weight_is_the_documented_rotation_of_the_float_one(tmp_path):
    exact = tiny.build("llama")
    pq.quantize(exact, "w8a16", rotate=True).save_pretrained(tmp_path)
    name = "llama.layers.0.mlp.down_proj.weight"  # 112 inputs: one whole run, and a rest
    tensors = tiny.tensors(tmp_path)
    stored = tensors[name].astype(np.float32) * tensors[f"{name}@scales"].astype(np.float32)
    signs = np.diag([-1 if bit == "1" else 1 for bit in SIGNS])
    rotation = scipy.linalg.block_diag(signs @ scipy.linalg.hadamard(64) / 8, np.eye(48))
    assert tiny.error(stored, rotation.T @ exact.state_dict()[name].numpy()) < 0.01


def test_rotation_takes_a_result_to_format_version_2(cli, llama, tmp_path):
    for version, flags in ((1, []), (2, ["--rotate"])):
        folder = tmp_path / str(version)
        cli("quantize", llama, "--scheme", "w4a16", "--algorithm", "rtn", *flags, "--no-verify", "--work-dir", folder)
        assert tiny.manifest(folder)["format_version"] == version
        assert cli("inspect", folder, "--json").json["format_version"] == version
        assert ("rotated" in cli("inspect", folder).out) == bool(flags)
    assert '"rotated"' not in (tmp_path / "1/quantization.json").read_text()


@pytest.mark.parametrize(
    ("family", "options", "most_error"),
    [
        ("llama", {"scheme": "w8a16"}, 0.04),
        ("qwen2-fused", {"scheme": "w4a16", "calib": CALIB}, 0.4),
        ("gpt", {"scheme": "w8a8", "static_activations": True, "calib": CALIB}, 0.06),
        ("llama", {"scheme": "w4a16", "algorithm": "rtn", "max_size": "100kB", "calib": CALIB}, 0.1),
        ("bert", {"scheme": "w8a8", "calib": CALIB}, 0.04),
        ("nezha", {"scheme": "w8a8", "static_activations": True, "calib": CALIB}, 0.06),
    ],
)
def test_every_path_computes_the_rotated_model(tmp_path, monkeypatch, family, options, most_error):
    exact = tiny.build(family)
    expected = tiny.output(exact)
    pq.quantize(exact, rotate=True, **options).save_pretrained(tmp_path)
    assert any(layer.get("rotated") for layer in tiny.manifest(tmp_path)["layers"].values())
    model = type(exact).from_pretrained(str(tmp_path))
    assert tiny.error(tiny.output(model), expected) < most_error
    assert tiny.error(tiny.output(tiny.layer_by_layer(model)), expected) < most_error
    monkeypatch.setenv("PADDLE_QUANT_KERNELS", "portable")
    assert tiny.error(tiny.output(type(exact).from_pretrained(str(tmp_path))), expected) < most_error


def test_it_spreads_an_outlier_that_a_static_scale_cannot_hold():
    random = np.random.default_rng(0)
    inputs = random.standard_normal((256, 128), np.float32)
    inputs[:, 5] *= 100
    layer = paddle.nn.Linear(128, 32)
    layer.weight.set_value(layer.weight.numpy() * (np.arange(128) != 5)[:, None])
    expected = layer(paddle.to_tensor(inputs)).numpy()
    errors = []
    for rotate in (False, True):
        model = pq.quantize(layer, "w8a8", [inputs], static_activations=True, algorithm="rtn", rotate=rotate)
        errors.append(tiny.error(model(paddle.to_tensor(inputs)).numpy(), expected))
    assert errors[1] < errors[0] / 3


def test_gradients_and_the_weight_are_those_of_the_float_layer():
    layer = paddle.nn.Linear(80, 16)
    model = pq.quantize(layer, "w8a16", rotate=True)
    with pytest.warns(UserWarning):
        assert tiny.error(model.weight.numpy(), layer.weight.numpy()) < 0.01
    gradients = []
    for each in (model, layer):
        inputs = paddle.ones([2, 80])
        inputs.stop_gradient = False
        each(inputs).sum().backward()
        gradients.append(inputs.grad.numpy())
    assert tiny.error(*gradients) < 0.01


@pytest.mark.parametrize("calib", [None, CALIB])
def test_training_computes_what_the_converted_model_does(calib):
    exact = tiny.build("llama")
    prepared = pq.prepare_qat(exact, "w4a16", calib, rotate=True)
    prepared.eval()
    trained = tiny.output(prepared)
    assert tiny.error(trained, tiny.output(exact)) < 0.4
    assert tiny.error(tiny.output(pq.convert(prepared)), trained) < 0.04


def test_calibration_by_hooks_sees_the_rotated_input():
    inputs = paddle.ones([4, 64])  # the rotation more than doubles its peak
    layer = paddle.nn.Sequential(paddle.nn.Linear(64, 16))
    ptq = pq.ImperativePTQ({"scheme": "w8a8", "rotate": True})
    model = ptq.quantize(layer)
    model(inputs)
    assert tiny.error(pq.convert(model)(inputs).numpy(), layer(inputs).numpy()) < 0.03


@pytest.mark.parametrize("format", ["onnx", "paddle", "compressed-tensors", "awq", "paddlenlp"])
def test_an_export_says_that_it_cannot_carry_it(tmp_path, format):
    family = "bert" if format in ("onnx", "paddle") else "llama"
    with pytest.raises(pq.QuantizationError, match="without --rotate"):
        pq.export(pq.quantize(tiny.build(family), "w4a16", rotate=True), tmp_path / "out", format)
    assert not list(tmp_path.iterdir())


def test_a_static_model_refuses_it(refused, tmp_path):
    paddle.jit.save(paddle.nn.Linear(64, 8), str(tmp_path / "net/inference"), [paddle.static.InputSpec([None, 64])])
    flags = ["--scheme", "w8a16", "--rotate", "--work-dir", tmp_path / "out"]
    assert "rotate does not apply" in refused("quantize", tmp_path / "net", *flags)


def test_from_pretrained_takes_it_in_a_recipe(llama):
    model = zoo.AutoModelForCausalLM.from_pretrained(str(llama), quantize=pq.Recipe("w8a8", rotate=True))
    assert model.llama.layers[0].self_attn.q_proj.spec.rotated


def test_a_state_dict_fits_only_a_model_that_is_rotated_alike():
    plain, rotated, other = (
        pq.quantize(tiny.build("llama", seed=seed), "w8a16", rotate=rotate)
        for seed, rotate in ((0, False), (0, True), (1, True))
    )
    for model, source in ((plain, rotated), (rotated, plain)):
        with pytest.raises(pq.QuantizationError, match="another size or recipe"):
            model.set_state_dict(source.state_dict())
    other.set_state_dict(rotated.state_dict())
    np.testing.assert_array_equal(tiny.output(other), tiny.output(rotated))
