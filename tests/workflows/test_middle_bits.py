"""The 5 and 6 bits that a language model's budget chooses."""

import numpy as np
import onnxruntime
import paddle
import paddlenlp.transformers as zoo
import pytest
import tiny

import paddle_quant_plugin as pq

CALIB = list(tiny.ids(8, 48, seed=3).numpy())


@pytest.fixture(scope="module")
def exact():
    return tiny.build("llama", intermediate_size=128)


@pytest.fixture(scope="module")
def folder(exact, tmp_path_factory):
    folder = tmp_path_factory.mktemp("middle-bits")
    pq.quantize(exact, "w4a16", CALIB, algorithm="rtn", max_size="82kB").save_pretrained(folder)
    return folder


def load(folder):
    return zoo.AutoModelForCausalLM.from_pretrained(str(folder))


def layers_of(folder, bits):
    layers = tiny.manifest(folder)["layers"]
    return [name for name, layer in layers.items() if layer["format"]["bits"] == bits and layer["kind"] == "linear"]


@pytest.mark.parametrize("bits", [5, 6])
def test_they_are_stored_as_documented(exact, folder, bits):
    assert tiny.manifest(folder)["format_version"] == 2
    name = layers_of(folder, bits)[0] + ".weight"
    weight = exact.state_dict()[name].numpy()
    tensors = tiny.tensors(folder)
    nibbles, higher = np.split(tensors[name].astype(int), [len(weight) // 2])
    codes = np.zeros(weight.shape, int)
    for row in range(len(weight)):
        codes[row] = nibbles[row // 2] >> 4 * (row % 2) & 15
        for extra, bit_rows in enumerate(np.split(higher, bits - 4)):
            codes[row] += (bit_rows[row // 8] >> row % 8 & 1) << 4 + extra
    scales = tensors[f"{name}@scales"].astype("f").repeat(64, 0)
    assert (abs((codes - 2 ** (bits - 1)) * scales - weight) <= 0.53 * scales).all()


def test_every_path_computes_the_same_model(folder, monkeypatch):
    fused = tiny.output(load(folder))
    assert tiny.error(tiny.output(tiny.layer_by_layer(load(folder))), fused) < 0.04
    monkeypatch.setenv("PADDLE_QUANT_KERNELS", "portable")
    assert tiny.error(tiny.output(load(folder)), fused) < 0.04


def test_they_lose_less_than_4_and_8_bits_of_the_same_size(exact, folder, monkeypatch):
    monkeypatch.setattr("paddle_quant_plugin.workflows.dynamic.promotions.MIDDLE_BITS", ())
    mixed = pq.quantize(exact, "w4a16", CALIB, algorithm="rtn", max_size="82kB")
    expected = tiny.output(exact)
    assert tiny.error(tiny.output(load(folder)), expected) < 0.85 * tiny.error(tiny.output(mixed), expected)


def test_exports_hold_the_same_values_in_8_bits(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_QUANT_KERNELS", "portable")
    model = load(folder)
    pq.export(folder, tmp_path / "tensors", "compressed-tensors")
    assert tiny.error(tiny.output(load(tmp_path / "tensors")), tiny.output(model)) < 1e-3

    part = paddle.nn.Sequential(model.llama.layers[0].mlp.up_proj)
    assert part[0].spec.format.bits in (5, 6)
    states = np.random.default_rng(0).standard_normal((4, 64), np.float32)
    pq.export(part, tmp_path / "onnx", "onnx", examples=[states])
    session = onnxruntime.InferenceSession(next((tmp_path / "onnx").glob("*.onnx")))
    answer = session.run(None, {session.get_inputs()[0].name: states})[0]
    assert tiny.error(answer, part(paddle.to_tensor(states)).numpy()) < 0.04


@pytest.mark.parametrize(("family", "group_size", "size"), [("llama", 48, "90kB"), ("bert", 64, "135kB")])
def test_odd_groups_and_encoders_go_straight_to_8_bits(tmp_path, family, group_size, size):
    pq.quantize(tiny.build(family), "w4a16", CALIB, max_size=size, group_size=group_size).save_pretrained(tmp_path)
    assert layers_of(tmp_path, 8) and not layers_of(tmp_path, 5) + layers_of(tmp_path, 6)
