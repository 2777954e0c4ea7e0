"""The format paddle-int8, in stock Paddle Inference and through Paddle2ONNX."""

import subprocess
import sys
import textwrap

import paddle
import paddlenlp.transformers as zoo
import pictures
import pytest
import tiny
from paddle import inference, nn
from paddle.base.proto.framework_pb2 import ProgramDesc
from paddle.vision.models import mobilenet_v3_small
from pictures import error, noise, run_onnx, run_paddle
from test_engines import NETS, SHAPE, STATIC, by_ptq, by_qat, tame

import paddle_quant_plugin as pq

BATCHES = [noise(*SHAPE, seed=seed) for seed in range(2)]


def run_as_printed(folder, report, *inputs):
    """Uses the lines of Config that the report gives. Returns the outputs by name, and the count of int8 operators."""
    config = inference.Config(str(folder / "inference.pdmodel"), str(folder / "inference.pdiparams"))
    config.disable_glog_info()
    (note,) = (note for note in report["notes"] if "config." in note)
    exec(textwrap.dedent(note.partition("\n")[2]))
    config.enable_save_optim_model(True)
    predictor = inference.create_predictor(config)
    for name, values in zip(predictor.get_input_names(), inputs, strict=True):
        predictor.get_input_handle(name).copy_from_cpu(values)
    predictor.run()
    ops = ProgramDesc.FromString((folder / "_optimized.pdmodel").read_bytes()).blocks[0].ops
    in_int8 = [op for op in ops if "conv2d" in op.type and "int8" in (attribute.s for attribute in op.attrs)]
    return {name: predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()}, len(
        in_int8
    )


def through_paddle2onnx(folder, *inputs):
    """Uses Paddle2ONNX 1, since version 2 converts only float8."""
    site = folder.with_name("site")
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "-t", site, "paddle2onnx==1.3.1"], check=True)
    files = ["--model_filename", "inference.pdmodel", "--params_filename", "inference.pdiparams"]
    target = folder / "converted.onnx"
    command = [sys.executable, "-m", "paddle2onnx.command", "--model_dir", folder, *files, "--save_file", target]
    subprocess.run(command, check=True, cwd=site)
    return run_onnx(target, *inputs)


@pytest.mark.parametrize(
    ("build", "quantized", "convolutions"),
    [
        (NETS["resnet18"], by_ptq, 21),
        (NETS["mobilenet_v2"], by_qat, 53),
        (lambda: mobilenet_v3_small(scale=0.5, num_classes=10), by_ptq, 54),
        (NETS["unet"], by_ptq, 6),
    ],
)
def test_a_cnn_runs_on_int8_kernels(tmp_path, build, quantized, convolutions):
    model = quantized(tame(build()), list(map(paddle.to_tensor, BATCHES)))
    report = pq.export(model, tmp_path / "out", "paddle-int8", examples=BATCHES[:1])
    images = noise(3, *SHAPE[1:], seed=9)
    expected = model(paddle.to_tensor(images)).numpy()
    outputs, in_int8 = run_as_printed(tmp_path / "out", report, images)
    assert in_int8 == convolutions
    assert error(*outputs.values(), expected) < 0.06
    assert error(run_paddle(tmp_path / "out/inference.pdmodel", images), expected) < 0.06


@pytest.mark.slow
def test_paddle2onnx_converts_it(tmp_path):
    model = pq.quantize(pictures.cnn(), "w8a8", BATCHES, export_to="paddle-int8")
    report = pq.export(model, tmp_path / "out", "paddle-int8", examples=BATCHES[:1])
    assert report["speedup"] > 0 and "TensorRT" in " ".join(report["notes"])
    output, operators = through_paddle2onnx(tmp_path / "out", BATCHES[1])
    assert "QLinearConv" in operators
    assert error(output, model(paddle.to_tensor(BATCHES[1])).numpy()) < 0.04


@pytest.mark.parametrize(
    ("family", "kind", "names"),
    [
        ("bert", zoo.BertModel, ["last_hidden_state", "pooler_output"]),
        ("distilbert", None, ["logits"]),
        ("ernie", zoo.UIE, ["start_prob", "end_prob"]),
        ("roberta", None, ["start_logits", "end_logits"]),
    ],
)
def test_an_encoder_runs_on_int8_kernels(tmp_path, family, kind, names):
    model = pq.quantize(tiny.build(family, kind), STATIC)
    report = pq.export(model, tmp_path / "out", "paddle-int8")
    ids = tiny.ids(3, 11, seed=5).numpy()
    inputs = {"input_ids": ids, "token_type_ids": 0 * ids, "attention_mask": 0 * ids + 1}
    outputs, in_int8 = run_as_printed(tmp_path / "out", report, *map(inputs.get, report["inputs"]))
    assert list(outputs) == names and in_int8 >= 12
    assert error(outputs[names[0]], tiny.output(model, paddle.to_tensor(ids))[:3]) < 0.08


def test_it_needs_static_activations(tmp_path):
    with pytest.raises(pq.QuantizationError, match="--static-activations"):
        pq.export(pq.quantize(tiny.build("bert"), "w8a8"), tmp_path / "out", "paddle-int8")


class Unusual(nn.Conv2D):
    def __init__(self):
        super().__init__(3, 8, 3)
        self.inner = nn.Conv2D(3, 8, 3)

    def forward(self, x):
        return paddle.sinh(self.inner(x))


def test_an_operator_that_a_legacy_program_lacks_is_named_and_paddle_is_left_as_it_was(tmp_path):
    model = pq.quantize(nn.Sequential(Unusual()), "w8a8", BATCHES)
    with pytest.raises(pq.QuantizationError, match=r"sinh.*export it as onnx"):
        pq.export(model, tmp_path / "out", "paddle-int8", examples=BATCHES[:1])
    pq.export(model, tmp_path / "out", "paddle", examples=BATCHES[:1])
    assert (tmp_path / "out/inference.json").exists()
