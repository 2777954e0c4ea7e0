"""A rewritten graph against its source as it was given. The oracles are stock ONNX Runtime and Paddle Inference."""

import numpy as np
import onnx
import onnxruntime
import paddle
import pictures
import pytest
from built import Graph
from onnx import TensorProto, helper
from paddle import nn
from paddle.base.proto import framework_pb2
from pictures import error, noise, run_onnx, run_paddle


@pytest.fixture
def quantize(cli, tmp_path):
    def run(source, scheme="w8a8", status=0, **arrays):
        np.savez(tmp_path / "calib.npz", **arrays)
        flags = "--scheme", scheme, "--calib", tmp_path / "calib.npz", "--no-verify", "--overwrite"
        result = cli("quantize", source, *flags, "--work-dir", tmp_path / "out", status=status)
        return result.err if status else tmp_path / "out/inference.onnx"

    return run


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("opset", "operator", "factor"), [(9, "Upsample", 3.0), (10, "Resize", 3.0), (10, "Resize", 0.4)]
)
def test_an_old_resize_samples_where_it_did(quantize, tmp_path, opset, operator, factor, mode):
    graph = Graph()
    resized = getattr(graph, operator)(graph.conv("x", 3, 32, 3), [1, 1, factor, factor], mode=mode)
    source = graph.save(tmp_path / "source", resized, [3, "h", "w"], opset)
    x = noise(2, 3, 15, 20)
    assert error(run_onnx(quantize(source, "w16", x=x), x)[0], run_onnx(source / "inference.onnx", x)[0]) < 1e-3


@pytest.mark.parametrize(("wrong_axis", "setting"), [(0, "in a larger batch"), (2, "on a larger input")])
def test_a_rewrite_that_is_right_only_for_one_size_is_not_written(quantize, tmp_path, monkeypatch, wrong_axis, setting):
    def pin_size(network):
        end = network.add_constant("end", np.array([(1, 3, 8)[wrong_axis]]))
        operands = [
            network.add_constant(name, np.array([value])) for name, value in (("start", 0), ("axis", wrong_axis))
        ]
        network.nodes[0].input[0] = "cut"
        network.insert_before(
            network.nodes[0], helper.make_node("Slice", ["x", operands[0], end, operands[1]], ["cut"])
        )

    monkeypatch.setattr("paddle_quant_plugin.graphs.simplify._flush_vanishing", pin_size)
    graph = Graph()
    source = graph.save(tmp_path / "source", graph.conv("x", 3, 32, 3), [3, "h", "w"])
    assert f"{setting} its outputs have other shapes" in quantize(source, status=2, x=noise(4, 3, 8, 8))
    assert not (tmp_path / "out").exists()


class WithNMS(nn.Layer):
    """Each of an image's 16 cells is a box, whose scores are its first two channels."""

    def __init__(self):
        super().__init__()
        self.score = nn.Conv2D(3, 2, 1, bias_attr=False)
        self.score.weight.set_value(np.eye(2, 3, dtype="f")[..., None, None])

    def forward(self, x):
        scores = self.score(x).flatten(2)
        corners = paddle.arange(16, dtype="float32").reshape([1, 16, 1]) * 10 + paddle.to_tensor([0.0, 0, 8, 8])
        boxes = corners + 0 * scores[:, :1].transpose([0, 2, 1])
        rows, _, counts = paddle._C_ops.multiclass_nms3(boxes, scores, None, 0.5, 99, 99, 0.5, True, 1.0, -1)
        return rows, counts


def test_a_detector_with_nms_takes_batches(quantize, tmp_path):
    source = pictures.save(WithNMS(), tmp_path / "source", (None, 3, 4, 4))
    x = (noise(5, 3, 4, 4) > 1).astype("f")
    x[2] = 0
    rows, counts = onnxruntime.InferenceSession(quantize(source, x=x)).run(None, {"x": x})
    assert list(counts) == list(x[:, :2].sum((1, 2, 3)))
    for image, found in zip(x, np.split(rows, counts.cumsum()[:-1]), strict=True):
        assert sorted((label, left / 10) for label, _, left, *_ in found) == list(
            map(tuple, np.argwhere(image[:2].reshape(2, 16)))
        )


