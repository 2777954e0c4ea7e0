import numpy as np
import paddle
import pictures
import pytest
import tiny
from paddle import nn
from pictures import error, noise, run_onnx, run_paddle

import paddle_quant_plugin as pq


@pytest.mark.parametrize(
    ("family", "options", "format", "kernel"),
    [
        ("distilbert", ["--scheme", "w4a16", "--group-size", "48"], "onnx", "MatMulNBits"),
        ("bert", ["--scheme", "w8a8"], "onnx", "MatMulIntegerToFloat"),
        ("ernie", ["--static-activations"], "onnx", "MatMulIntegerToFloat"),
        ("ernie", ["--scheme", "w4a16"], "paddle", None),
        ("roberta", ["--scheme", "w8a16"], "paddle", None),
    ],
)
def test_an_encoder_folder_exports_with_free_axes(cli, tmp_path, family, options, format, kernel):
    exact, small, out = tiny.build(family), tmp_path / "small", tmp_path / "out"
    cli(
        "quantize",
        tiny.save(exact, tmp_path / "source"),
        *options,
        "--calib-samples",
        8,
        "--work-dir",
        small,
        "--no-verify",
    )
    report = cli("export", small, "--format", format, "--work-dir", out, "--json").json
    assert (
        report["bytes"] < 0.55 * (tmp_path / "source/model.safetensors").stat().st_size and not report["float_layers"]
    )
    model = type(exact).from_pretrained(str(small))
    for batch, tokens in ((1, 5), (7, 33)):
        ids = tiny.ids(batch, tokens).numpy()
        inputs = {
            "input_ids": ids,
            "token_type_ids": 0 * ids,
            "attention_mask": 1 * (np.arange(tokens) < 0 * ids + tokens - 2),
        }
        inputs = {name: inputs[name] for name in report["inputs"]}
        expected = tiny.output(model, **{name: paddle.to_tensor(each) for name, each in inputs.items()})[:batch]
        if kernel:
            actual, operators = run_onnx(out / "inference.onnx", *inputs.values())
            assert operators.count(kernel) + operators.count("DynamicQuantizeMatMul") >= 12
        else:
            actual = run_paddle(out / "inference.json", *inputs.values())
        real = np.s_[:, :-2] if expected.shape[1] == tokens else ...
        assert error(actual[real], expected[real]) < (0.07 if kernel == "MatMulIntegerToFloat" else 0.04)
    assert (out / "tokenizer.json").exists()


class Moody(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x) * (1 if paddle.in_dynamic_mode() else 2)


def test_an_export_that_differs_is_not_written(tmp_path):
    with pytest.raises(pq.QuantizationError, match="away from the quantized one"):
        pq.export(pq.quantize(Moody()), tmp_path / "out", examples=[noise(4, 8)])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (pictures.cnn, {"examples": noise(1, 3, 8, 8)}, "no integer layer"),
        (lambda: pq.prepare_qat(pictures.cnn()), {}, "convert"),
        (lambda: pq.quantize(Moody()), {}, "input_spec"),
        (lambda: pq.quantize(Moody()), {"format": "onx"}, "Did you mean onnx"),
        (lambda: pq.quantize(tiny.build("llama")), {}, "language model"),
    ],
)
def test_refusals(tmp_path, model, options, message):
    with pytest.raises(pq.QuantizationError, match=message):
        pq.export(model(), tmp_path / "out", **options)
