import numpy as np
import paddle
import pytest
import tiny
from paddle import nn

import paddle_quant_plugin as pq


def network():
    paddle.seed(0)
    return nn.Sequential(nn.Linear(128, 250), nn.ReLU(), nn.Linear(250, 60))


def batches(seed, count=8):
    random = np.random.default_rng
    return [
        (random(seed + each).standard_normal((128, 8)) @ random(0).standard_normal((8, 128))).astype(np.float32)
        for each in range(count)
    ]


def error(model, exact):
    inputs = paddle.to_tensor(batches(100)[0])
    return tiny.error(model(inputs).numpy(), exact(inputs).numpy())


@pytest.mark.parametrize(("scheme", "limit", "share"), [("w8a8", 0.02, 0.3), ("w8a16", 0.01, 0.3), ("int4", 0.2, 0.17)])
def test_integers_in_memory_and_the_original_untouched(scheme, limit, share):
    exact = network()
    small = pq.quantize(exact, scheme)
    assert 0 < error(small, exact) < limit
    assert type(exact[0]) is nn.Linear and exact.training
    sizes = [sum(each.numpy().nbytes for each in model.state_dict().values()) for model in (small, exact)]
    assert sizes[0] < share * sizes[1]


def test_calibration_takes_a_data_loader_with_labels():
    exact, inputs = network(), paddle.to_tensor(np.concatenate(batches(1)))
    loader = paddle.io.DataLoader(paddle.io.TensorDataset([inputs, paddle.zeros([len(inputs), 1])]), batch_size=64)
    assert error(pq.quantize(exact, "w4a16", calib=loader), exact) < 0.4 * error(pq.quantize(exact, "w4a16"), exact)
    assert error(pq.quantize(exact, "w8a8", calib=iter(batches(1)), static_activations=True), exact) < 0.03


def test_a_budget_raises_layers():
    exact = network()
    assert error(pq.quantize(exact, "w4a16", batches(1), eval=batches(50), max_drop=1, algorithm="rtn"), exact) < 0.011


def test_a_lone_layer_a_shared_layer_and_a_padding_row():
    linear, inputs = nn.Linear(8, 8), paddle.ones([3, 2, 8])
    for exact in (linear, nn.Sequential(linear, nn.Tanh(), linear)):
        assert tiny.error(pq.quantize(exact, "w8a16")(inputs).numpy(), exact(inputs).numpy()) < 0.02
    embedding, ids = nn.Embedding(9, 5, padding_idx=2), paddle.to_tensor([2, 3])
    embedding.weight.set_value(paddle.ones([9, 5]))
    np.testing.assert_allclose(pq.quantize(embedding)(ids).numpy(), embedding(ids).numpy(), atol=1e-4)


def test_layers_left_in_float_are_named(caplog):
    model = nn.Sequential(nn.Conv1D(1, 2, 3), nn.Flatten(), nn.Linear(8, 4))
    assert pq.quantize(model, inplace=True) is model
    assert "0 (Conv1D layers are not supported)" in caplog.text


def test_gradients_reach_the_input_and_the_bias():
    results = []
    for model in (pq.quantize(network(), "w8a16"), network()):
        inputs = paddle.to_tensor(batches(1)[0], stop_gradient=False)
        model(inputs).square().sum().backward()
        results.append((inputs.grad.numpy(), model[0].bias.grad.numpy()))
    assert all(tiny.error(actual, expected) < 0.1 for actual, expected in zip(*results, strict=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pq.quantize(pq.quantize(network())), "already quantized"),
        (lambda: pq.quantize(nn.ReLU()), "nothing to quantize"),
        (lambda: pq.quantize("folder"), "Expected a paddle.nn.Layer"),
        (lambda: pq.quantize(network(), "w4a61"), "Did you mean w4a16"),
        (lambda: pq.quantize(network(), algorithm="gptq"), "needs data"),
        (lambda: pq.quantize(network(), calib=[]), "no usable sample"),
        (lambda: pq.quantize(network(), calib=[np.ones((2, 5), "f")]), "fails on calibration batch 1"),
        (lambda: pq.quantize(network(), calib=[np.full((2, 128), np.nan)]), "input of 0 is NaN"),
        (lambda: pq.quantize(network(), grupsize=32), "no option 'grupsize'"),
        (lambda: pq.quantize(network(), exclude="absent"), "matches no layer"),
    ],
)
def test_bad_requests(call, message):
    with pytest.raises(pq.QuantizationError, match=message):
        call()


def test_a_weight_norm_is_folded_and_a_spectral_norm_is_named(caplog):
    exact = network()
    nn.utils.weight_norm(exact[0], dim=1)
    nn.utils.spectral_norm(exact[2])
    exact.eval()
    with paddle.no_grad():
        exact(paddle.to_tensor(batches(0)[0]))
    model = pq.quantize(exact, "w8a16")
    assert model[0].spec.format.bits == 8 and 0 < error(model, exact) < 0.02
    assert "its weight is computed at each call" in caplog.text


def test_a_plain_function_as_forward_calls_the_quantized_layers():
    exact = network()
    inner = exact.forward
    exact.forward = lambda x: 2 * inner(x) + exact[2](exact[0](x))
    assert 1e-4 < error(pq.quantize(exact, "w8a16"), exact) < 0.02