def test_a_graph_keeps_its_description_and_its_optional_input(quantize, tmp_path):
    graph = Graph()
    source = graph.save(
        tmp_path / "source", graph.Mul(graph.conv("x", 3, 32, 3), graph.constant(2.0, "gain")), [3, 8, 8]
    )
    model = onnx.load(source / "inference.onnx")
    model.graph.input.append(helper.make_tensor_value_info("gain", TensorProto.FLOAT, []))
    model.doc_string, model.model_version = "Sorts bolts.", 7
    helper.set_model_props(model, {"names": "螺栓\nnut"})
    onnx.save(model, source / "inference.onnx")

    x = noise(4, 3, 8, 8)
    session = onnxruntime.InferenceSession(quantize(source, x=x))
    meta = session.get_modelmeta()
    assert (meta.custom_metadata_map, meta.description, meta.version) == ({"names": "螺栓\nnut"}, "Sorts bolts.", 7)
    assert session.get_inputs()[0].shape == ["n", 3, 8, 8]
    np.testing.assert_allclose(
        session.run(None, {"x": x, "gain": np.array(6, "f")})[0], 3 * session.run(None, {"x": x})[0], 1e-5
    )


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16"])
def test_neither_a_shared_weight_nor_a_generated_mask_makes_it_grow(quantize, tmp_path, scheme):
    graph = Graph()
    weight = graph.constant(np.linalg.qr(noise(256, 256))[0])
    one = helper.make_tensor("one", TensorProto.FLOAT, [1], [1 / 256])
    values = graph.Add("x", graph.Trilu(graph.ConstantOfShape([256, 256], value=one)))
    for _ in range(6):
        values = graph.Tanh(graph.MatMul(values, weight))
    source = graph.save(tmp_path / "source", values, [256, 256])
    x = noise(4, 256, 256)
    result = quantize(source, scheme, x=x)
    assert result.stat().st_size < 0.4 * (source / "inference.onnx").stat().st_size
    assert error(run_onnx(result, x)[0], run_onnx(source / "inference.onnx", x)[0]) < 0.08


def test_an_input_without_a_batch_axis(quantize, tmp_path):
    graph = Graph()
    source = graph.save(tmp_path / "source", graph.Mul(graph.conv("x", 3, 32, 3), "rate"), [3, 8, 8])
    model = onnx.load(source / "inference.onnx")
    model.graph.input.append(helper.make_tensor_value_info("rate", TensorProto.FLOAT, []))
    onnx.save(model, source / "inference.onnx")
    x, rate = noise(8, 3, 8, 8), np.array(3, "f")
    for given in (rate, np.full(8, rate)):
        result = quantize(source, x=x, rate=given)
        assert error(run_onnx(result, x, rate)[0], run_onnx(source / "inference.onnx", x, rate)[0]) < 0.05


def legacy_program(folder, edit):
    with pictures.static_mode(legacy=True):
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            x = paddle.static.data("x", [None, 3, 8, 8])
            output = nn.Sequential(nn.Conv2D(3, 32, 3), nn.PReLU(), nn.Conv2D(32, 32, 3))(x)
        executor = paddle.static.Executor("cpu")
        executor.run(startup)
        paddle.static.save_inference_model(str(folder / "inference"), [x], [output], executor, program=main)
        expected = executor.run(main, {"x": noise(8, 3, 8, 8)}, [output])[0]
    program = framework_pb2.ProgramDesc.FromString((folder / "inference.pdmodel").read_bytes())
    edit(next(op for op in program.blocks[0].ops if op.type == "prelu"))
    (folder / "inference.pdmodel").write_bytes(program.SerializeToString())
    return expected


def test_a_program_that_is_older_than_an_attribute(quantize, tmp_path):
    def drop_format(op):
        op.attrs.remove(next(each for each in op.attrs if each.name == "data_format"))

    expected = legacy_program(tmp_path / "source", drop_format)
    x = noise(8, 3, 8, 8)
    assert error(run_onnx(quantize(tmp_path / "source", x=x), x)[0], expected) < 0.05
    assert error(run_paddle(quantize(tmp_path / "source", "w8a16", x=x).with_suffix(".pdmodel"), x), expected) < 0.02


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16"])
def test_a_slim_export_is_named_as_quantized(quantize, tmp_path, scheme):
    legacy_program(tmp_path / "source", lambda op: setattr(op, "type", "fake_quantize_dequantize_abs_max"))
    assert "already quantized" in quantize(tmp_path / "source", scheme, status=2, x=noise(8, 3, 8, 8))


def test_a_result_that_only_the_default_engine_gets_wrong_is_not_written(refused, tmp_path, monkeypatch):
    from paddle_quant_plugin.engines import engine

    load_program = engine.load_program

    def wrong_on_results(files, onednn=False, default_config=False):
        runtime = load_program(files, onednn)
        return lambda feed: [each * (2 if default_config and files.is_quantized else 1) for each in runtime(feed)]

    monkeypatch.setattr(engine, "load_program", wrong_on_results)
    source = pictures.save(pictures.cnn(), tmp_path / "source")
    assert "computes wrongly on the result" in refused(
        "quantize", source, "--scheme", "w8", "--work-dir", tmp_path / "o"
    )
