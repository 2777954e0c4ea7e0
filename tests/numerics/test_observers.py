import numpy as np
import pytest

from paddle_quant_plugin.numerics.observers import OBSERVERS, Observed, bin_counts

BY_NAME = {observer.name: observer for observer in OBSERVERS}
VALUES = np.random.default_rng(0).laplace(size=(20, 100_000)).astype(np.float32)


def observe(values):
    return Observed.from_bins(sum(map(bin_counts, values)), np.abs(values).max(1))


def threshold(name, values=VALUES):
    return 127 * BY_NAME[name].step(observe(values))


def test_abs_max_and_percentile_match_numpy():
    assert threshold("abs_max") == pytest.approx(np.abs(VALUES).max())
    assert threshold("percentile") == pytest.approx(np.quantile(np.abs(VALUES), 0.99999), rel=0.01)


def test_moving_average_weighs_later_samples_more():
    assert threshold("moving_average", np.array([[1], [2]], np.float32)) == pytest.approx((0.9 + 2) / 1.9)


def test_mse_is_as_good_as_a_search_on_the_values_themselves():
    def loss(limit):
        return np.square(np.clip(np.rint(VALUES * 127 / limit), -127, 127) * limit / 127 - VALUES).mean()

    assert loss(threshold("mse")) <= 1.02 * min(map(loss, np.linspace(6, 16, 11)))


def test_kl_cuts_an_outlier_and_keeps_the_bulk():
    values = VALUES.copy()
    values[0, 0] = 100
    assert np.quantile(np.abs(values), 0.99) < threshold("kl", values) < 30


@pytest.mark.parametrize("name", BY_NAME)
def test_constant_inputs_give_usable_steps(name):
    assert 0 < threshold(name, np.zeros((2, 8), np.float32)) < np.inf
    assert threshold(name, np.full((2, 8), 3, np.float32)) == pytest.approx(3, rel=0.02)
