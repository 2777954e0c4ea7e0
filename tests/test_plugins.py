"""A plugin's additions are really used. tests/hosts covers the discovery of installed and broken ones."""

import numpy as np
import paddle
import pytest
import tiny

import paddle_quant_plugin as pq
from paddle_quant_plugin import plugins
from paddle_quant_plugin.nn.install import describe_path


@pytest.fixture
def add():
    def forget():
        for cached in (plugins.manager, plugins.provided, plugins._choose_kernels):
            cached.cache_clear()

    def register(kind, item):
        forget()
        plugins.manager().register(type("Plugin", (), {f"paddle_quant_{kind}": pq.hookimpl(lambda self: [item])})())

    yield register
    forget()


def test_an_algorithm(add):
    def unit_range(problem):
        ones = np.ones((1, problem.weight.shape[1]), np.float32)
        return problem.grid(-127 * ones, 127 * ones)

    add(
        "algorithms",
        pq.Algorithm("negate", clip=unit_range, round=lambda problem, grid: problem.rounded(-problem.weight, grid)),
    )
    layer = paddle.nn.Linear(2, 1)
    layer.weight.set_value(np.array([[2.2], [5]], np.float32))
    small = pq.quantize(layer, "w8a16", [paddle.eye(2)], algorithm="negate")
    assert small(paddle.ones([2])).item() == pytest.approx(-7, abs=1e-3)


def test_an_observer(add):
    add("observers", pq.Observer("double", lambda observed: 2 * observed.sample_peaks.max()))
    small = pq.quantize(paddle.nn.Linear(2, 1), calib=[paddle.ones([3, 2])], static_activations=True, observer="double")
    assert small.step == pytest.approx(2 / 127)


def test_kernels(add):
    add("kernels", pq.Kernels("exact", 99, lambda matrix, rows: rows @ matrix.unpack().dequantize()))
    model = pq.quantize(tiny.build("llama"))
    assert describe_path(model) == ("layer-by-layer", "the exact kernels have no fused block")
    assert tiny.error(tiny.output(model), tiny.output(tiny.build("llama"))) < 0.03


def test_an_architecture_table_is_used_and_checked(add, cli, refused, tmp_path):
    names = {"blocks": "encoder.layers", "embedding": "embeddings", "attention_norm": "norm1", "mlp_norm": "norm2"}
    names |= {"output": "self_attn.out_proj", "up": (("linear1",),), "down": "linear2"}
    arguments = "quantize", tiny.save(tiny.build("electra"), tmp_path / "source"), "--calib-samples", 4, "--json"
    add("architectures", pq.Architecture(name="electra", causal=False, pre_norm=False, **names))
    report = cli(*arguments, "--work-dir", tmp_path / "right").json
    assert report["runtime"]["path"] == "fused" and report["fidelity"]["kl"] < 1e-3
    add("architectures", pq.Architecture(name="electra", causal=False, pre_norm=True, **names))
    assert "does not compute what PaddleNLP does" in refused(*arguments, "--work-dir", tmp_path / "wrong")
