"""An export is right in its engine's default settings, or it is not written."""

import numpy as np
import onnxruntime
import paddle
import paddlenlp.transformers as zoo
import pictures
import pytest
import tiny
from paddle import inference, nn
from paddle.static import InputSpec
from paddle.vision.models import mobilenet_v2, resnet18
from pictures import error, noise, run_onnx, run_paddle

import paddle_quant_plugin as pq

SHAPE = (8, 3, 32, 32)
STATIC = {"static_activations": True, "calib": list(tiny.ids(4, 32).numpy())}


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2D(inputs, outputs, 3, padding=1), nn.BatchNorm2D(outputs), nn.ReLU())


class UNet(nn.Layer):
    """It goes up once by a transposed convolution, and once by interpolation."""

    def __init__(self):
        super().__init__()
        self.down = nn.LayerList([block(3, 16), block(16, 32), block(32, 32)])
        self.transposed = nn.Conv2DTranspose(32, 32, 2, stride=2)
        self.upsample = nn.Upsample(scale_factor=2, mode="bilinear")
        self.up = nn.LayerList([block(64, 16), block(32, 16)])
        self.head = nn.Conv2D(16, 4, 1)

    def forward(self, x):
        top = self.down[0](x)
        middle = self.down[1](nn.functional.max_pool2d(top, 2))
        bottom = self.down[2](nn.functional.max_pool2d(middle, 2))
        middle = self.up[0](paddle.concat([middle, self.transposed(bottom)], 1))
        return self.head(self.up[1](paddle.concat([top, self.upsample(middle)], 1)))


NETS = {
    "resnet18": lambda: resnet18(num_classes=10),
    "mobilenet_v2": lambda: mobilenet_v2(scale=0.25, num_classes=10),
    "unet": UNet,
}


def tame(model):
    """Random weights amplify each rounding, as trained ones do not. Small gains on the branches stop that."""
    pictures.randomized(model)
    for layer in model.sublayers():
        if isinstance(layer, nn.BatchNorm2D):
            layer.weight.set_value(0.7 * layer.weight)
            layer.bias.set_value(layer.bias + 0.2)
    return model


def by_ptq(model, batches):
    hooked = pq.ImperativePTQ().quantize(model)
    for batch in batches:
        hooked(batch)
    return pq.convert(hooked)


def by_qat(model, batches):
    prepared = pq.prepare_qat(model, calib=batches)
    prepared.eval()
    optimizer = paddle.optimizer.SGD(1e-4, parameters=prepared.parameters())
    for batch in batches:
        prepared(batch).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    return pq.convert(prepared)


@pytest.mark.parametrize(
    ("name", "quantized"), [("resnet18", by_ptq), ("mobilenet_v2", by_qat), ("unet", by_ptq), ("unet", by_qat)]
)
def test_a_cnn_agrees_in_both_engines(tmp_path, name, quantized):
    model = quantized(tame(NETS[name]()), [paddle.to_tensor(noise(*SHAPE, seed=seed)) for seed in range(2)])
    images = noise(3, *SHAPE[1:], seed=9)
    expected = model(paddle.to_tensor(images)).numpy()
    for format in ("paddle", "onnx"):
        warnings = pq.export(model, tmp_path / format, format, examples=[noise(*SHAPE)])["warnings"]
        assert not [each for each in warnings if "on this machine" not in each]
    assert error(run_paddle(tmp_path / "paddle/inference.json", images), expected) < 0.03
    assert error(run_onnx(tmp_path / "onnx/inference.onnx", images)[0], expected) < 0.03


class Misscaled(nn.Layer):
    """Its trace multiplies one output by a factor."""

    def __init__(self, factor, size=1.0):
        super().__init__()
        self.linear = nn.Linear(64, 64)
        self.factor = factor
        self.size = size

    def forward(self, x):
        y = self.linear(x)
        return y, self.size * y * (1 if paddle.in_dynamic_mode() else self.factor)


@pytest.mark.parametrize("format", ["paddle", "onnx"])
@pytest.mark.parametrize("scheme", ["w8a8", "w8a16"])
@pytest.mark.parametrize(("factor", "size"), [(1.09, 1), (0.95, 1), (2, 1e-3)])
def test_a_wrong_scale_fails(tmp_path, format, scheme, factor, size):
    with pytest.raises(pq.QuantizationError, match="away from the quantized one"):
        pq.export(pq.quantize(Misscaled(factor, size), scheme), tmp_path / "out", format, examples=[noise(4, 64)])


