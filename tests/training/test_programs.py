import numpy as np
import paddle
import pictures
import pytest
from paddle import nn, static
from pictures import error, noise

import paddle_quant_plugin as pq

PLACE = paddle.CPUPlace()
X, LABELS = pictures.colour_images(32, 0)
FEED = {"x": pictures.preprocessed(X)[:, :, :6, :6].copy(), "y": LABELS[:, None]}
CONFIGS = [
    {},
    {"weight_quantize_type": "channel_wise_abs_max", "activation_quantize_type": "moving_average_abs_max"},
    {"activation_quantize_type": "range_abs_max", "window_size": 4},
]


def build(trains):
    paddle.seed(0)  # from about one start in a hundred, 20 steps are too few even in float
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), paddle.utils.unique_name.guard():
        x, y = static.data("x", [None, 3, 6, 6]), static.data("y", [None, 1], "int64")
        logits = nn.Sequential(nn.Conv2D(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 4))(x)
        loss = nn.functional.cross_entropy(logits, y)
        if trains:
            paddle.optimizer.Adam(0.01).minimize(loss)
    return main, startup, logits, loss


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("config", CONFIGS)
def test_train_freeze_and_store_int8(legacy, config, tmp_path):
    with pictures.static_mode(legacy):
        (main, startup, _, loss), (test, _, logits, _) = build(True), build(False)
        executor, scope = static.Executor(PLACE), static.global_scope()
        executor.run(startup)
        main = pq.quant_aware(main, scope, PLACE, config, for_test=False, loss_name="loss")
        test = pq.quant_aware(test, scope, PLACE, config, for_test=True)
        losses = [float(executor.run(main, FEED, [loss])[0]) for _ in range(20)]
        assert losses[-1] < 0.1 * losses[0]
        (expected,) = executor.run(test, FEED, [logits])
        frozen, integers = pq.convert(test, scope, PLACE, config, save_int8=True)
        assert error(executor.run(frozen, FEED, [logits])[0], expected) < 1e-3
        stored = [
            np.array(scope.find_var(x.name).get_tensor())
            for x in integers.list_vars()
            if x.persistable and "int8" in str(x.dtype).lower()
        ]
        assert sorted((each.shape, np.abs(each).max()) for each in stored) == [((8, 3, 3, 3), 127), ((128, 4), 127)]
        if not legacy:
            (x,) = (op.result(0) for op in integers.global_block().ops if op.attrs().get("name") == "x")
            static.save_inference_model(str(tmp_path / "model"), [x], [logits], executor, program=integers)
            assert error(pictures.run_paddle(tmp_path / "model.json", FEED["x"]), expected) < 1e-3
            assert (tmp_path / "model.pdiparams").stat().st_size < 0.45 * 4 * (216 + 512)


def rounded(values, peak):
    return np.clip(np.round(values / peak * 127), -127, 127) * peak / 127


@pytest.mark.parametrize(
    ("kind", "peak"), [("abs_max", None), ("range_abs_max", 2), ("moving_average_abs_max", (4 / 4 + 2 / 2 + 1) / 1.75)]
)
def test_calibrated_ranges_and_arithmetic(kind, peak):
    config, x = {"activation_quantize_type": kind, "window_size": 2, "moving_rate": 0.5}, noise(5, 16)
    with pictures.static_mode():
        main, startup = static.Program(), static.Program()
        with static.program_guard(main, startup):
            layer = nn.Linear(16, 3)
            output = layer(static.data("x", [None, 16]))
        executor, scope = static.Executor(PLACE), static.global_scope()
        executor.run(startup)
        weight = np.array(scope.find_var(layer.weight.name).get_tensor())
        executor.run(main, {"x": x}, [output])
        main = pq.quant_post(main, scope, PLACE, config)
        if peak:
            with pytest.raises(pq.QuantizationError, match="No data"):
                pq.convert(main, scope, PLACE, config)
        for size in (4, 2, 1):
            (seen,) = executor.run(main, {"x": np.full((1, 16), size, "f")}, [output])
        np.testing.assert_allclose(
            seen[0], rounded(1, peak or 1) * rounded(weight, np.abs(weight).max()).sum(0), atol=1e-5
        )
        frozen, integers = pq.convert(main, scope, PLACE, config)
        expected = rounded(x, peak or np.abs(x).max()) @ rounded(weight, np.abs(weight).max())
        for _ in range(2):
            np.testing.assert_allclose(executor.run(frozen, {"x": x}, [output])[0], expected, atol=1e-5)
        assert integers is None


