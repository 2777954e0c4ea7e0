import numpy as np
import pytest

from paddle_quant_plugin.kernels import portable
from paddle_quant_plugin.kernels.operands import DRAW, SamplingSettings
from paddle_quant_plugin.kernels.threads import using_threads


def draws_of(sample, settings, logits, uniform):
    draws = np.zeros(len(logits), DRAW)
    draws["uniform"] = uniform
    sample(settings, np.ascontiguousarray(logits, np.float32), draws)
    return draws


@pytest.mark.parametrize("seed", range(24))
def test_a_draw_matches_the_one_that_sorts(kernels, seed):
    random = np.random.default_rng(seed)
    logits = random.standard_normal((16, random.choice([1, 7, 100, 3001]))) * random.choice([0.01, 1, 4, 30])
    if seed % 3 == 0:
        logits = logits.round()  # ties
    if seed % 4 == 0:
        logits[:, 1::3] = -np.inf
    settings = SamplingSettings(
        random.choice([0.3, 0.7, 2]), int(random.choice([0, 0, 1, 5, 9999])), random.choice([0, 0.37, 0.91, 1])
    )
    uniform = random.random(len(logits))
    with using_threads(1 + seed % 3):
        native = draws_of(kernels._sample, settings, logits, uniform)
    oracle = draws_of(portable.sample, settings, logits, uniform)
    np.testing.assert_array_equal(native["token"], oracle["token"])
    np.testing.assert_allclose(native["log_probability"], oracle["log_probability"], atol=1e-4)


def test_evenly_spread_numbers_give_each_kept_token_its_share(kernels):
    logits = np.tile(np.log([0.1, 0.5, 0.05, 0.35]), (1700, 1))
    draws = draws_of(kernels._sample, SamplingSettings(top_p=0.8), logits, (np.arange(1700) + 0.5) / 1700)
    assert np.bincount(draws["token"]).tolist() == [0, 1000, 0, 700]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_not_finite_gives_no_token(kernels, bad):
    logits = np.zeros((2, 50))
    logits[1, 37] = bad
    assert draws_of(kernels._sample, SamplingSettings(top_p=0.5), logits, 0.001)["token"].tolist() == [0, -1]
