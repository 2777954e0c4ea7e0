import numpy as np
import pytest

from paddle_quant_plugin.kernels import portable
from paddle_quant_plugin.kernels.operands import Matrix, Norm
from paddle_quant_plugin.kernels.threads import using_threads
from paddle_quant_plugin.numerics.weight import Grid, QuantizedWeight, WeightFormat, round_to_nearest


@pytest.mark.parametrize("seed", range(60))
def test_odd_shapes_match_the_portable_path(kernels, random_matrix, seed):
    random = np.random.default_rng(seed)
    largest = 900 if seed % 10 == 0 else 300
    inputs, outputs = random.integers(1, largest, 2).tolist()
    matrix = random_matrix(random, inputs, outputs)
    rows = random.standard_normal((random.choice([1, 2, 3, 7, 9, 25, 200]), inputs), np.float32)
    with using_threads(1 + seed % 3):
        actual = kernels.matmul(matrix, rows)
    tolerance = 3e-4 if matrix.precision == "int16" else 5e-5
    np.testing.assert_allclose(actual, portable.matmul(matrix, rows), atol=tolerance)


@pytest.mark.parametrize("outputs", [1, 33, 96, 97, 160, 200, 290])
@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize("format", [WeightFormat(4, 64, False), WeightFormat(5, 32), WeightFormat(6), WeightFormat(8)])
def test_decoding_in_streams_gives_the_bits_of_a_long_pass(kernels, format, precision, outputs):
    random = np.random.default_rng(outputs)
    weight = round_to_nearest(random.standard_normal((192, outputs), np.float32), format)
    matrix = Matrix.packed(weight, random.standard_normal(outputs, np.float32), precision)
    rows = random.standard_normal((9, 192), np.float32)
    expected = kernels.matmul(matrix, rows)
    for count in (1, 2):
        np.testing.assert_array_equal(kernels.matmul(matrix, rows[:count]), expected[:count])


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
@pytest.mark.parametrize("rows", [1, 11])
def test_extreme_products_do_not_saturate(kernels, bits, rows):
    top = 2**bits - 1
    codes = np.full((256, 40), top, np.uint8)
    grid = Grid(scales=np.ones((1, 40), np.float32), zeros=np.zeros((1, 40), np.uint8))
    weight = QuantizedWeight(codes, grid, WeightFormat(bits, symmetric=False))
    for sign in (1, -1):
        full = np.full((rows, 256), sign * 127, np.float32)
        assert (kernels.matmul(Matrix.packed(weight, None, "static", 1.0), full) == sign * 127 * top * 256).all()
        # 63.5 rounds to 64, which is the largest pair that the dynamic rounding can give.
        assert (kernels.matmul(Matrix.packed(weight), full / 2) == sign * 64 * top * 256).all()


@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.012), ("int16", 1e-4)])
def test_activation_precision_is_what_the_docs_say(kernels, precision, limit):
    random = np.random.default_rng(0)
    weight = round_to_nearest(random.standard_normal((512, 64), np.float32), WeightFormat(8))
    rows = random.standard_normal((16, 512), np.float32)
    exact = rows.astype(np.float64) @ ((weight.codes - 128.0) * weight.grid.scales)
    actual = kernels.matmul(Matrix.packed(weight, precision=precision), rows)
    assert np.linalg.norm(actual - exact) < limit * np.linalg.norm(exact)


@pytest.mark.parametrize("precision", ["int8", "int16", "static"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_activation_spoils_its_own_row_alone(kernels, precision, value):
    matrix = Matrix.packed(round_to_nearest(np.ones((70, 3), np.float32), WeightFormat(8)), None, precision, 0.1)
    rows = np.zeros((2, 70), np.float32)
    rows[0, 5] = value
    output = kernels.matmul(matrix, rows)
    assert not np.isfinite(output[0]).any()
    assert (output[1] == 0).all()


@pytest.mark.parametrize(
    "rows", [np.ones((2, 9), "f"), np.ones((2, 8)), np.ones((2, 16), "f")[:, ::2], np.ones(8, "f")]
)
def test_a_wrong_input_raises(kernels, rows):
    with pytest.raises((TypeError, ValueError), match="input must"):
        kernels.matmul(Matrix(np.ones((8, 4), np.float32)), rows)


@pytest.mark.parametrize(
    "format",
    [
        WeightFormat(8),
        WeightFormat(8, 48, False),
        WeightFormat(4),
        WeightFormat(4, 128, False),
        WeightFormat(5, 32),
        WeightFormat(6),
    ],
)
def test_packing_loses_nothing(format):
    weight = round_to_nearest(np.random.default_rng(0).standard_normal((201, 75), np.float32), format)
    again = Matrix.packed(weight).unpack()
    np.testing.assert_array_equal(again.codes, weight.codes)
    np.testing.assert_array_equal(again.dequantize(), weight.dequantize())


@pytest.mark.parametrize("seed", range(12))
def test_a_look_up_gives_the_columns_that_numpy_unpacks(kernels, random_matrix, seed):
    random = np.random.default_rng(seed)
    inputs, outputs = random.integers(1, 200, 2).tolist()
    matrix = random_matrix(random, inputs, outputs)
    while not matrix.layout:
        matrix = random_matrix(random, inputs, outputs)
    columns = np.array([outputs - 1, 0, *random.integers(outputs, size=3 * seed)])
    np.testing.assert_array_equal(kernels._look_up(matrix, columns), matrix.unpack().dequantize().T[columns])
    for outside in (-1, outputs):
        with pytest.raises(ValueError, match="columns that it has"):
            kernels._look_up(matrix, np.array([outside]))


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 5), (3, 7, 100), (0, 16)])
def test_a_norm_alone_follows_its_formula(kernels, shape, centered):
    random = np.random.default_rng(0)
    rows = random.standard_normal(shape, np.float32) + 1
    weight, bias = random.standard_normal((2, shape[-1]), np.float32)
    deviations = rows - centered * rows.mean(-1, keepdims=True)
    expected = deviations / np.sqrt((deviations**2).mean(-1, keepdims=True) + 0.1) * (weight + 1) + bias
    actual = kernels._normalize(Norm(weight, bias, centered, 0.1, 1.0), rows)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    with pytest.raises(ValueError, match="norm's bias"):
        kernels._normalize(Norm(weight, bias[1:], centered, 0.1), rows)