class Smeared(nn.Layer):
    """Its trace is 5% off, and by no common factor."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        y = self.linear(x)
        return y if paddle.in_dynamic_mode() else y + 0.05 * y.flip(-1)


def test_only_rounded_activations_excuse_an_error_over_two_percent(tmp_path):
    examples = [noise(16, 64)]
    pq.export(pq.quantize(Smeared(), "w8a8"), tmp_path / "rounded", "onnx", examples=examples)
    with pytest.raises(pq.QuantizationError, match="5% away from the quantized one"):
        pq.export(pq.quantize(Smeared(), "w8a16"), tmp_path / "exact", "onnx", examples=examples)


def test_outputs_of_zeros_prove_nothing(tmp_path):
    model = pq.quantize(nn.Sequential(nn.Linear(64, 64, bias_attr=False)))
    with pytest.raises(pq.QuantizationError, match="only zeros"):
        pq.export(model, tmp_path / "out", examples=[np.zeros((2, 64), "f")])


class Named(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        return {"scores": self.linear(x), "boxes": 3 * x}


def test_a_dict_of_outputs(tmp_path):
    assert (
        pq.export(pq.quantize(Named(), "w8a16"), tmp_path, examples=[noise(4, 64)])["fidelity"]["relative_error"] < 1e-3
    )


@pytest.mark.parametrize(
    ("family", "kind", "names"),
    [
        ("bert", zoo.BertModel, ["last_hidden_state", "pooler_output"]),
        ("bert", zoo.BertForSequenceClassification, ["logits"]),
        ("ernie", zoo.UIE, ["start_prob", "end_prob"]),
        ("roberta", zoo.RobertaForQuestionAnswering, ["start_logits", "end_logits"]),
    ],
)
def test_an_encoders_outputs_are_named_and_hold_no_cache(tmp_path, family, kind, names):
    model = pq.quantize(tiny.build(family, kind, use_cache=True), "w8a16")
    pq.export(model, tmp_path / "onnx", "onnx")
    assert [each.name for each in onnxruntime.InferenceSession(tmp_path / "onnx/inference.onnx").get_outputs()] == names
    pq.export(model, tmp_path / "paddle", "paddle")
    config = inference.Config(str(tmp_path / "paddle/inference.json"), str(tmp_path / "paddle/inference.pdiparams"))
    assert inference.create_predictor(config).get_output_names() == names
    assert model.config.use_cache


@pytest.mark.parametrize(
    ("format", "recipe", "refusing"),
    [
        ("awq", {"scheme": "w4a16"}, {"lmdeploy": "--group-size 128"}),
        ("awq", {"scheme": "w4a16", "group_size": 128}, {}),
        ("compressed-tensors", {"scheme": "w4a16", "group_size": 32}, {}),
        ("compressed-tensors", {"scheme": "w4a16", "group_size": 16}, {"lmdeploy": "128 or 32", "vLLM": "32, 64 or"}),
        ("compressed-tensors", {"scheme": "w8a8", "group_size": 64}, {"lmdeploy": "", "vLLM": "--group-size -1"}),
        ("compressed-tensors", {"scheme": "w4a16", "bits": {"v_proj": 8}}, {"lmdeploy": "", "vLLM": "v_proj"}),
        ("compressed-tensors", {"scheme": "w4a16", "group_size": -1} | STATIC, {"lmdeploy": "", "vLLM": "4-bit"}),
        ("awq", {"scheme": "w4a16", "group_size": 128, "exclude": "layers.1.mlp.up_proj"}, {"vLLM": "1.mlp.gate_proj"}),
    ],
)
def test_an_engine_that_would_not_load_it_is_named(tmp_path, caplog, format, recipe, refusing):
    model = pq.quantize(tiny.build("llama", hidden_size=256, intermediate_size=256), recipe)
    warnings = {each.split()[0]: each for each in pq.export(model, tmp_path, format)["warnings"]}
    assert warnings.keys() == refusing.keys()
    assert all(words in warnings[engine] and warnings[engine] in caplog.text for engine, words in refusing.items())


def test_fused_inference_refuses_rotary_scaling_and_tells_what_it_needs(tmp_path):
    recipe = {"static_activations": True, "calib": list(tiny.ids(4, 32).numpy())}
    scaled = pq.quantize(tiny.build("llama", rope_scaling_type="linear", rope_scaling_factor=2.0), recipe)
    with pytest.raises(pq.QuantizationError, match="linear rotary scaling"):
        pq.export(scaled, tmp_path / "scaled", "paddlenlp")
    warnings = " ".join(pq.export(pq.quantize(tiny.build("llama"), recipe), tmp_path / "out", "paddlenlp")["warnings"])
    assert ("fused_moe" in warnings) == (not hasattr(paddle.incubate.nn.functional, "fused_moe"))
    assert "AutoTokenizer" in warnings


def test_a_graph_past_two_gigabytes_is_refused_at_once(refused, tmp_path):
    source = pictures.save(pictures.cnn(), tmp_path / "source")
    np.savez(tmp_path / "x.npz", x=noise(*SHAPE))
    pq.export(pq.quantize(pictures.cnn(), "w8a16"), tmp_path / "onnx", "onnx", [InputSpec([None, 3, 32, 32])])
    (source / "inference.json").unlink()
    (tmp_path / "onnx/inference.onnx").rename(source / "inference.onnx")
    with (source / "inference.onnx.data").open("wb") as file:
        file.truncate(3 << 30)  # it takes no room
    assert "over 2 GB" in refused("quantize", source, "--calib", tmp_path / "x.npz", "--work-dir", tmp_path / "out")


@pytest.mark.parametrize(("rate", "said"), [(50, "runs at 0.50 of its speed"), (100, "no faster"), (150, None)])
def test_an_export_that_is_not_faster_says_so(tmp_path, monkeypatch, caplog, rate, said):
    from paddle_quant_plugin.evaluation.estimates import Estimate
    from paddle_quant_plugin.exporters import graph_folder

    def timed(models, feeds, rounds):
        exact, rounded = (models[name](feeds[0])[0] for name in ("float", "export"))
        assert 1e-4 < pictures.error(rounded, exact) < 0.1  # the baseline is the same model without its roundings
        return {"float": Estimate(100, 99, 101), "export": Estimate(rate, rate - 1, rate + 1)}

    monkeypatch.setattr(graph_folder, "samples_per_second", timed)
    batches = [pictures.noise(4, 3, 32, 32, seed=seed) for seed in range(4)]
    model = pq.quantize(pictures.cnn(), {"scheme": "w8a8", "calib": batches})
    report = pq.export(model, tmp_path / "onnx", "onnx", examples=batches[:1])
    assert report["speedup"] == rate / 100
    assert [said in each and each in caplog.text for each in report["warnings"]] == ([True] if said else [])
    assert "slower than the float model" in pq.export(model, tmp_path / "paddle", examples=batches[:1])["notes"][-1]
