from dataclasses import replace

import numpy as np
import pytest

from paddle_quant_plugin.algorithms import gptq
from paddle_quant_plugin.algorithms.clipping import search_clipping
from paddle_quant_plugin.algorithms.gptq import two_sided_gptq
from paddle_quant_plugin.algorithms.problem import Problem, find_scales, rescale_problem, solve
from paddle_quant_plugin.algorithms.scaling import AWQ, SMOOTHQUANT
from paddle_quant_plugin.numerics.activations import fake_quantize_activations
from paddle_quant_plugin.numerics.weight import WeightFormat, min_max_grid, round_to_nearest

INT4 = WeightFormat(4, 64, False)
RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.standard_normal((200, 48), np.float32)
CORRELATIONS = np.eye(200) + RANDOM.standard_normal((200, 12)) @ RANDOM.standard_normal((12, 200)) / 3
CHANNEL_SIZES = np.where(np.arange(200) % 37, 1, 25)  # a few channels are outliers
MIX = CORRELATIONS * CHANNEL_SIZES
SEEN = (RANDOM.standard_normal((4000, 200)) @ MIX).astype(np.float32)
UNSEEN = (RANDOM.standard_normal((4000, 200)) @ MIX).astype(np.float32)


def problem(format=INT4, inputs=SEEN, **options):
    return Problem(WEIGHT, format, inputs.T @ inputs / len(inputs), np.abs(inputs).max(0), len(inputs), **options)


def error(chain, format=INT4, activations="int8"):
    """On inputs that the algorithms never saw, rounded as the kernels round them."""
    posed = problem(format, activations=activations)
    scales = find_scales(chain, posed)
    inputs = fake_quantize_activations(UNSEEN / scales, activations, 64, np.abs(SEEN / scales).max() / 127)
    return np.linalg.norm(inputs @ solve(chain, rescale_problem(posed, scales)).dequantize() - UNSEEN @ WEIGHT)


def test_each_algorithm_beats_rounding_to_nearest():
    nearest = error([])
    assert error([AWQ]) < 0.6 * nearest
    assert error([gptq.GPTQ]) < 0.4 * nearest
    assert error([AWQ, gptq.GPTQ]) < error([AWQ])
    for activations in ("int8", "static"):
        assert error([SMOOTHQUANT], WeightFormat(8), activations) < 0.7 * error([], WeightFormat(8), activations)


def test_gptq_equals_least_squares_solved_afresh_at_every_step():
    posed = problem()
    grid = min_max_grid(WEIGHT, INT4)
    hessian = posed.gram.astype(np.float64) + np.diag(gptq.damping(posed))
    order = np.argsort(-posed.gram.diagonal())
    weight = WEIGHT.astype(np.float64)
    codes = np.zeros(WEIGHT.shape)
    errors = np.zeros(WEIGHT.shape)
    for step, row in enumerate(order):
        done = order[:step]
        rest = order[step:]
        corrections = np.linalg.solve(hessian[np.ix_(rest, rest)], hessian[np.ix_(rest, done)] @ errors[done])
        target = weight[row] + corrections[0]
        scale = grid.scales[row // 64]
        zero = grid.zeros[row // 64]
        codes[row] = np.clip(np.rint(target / scale) + zero, 0, 15)
        errors[row] = weight[row] - (codes[row] - zero) * scale
    assert (gptq.round_gptq(posed, grid).codes == codes).mean() > 0.99


def test_two_sided_rounding_spares_the_directions_that_the_answer_depends_on():
    random = np.random.default_rng(1)
    head = random.standard_normal((48, 3))
    gradients = (random.standard_normal((4000, 3)) @ head.T).astype(np.float32)

    def error_of_answers(chain):
        return np.linalg.norm(UNSEEN @ (solve(chain, problem()).dequantize() - WEIGHT) @ head)

    for_the_answer = two_sided_gptq(gradients.T @ gradients / len(gradients), len(gradients))
    assert error_of_answers([gptq.GPTQ, for_the_answer]) < 0.7 * error_of_answers([gptq.GPTQ])


def test_two_sided_rounding_is_gptq_when_all_directions_count_alike():
    posed = problem()
    grid = min_max_grid(WEIGHT, INT4)
    codes = two_sided_gptq(np.eye(48, dtype=np.float32), 4000).round(posed, grid).codes
    assert (codes == gptq.round_gptq(posed, grid).codes).mean() > 0.99


def test_gptq_costs_are_what_the_remaining_inputs_cannot_explain():
    posed = problem()
    hessian = posed.gram.astype(np.float64) + np.diag(gptq.damping(posed))
    order = np.argsort(-posed.gram.diagonal())
    expected = np.empty(len(order))
    for step, row in enumerate(order):
        rest = order[step:]
        expected[row] = 1 / np.linalg.inv(hessian[np.ix_(rest, rest)])[0, 0]
    np.testing.assert_allclose(gptq.remaining_costs(posed), expected, rtol=1e-3)


def test_clipping_sacrifices_a_large_weight_on_an_unused_input():
    weight = WEIGHT.copy()
    weight[3] = 12
    inputs = SEEN.copy()
    inputs[:, 3] = 0

    def error_of_first_group(grid):
        rounded = round_to_nearest(weight, INT4, grid).dequantize()
        return np.linalg.norm(inputs[:, :64] @ (rounded - weight)[:64])

    clipped = search_clipping(replace(problem(inputs=inputs), weight=weight))
    assert error_of_first_group(clipped) < 0.8 * error_of_first_group(min_max_grid(weight, INT4))


def test_channels_with_one_source_get_one_scale():
    scales = find_scales([AWQ, SMOOTHQUANT], problem(sources=np.arange(200) % 50))
    np.testing.assert_array_equal(scales[:50], scales[150:])
    assert scales.max() > 1.1


@pytest.mark.parametrize("inputs", [np.zeros((50, 200), np.float32), np.tile(SEEN[:1], (5000, 1))])
def test_degenerate_inputs_do_little_harm(inputs):
    posed = problem(inputs=inputs)
    scales = find_scales([AWQ], posed)
    rounded = solve([AWQ, gptq.GPTQ], rescale_problem(posed, scales)).dequantize() / scales[:, None]
    assert np.linalg.norm(rounded - WEIGHT) < 0.25 * np.linalg.norm(WEIGHT)


@pytest.mark.parametrize(
    ("off_diagonal", "note"), [(1.5, "raised its damping"), (1e6, "fell back to round-to-nearest")]
)
def test_gptq_names_its_fallbacks(off_diagonal, note):
    gram = np.eye(200, dtype=np.float32)
    gram[0, 1] = gram[1, 0] = off_diagonal
    posed = replace(problem(), gram=gram)
    assert np.isfinite(solve([gptq.GPTQ], posed).dequantize()).all()
    assert note in posed.notes[0]
