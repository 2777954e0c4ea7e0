"""The accelerator's code runs here on Paddle's CPU operators. The last test needs a card."""

import numpy as np
import paddle
import paddlenlp.transformers as zoo
import pytest
import tiny

import paddle_quant_plugin as pq
from paddle_quant_plugin.kernels import cuda_layout
from paddle_quant_plugin.numerics.algebra import using_algebra
from paddle_quant_plugin.numerics.weight import Grid, QuantizedWeight
from paddle_quant_plugin.runtime import devices
from paddle_quant_plugin.runtime.ranks import Ranks
from paddle_quant_plugin.workflows.dynamic.building import accelerate


@pytest.mark.parametrize("architecture", cuda_layout.ARCHITECTURES)
@pytest.mark.parametrize(("bits", "group"), [(8, -1), (4, -1), (4, 64), (8, 128)])
def test_our_packing_is_paddles(architecture, bits, group):
    top = 2 ** (bits - 1) - 1
    codes = np.random.default_rng(0).integers(-top, top + 1, (256, 192))
    codes[::64] = top  # so that Paddle finds a scale of 1
    theirs, scales = paddle.nn.quant.weight_quantize(
        paddle.to_tensor(codes, "float16"), f"weight_only_int{bits}", architecture, group
    )
    weight = QuantizedWeight((codes + top + 1).astype(np.uint8), Grid(None, None), pq.WeightFormat(bits, group))
    np.testing.assert_array_equal(cuda_layout.pack(weight), theirs.numpy())
    assert scales.shape == ([192] if group < 0 else [256 // group, 192]) and (scales.numpy() == 1).all()


@pytest.mark.parametrize("family", ["llama", "gpt", "bert"])
@pytest.mark.parametrize("recipe", ["w8a16", {"scheme": "w4a16", "group_size": 48}])
def test_dequantizing_on_the_device_gives_the_portable_result(family, recipe, monkeypatch, tmp_path):
    monkeypatch.setenv("PADDLE_QUANT_KERNELS", "portable")
    model = pq.quantize(tiny.build(family), recipe)
    expected = tiny.output(model)
    assert tiny.error(tiny.output(accelerate(model, "cpu")), expected) < 1e-5
    model.save_pretrained(tmp_path)
    np.testing.assert_array_equal(tiny.output(type(model).from_pretrained(str(tmp_path))), expected)


def test_paddles_algebra_solves_as_well_and_does_the_heavy_work():
    exact, calib, used = tiny.build("llama"), list(tiny.ids(8, 64).numpy()), set()
    usual = tiny.error(tiny.output(pq.quantize(exact, "w4a16", calib)), tiny.output(exact))

    class Watched(devices.PaddleAlgebra):
        def __getattribute__(self, name):
            used.add(name)
            return super().__getattribute__(name)

    with using_algebra(Watched("cpu")):
        solved = pq.quantize(exact, "w4a16", calib)
    assert tiny.error(tiny.output(solved), tiny.output(exact)) == pytest.approx(usual, rel=0.1)
    assert used >= {"matmul", "add_product", "add_gram", "cholesky"}


@pytest.mark.parametrize(("built", "cards", "chosen"), [("gpu", 0, "cpu"), ("rocm", 2, "gpu:0"), ("npu", 1, "npu:0")])
def test_auto_takes_a_card_only_if_one_is_there(monkeypatch, built, cards, chosen):
    monkeypatch.setattr(devices, "_is_cpu_build", lambda: False)
    monkeypatch.setattr(devices, "_count_cards", lambda kind: cards)
    monkeypatch.setattr(paddle, "get_device", lambda: built)
    assert devices.choose_device("auto") == chosen


@pytest.mark.parametrize(
    ("device", "message"), [("gpu:99", "CUDA_VISIBLE_DEVICES"), ("npu:99", "no npu"), ("tpu", "Unknown")]
)
def test_a_missing_device_is_an_error(refused, llama, device, message):
    assert message in refused("quantize", llama, "--device", device)


@pytest.mark.skipif(not paddle.device.cuda.device_count(), reason="needs a CUDA card")
@pytest.mark.parametrize("recipe", ["w8a16", "w4a16", {"scheme": "w4a16", "symmetric": True}])
def test_on_a_card(recipe, llama):
    with devices.default_device("cpu"):
        expected = tiny.output(zoo.AutoModelForCausalLM.from_pretrained(str(llama), quantize=recipe))
    with devices.default_device("gpu:0"):
        with pytest.raises(pq.QuantizationError):
            zoo.AutoModelForCausalLM.from_pretrained(str(llama), quantize={"exclude": "nothing"})
        assert paddle.get_device() == "gpu:0"
        assert (
            tiny.error(tiny.output(zoo.AutoModelForCausalLM.from_pretrained(str(llama), quantize=recipe)), expected)
            < 0.05
        )


@pytest.mark.parametrize(
    ("architecture", "group", "with_gradient", "fused"),
    [
        (75, -1, False, True),
        (75, 64, False, False),
        (80, 64, False, True),
        (80, 64, True, False),
        (80, -1, True, True),
        (89, -1, True, False),
        (75, -1, True, False),
    ],
)
def test_the_cuda_kernel_runs_only_where_it_exists(monkeypatch, architecture, group, with_gradient, fused):
    linear = tiny.randomized(paddle.nn.Sequential(paddle.nn.Linear(128, 64)))
    model = accelerate(pq.quantize(linear, "w8a16", group_size=group), "cpu")
    calls = []

    def kernel(input, *args, **kwargs):
        calls.append(kwargs["arch"])
        return paddle.zeros([len(input), 64])

    monkeypatch.setattr("paddle_quant_plugin.nn.accelerated._cuda_architecture", lambda place: architecture)
    monkeypatch.setattr(paddle.nn.quant, "weight_only_linear", kernel)
    x = paddle.to_tensor(np.ones((2, 128), "f"), stop_gradient=not with_gradient)
    output = model(x)
    assert calls == [architecture] * fused
    if with_gradient and not fused:
        output.sum().backward()
        assert tiny.error(x.grad.numpy()[0], linear[0].weight.numpy().sum(1)) < 0.02


def test_gloo_gets_cpu_tensors_whatever_the_device(monkeypatch):
    places = []
    monkeypatch.setattr(Ranks, "_wait_for_all", lambda self: None)
    monkeypatch.setattr(paddle, "get_device", lambda: "gpu:0")
    monkeypatch.setattr(paddle, "set_device", places.append)
    monkeypatch.setattr(paddle.distributed, "all_reduce", lambda tensor, operation: places.append("reduced"))
    Ranks(rank=0, size=2).sum(np.ones(3))
    assert places == ["cpu", "reduced", "gpu:0"]
