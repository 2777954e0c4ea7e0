import numpy as np
import pytest

from paddle_quant_plugin.numerics.weight import WeightFormat, pack_nibbles, round_to_nearest, unpack_nibbles

FORMATS = [WeightFormat(8), WeightFormat(4), WeightFormat(4, 128, False), WeightFormat(4, -1, False)]


def test_values_worked_by_hand():
    symmetric = round_to_nearest(np.array([[-127.0], [0.4], [63.6]], np.float32), WeightFormat(8))
    assert symmetric.codes.ravel().tolist() == [1, 128, 192]
    assert symmetric.grid.scales.item() == 1
    asymmetric = round_to_nearest(np.array([[-1.5], [0], [1.1], [6]], np.float32), WeightFormat(4, 16, False))
    assert asymmetric.codes.ravel().tolist() == [0, 3, 5, 15]
    assert asymmetric.dequantize().ravel().tolist() == [-1.5, 0, 1, 6]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("size", [1e-12, 0.02, 1e12])
def test_error_is_half_a_step_at_any_magnitude_and_in_a_ragged_group(format, size):
    weight = np.random.default_rng(0).standard_normal((200, 9), np.float32) * np.float32(size)
    rounded = round_to_nearest(weight, format)
    groups = [slice(0, 128), slice(128, 200)] if format.group_size > 0 else [slice(None)]
    assert rounded.grid.scales.shape == (len(groups), 9)
    for rows in groups:
        part = weight[rows]
        step = np.abs(part).max(0) / (2 ** (format.bits - 1) - 1) if format.symmetric else np.ptp(part, axis=0) / 15
        assert (np.abs(rounded.dequantize()[rows] - part) <= 0.52 * step).all()


def test_nibbles_of_an_odd_length():
    codes = np.array([[1], [2], [15]], np.uint8)
    assert pack_nibbles(codes).tolist() == [[0x21], [0x0F]]
    assert unpack_nibbles(pack_nibbles(codes), 3).tolist() == codes.tolist()