@pytest.mark.parametrize(
    ("legacy", "method", "peak"),
    [
        (False, "range_abs_max", 2),
        (True, "range_abs_max", 2),
        (False, "moving_average_abs_max", (4 / 4 + 2 / 2 + 1) / 1.75),
        (True, "moving_average_abs_max", (1 / 8 + 4 / 4 + 2 / 2 + 1) / 1.875),  # Paddle's passes start from a 1
    ],
)
def test_weights_freeze_on_their_tracked_range(legacy, method, peak):
    config = {"weight_quantize_type": method, "window_size": 2, "moving_rate": 0.5}
    x = noise(5, 16)
    weight = np.linspace(-1, 0.9, 48, dtype="float32").reshape(16, 3)
    with pictures.static_mode(legacy), static.scope_guard(static.Scope()):
        main, startup = static.Program(), static.Program()
        with static.program_guard(main, startup):
            layer = nn.Linear(16, 3)
            output = layer(static.data("x", [None, 16]))
        executor, scope = static.Executor(PLACE), static.global_scope()
        executor.run(startup)
        main = pq.quant_post(main, scope, PLACE, config)
        with pytest.raises(pq.QuantizationError, match="No data"):
            pq.convert(main, scope, PLACE, config)

        for size in (4, 2, 1):  # the weight shrinks, so its tracked range is not its own peak
            scope.find_var(layer.weight.name).get_tensor().set(size * weight, PLACE)
            executor.run(main, {"x": x}, [output])
        frozen, integers = pq.convert(main, scope, PLACE, config, save_int8=True)

        expected = rounded(x, np.abs(x).max()) @ rounded(weight, peak)
        np.testing.assert_allclose(executor.run(frozen, {"x": x}, [output])[0], expected, atol=1e-4)
        (name,) = (each.name for each in integers.list_vars() if each.persistable and "int8" in str(each.dtype).lower())
        np.testing.assert_array_equal(np.array(scope.find_var(name).get_tensor()), np.round(weight / peak * 127))


def test_the_optimizer_may_come_afterwards():
    with pictures.static_mode():
        main, startup, _, loss = build(False)
        with static.program_guard(pq.quant_aware(main), startup):
            paddle.optimizer.Adam(0.01).minimize(loss)
        executor = static.Executor(PLACE)
        executor.run(startup)
        losses = [float(executor.run(main, FEED, [loss])[0]) for _ in range(20)]
        assert losses[-1] < 0.1 * losses[0]
        with pytest.raises(pq.QuantizationError, match="training program"):
            pq.convert(main)
        with pytest.raises(pq.QuantizationError, match="weight_quantize_type"):
            pq.quant_aware(build(False)[0], config={"weight_quantize_type": "best"})


@pytest.mark.parametrize("legacy", [False, True])
def test_not_quant_pattern_leaves_a_layer_in_float(legacy):
    x = noise(5, 16)
    with pictures.static_mode(legacy):
        main, startup = static.Program(), static.Program()
        with static.program_guard(main, startup):
            data = static.data("x", [None, 16])
            rounded = nn.Linear(16, 3)(data)
            with static.name_scope("head"):
                kept = nn.Linear(16, 3, weight_attr=paddle.ParamAttr(name="head_weight"))(data)
        executor = static.Executor(PLACE)
        executor.run(startup)
        before = executor.run(main, {"x": x}, [rounded, kept])
        main = pq.quant_aware(main, config={"not_quant_pattern": ["head"]}, for_test=True)
        after = executor.run(main, {"x": x}, [rounded, kept])
    assert error(after[0], before[0]) > 1e-3 and error(after[1], before[1]) < 1e-6


def test_a_frozen_residual_program_is_right_in_the_default_predictor(tmp_path):
    x = noise(2, 3, 16, 16)
    with pictures.static_mode():
        main, startup = static.Program(), static.Program()
        with static.program_guard(main, startup):
            data = static.data("x", [None, 3, 16, 16])
            first = nn.functional.relu(nn.Conv2D(3, 64, 3, padding=1)(data))
            result = nn.Conv2D(64, 64, 3, padding=1)(first) + first
        executor = static.Executor(PLACE)
        executor.run(startup)
        config = {"activation_quantize_type": "moving_average_abs_max"}
        executor.run(pq.quant_post(main, config=config), {"x": x}, [result])
        frozen, _ = pq.convert(main, config=config)
        (expected,) = executor.run(frozen, {"x": x}, [result])
        static.save_inference_model(str(tmp_path / "model"), [data], [result], executor, program=frozen)
    assert error(pictures.run_paddle(tmp_path / "model.json", x), expected) < 0.01
