"""`quantize` on convolutions."""

import numpy as np
import paddle
import pictures
import pytest
from paddle import nn
from pictures import error, noise, run_onnx
from plugged import Witness, installed

import paddle_quant_plugin as pq


def photos(seed, count=8):
    """Smooth, as photos are, so that neighbouring pixels correlate."""
    coarse = paddle.to_tensor(noise(count, 3, 4, 4, seed=seed))
    return nn.functional.interpolate(coarse, size=[16, 16], mode="bilinear").numpy()


CALIB = [photos(seed) for seed in range(6)]
X = photos(50)


def output(model):
    return model(paddle.to_tensor(X)).numpy()


def convolutions(model):
    return [layer for layer in model.sublayers() if hasattr(layer, "weight_bits")]


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16", "w4a16"])
def test_without_data_their_weights_are_stored_in_8_bits(scheme):
    exact = pictures.cnn()[:-1]
    small = pq.quantize(exact, scheme)
    assert [(layer.qweight.dtype, layer.weight_bits, layer.input_rounding) for layer in convolutions(small)] == [
        (paddle.int8, 8, None)
    ] * 4
    assert not any(isinstance(layer, nn.Conv2D) for layer in small.sublayers())
    assert 0 < error(output(small), output(exact)) < 0.02


@pytest.mark.parametrize(
    "options", [{}, {"stride": 2, "padding": 1}, {"dilation": 2, "padding": 2, "data_format": "NHWC"}]
)
def test_a_solver_gets_the_gram_matrix_of_the_patches(options):
    exact = pictures.randomized(nn.Conv2D(3, 5, 3, bias_attr=False, **options))
    batches = [x.transpose(0, 2, 3, 1) if "data_format" in options else x for x in CALIB]
    witness = Witness()
    with installed(witness.plugin):
        pq.quantize(exact, "w8a16", batches, algorithm="witness")
    ((problem, _),) = witness.solved
    outputs = exact(paddle.to_tensor(np.concatenate(batches))).numpy()
    energies = np.square(outputs).mean((0, 1, 2) if "data_format" in options else (0, 2, 3))
    np.testing.assert_allclose(np.diag(problem.weight.T @ problem.gram @ problem.weight), energies, rtol=1e-3)


def test_gptq_beats_rounding_to_nearest():
    exact = pictures.cnn()[:-3]
    solved, nearest = (pq.quantize(exact, "w8a16", calib, bits={"*": 4}) for calib in (CALIB, None))
    assert {layer.weight_bits for layer in convolutions(solved)} == {4}
    assert error(output(solved), output(exact)) < 0.7 * error(output(nearest), output(exact))


def four_bit_model(scheme):
    def block(convolution, channels):
        norm = pictures.randomized(nn.BatchNorm2D(channels))
        norm.weight.set_value(norm.weight * paddle.to_tensor(np.resize(np.float32([1, -1]), channels)))
        return convolution, norm, nn.ReLU()

    layers = *block(nn.Conv2D(3, 63, 3), 63), *block(nn.Conv2D(63, 255, 3, 2), 255)
    model = nn.Sequential(*layers, *block(nn.Conv2DTranspose(255, 4, 2, 2), 4))
    return pq.quantize(model, scheme, CALIB[:1], bits={"*": 4})


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8"])
def test_4_bit_convolutions_take_half_a_byte_a_weight_wherever_they_are_stored(tmp_path, scheme):
    small = four_bit_model(scheme)
    codes = np.concatenate([layer.qweight.numpy().ravel() for layer in convolutions(small)])
    assert (codes.dtype, codes.min(), codes.max()) == (np.int8, -8, 8 if scheme == "w8a8" else 7)  # w8a8 folds norms
    assert sum(each.numpy().nbytes for each in small.state_dict().values()) < 0.6 * codes.size

    for format in ("onnx", "paddle"):
        assert pq.export(small, tmp_path / format, format, examples=[X])["layers"] == {"int4": 3}
    for file in ("onnx/inference.onnx", "paddle/inference.pdiparams"):
        assert (tmp_path / file).stat().st_size < 0.7 * codes.size
    exported, operators = run_onnx(tmp_path / "onnx/inference.onnx", X)
    assert operators.count("QLinearConv") == (2 if scheme == "w8a8" else 0) and "Mod" not in operators
    assert error(exported, output(small)) < 0.02
    assert error(pictures.run_paddle(tmp_path / "paddle/inference.json", X), output(small)) < 0.02


def test_a_state_dict_with_a_byte_for_each_4_bit_code_still_loads():
    stored, other = four_bit_model("w8a8"), four_bit_model("w8a8")
    old = {name: each for name, each in stored.state_dict().items() if "qweight" not in name}
    old |= {
        f"{name}.qweight": layer.qweight for name, layer in stored.named_sublayers() if layer in convolutions(stored)
    }
    assert other.set_state_dict(old) == ([], [])
    np.testing.assert_array_equal(output(other), output(stored))
    with pytest.raises(pq.QuantizationError, match="another size or recipe"):
        other.set_state_dict(old | {"0.qweight": old["0.qweight"] * 0 + 100})


def test_with_data_w8a8_folds_the_norms_and_exports_to_integer_kernels(tmp_path):
    exact = pictures.cnn()
    small = pq.quantize(exact, "w8a8", CALIB)
    assert not any(isinstance(layer, nn.BatchNorm2D) for layer in small.sublayers())
    assert 0 < error(output(small), output(exact)) < 0.06
    pq.export(small, tmp_path / "onnx", "onnx", examples=[X])
    exported, operators = run_onnx(tmp_path / "onnx/inference.onnx", X)
    assert operators.count("QLinearConv") == 4
    assert error(exported, output(small)) < 0.02


def test_a_budget_leaves_a_convolution_and_its_norm_in_float():
    exact = pictures.cnn()[:-3]
    plain = error(output(pq.quantize(exact, "w8a8", CALIB)), output(exact))
    small = pq.quantize(exact, "w8a8", CALIB, eval=[X], max_drop=75 * plain)
    assert 0 < len(convolutions(small)) < 4
    assert error(output(small), output(exact)) <= 0.75 * plain


def test_transposed_and_shared_convolutions():
    shared = nn.Conv2D(6, 6, 3, padding=1)
    exact = pictures.randomized(nn.Sequential(nn.Conv2DTranspose(3, 6, 2, 2), shared, nn.ReLU(), shared))
    for calib in (None, CALIB):
        small = pq.quantize(exact, "w8a8", calib)
        assert small[1] is small[3] and len(convolutions(small)) == 2
        assert 0 < error(output(small), output(exact)) < 0.06
