"""Encoders in stock ONNX Runtime: their fused blocks, their folders, and an embedder's vectors."""

import json

import numpy as np
import onnx
import onnxruntime
import paddle
import paddlenlp.transformers as zoo
import pytest
import tiny
import tokenizers
from onnx import numpy_helper
from safetensors.numpy import save_file

import paddle_quant_plugin as pq
from paddle_quant_plugin.exporters.onnx_graph import _is_close

RTN = {"scheme": "w8a8", "algorithm": "rtn"}


def make_inputs(lengths, tokens=12, on_left=False):
    mask = 1 * (np.arange(tokens) < np.array(lengths)[:, None])
    mask = mask[:, ::-1].copy() if on_left else mask
    ids = tiny.ids(len(lengths), tokens, seed=7).numpy()
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": 0 * ids}


def run(path, inputs):
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})
    return dict(zip((each.name for each in session.get_outputs()), outputs, strict=True))


def in_float(model, inputs):
    return tiny.output(model, **{name: paddle.to_tensor(inputs[name]) for name in ("input_ids", "attention_mask")})


@pytest.mark.parametrize(
    ("family", "kind", "changes", "recipe", "is_fused"),
    [
        ("bert", zoo.BertModel, {}, RTN, True),
        (
            "bert",
            zoo.BertModel,
            {"hidden_act": "silu"},
            RTN | {"exclude": "layers.1.linear1", "bits": {"k_proj": 4}},
            True,
        ),
        ("ernie", None, {}, RTN, True),
        ("bert", zoo.XLMRobertaModel, {}, RTN, True),
        ("bert", zoo.MegatronBertModel, {}, RTN, False),
        ("bert", zoo.MPNetModel, {"pad_token_id": 1}, RTN, True),
        ("nezha", None, {}, RTN, False),
    ],
)
def test_an_encoder_agrees_with_the_float_model_whatever_its_padding(tmp_path, family, kind, changes, recipe, is_fused):
    exact = tiny.build(family, kind, **changes)
    pq.export(pq.quantize(exact, recipe), tmp_path / "out", "onnx")
    graph = onnx.load(tmp_path / "out/inference.onnx").graph
    assert ("MultiHeadAttention" in str(graph.node)) == is_fused
    assert "MatMulIntegerToFloat" in {node.op_type for node in graph.node}
    for inputs in (make_inputs([12]), make_inputs([12, 1, 7, 11]), make_inputs([5, 12], on_left=True)):
        actual, *_ = run(tmp_path / "out/inference.onnx", inputs).values()
        expected = in_float(exact, inputs)
        real = inputs["attention_mask"] == 1 if expected.ndim == 3 else ...
        assert tiny.error(actual[real], expected[real]) < (0.12 if "bits" in recipe else 0.06)


def test_a_texts_outputs_do_not_depend_on_its_batch(tmp_path):
    pq.export(pq.quantize(tiny.build("bert", zoo.BertModel), RTN), tmp_path / "out", "onnx")
    batch = make_inputs([7, 12, 3])
    alone = {name: each[:1, :7] for name, each in batch.items()}
    in_batch, by_itself = (run(tmp_path / "out/inference.onnx", each)["last_hidden_state"] for each in (batch, alone))
    np.testing.assert_allclose(in_batch[:1, :7], by_itself, atol=1e-4)


def test_a_channel_that_is_always_far_from_zero_costs_neither_speed_nor_accuracy(tmp_path):
    exact = tiny.build("bert", zoo.BertModel)
    for block in exact.encoder.layers:
        with paddle.no_grad():
            block.norm1.bias[0] = 40
            block.linear1.weight[0] = 0
            block.linear2.bias[0] = -40
    pq.export(pq.quantize(exact, RTN), tmp_path / "out", "onnx")
    assert "MatMulNBits" not in {node.op_type for node in onnx.load(tmp_path / "out/inference.onnx").graph.node}
    inputs = make_inputs([12, 12])
    assert (
        tiny.error(run(tmp_path / "out/inference.onnx", inputs)["last_hidden_state"], in_float(exact, inputs)) < 0.035
    )


def test_a_row_of_zeros_gives_the_bias(tmp_path):
    exact = paddle.nn.Sequential(paddle.nn.Linear(64, 32, bias_attr=paddle.nn.initializer.Constant(3)))
    pq.export(pq.quantize(exact, RTN), tmp_path / "out", "onnx", [paddle.static.InputSpec([None, 64])])
    (output,) = run(tmp_path / "out/inference.onnx", {"x": np.zeros((2, 64), np.float32)}).values()
    assert (output == 3).all()


def test_a_graph_that_the_converter_gets_wrong_is_refused(tmp_path):
    with pytest.raises(pq.QuantizationError, match="paddle2onnx makes a graph"):
        pq.export(pq.quantize(tiny.build("bert", zoo.RoFormerModel, embedding_size=64), RTN), tmp_path / "out", "onnx")


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (1.08, False)])
def test_the_median_sample_excuses_a_stray_text_but_not_a_wrong_scale(factor, passes):
    exact, noise = np.random.default_rng(0).normal(size=(2, 9, 500))
    quantized = exact + 0.05 * noise
    exported = factor * quantized
    exported[0] = -exported[0]
    assert _is_close([[quantized]], [[exported]], [[exact]], has_int8=True, is_encoder=True) == passes


def test_no_weights_saturate_the_kernels_of_a_cpu_without_vnni(tmp_path):
    pq.export(pq.quantize(tiny.build("bert"), RTN), tmp_path / "out", "onnx")
    graph = onnx.load(tmp_path / "out/inference.onnx").graph
    constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    weights = [constants[node.input[1]].astype(int) for node in graph.node if node.op_type == "MatMulIntegerToFloat"]
    assert len(weights) >= 12
    for weight in weights:
        for part in (weight.clip(0), (-weight).clip(0)):
            assert 255 * (part[0::2] + part[1::2]).max() < 2**15
        assert np.abs(weight).max(0).mean() > 90  # far more than 7 bits hold


@pytest.mark.parametrize(("outlier", "operator"), [(5, "MatMulIntegerToFloat"), (300, "MatMulNBits")])
def test_activations_with_outliers_get_finer_scales(tmp_path, outlier, operator):
    """The layer reads nothing of the outlier's block, so the outlier matters only if it shares its scale."""
    rows, weight = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((16, 256), (256, 32)))
    rows[:, 0] = outlier
    weight[:64] = 0
    exact = paddle.nn.Sequential(paddle.nn.Linear(256, 32))
    exact[0].weight.set_value(weight)
    report = pq.export(pq.quantize(exact, RTN), tmp_path / "out", "onnx", examples=[rows])
    assert operator in {node.op_type for node in onnx.load(tmp_path / "out/inference.onnx").graph.node}
    assert any("every 64 values" in note for note in report["notes"]) == (outlier == 300)
    assert tiny.error(*run(tmp_path / "out/inference.onnx", {"x": rows}).values(), rows @ weight) < 0.03


def test_a_classifiers_folder_has_its_labels(cli, tmp_path):
    source = tiny.save(tiny.build("distilbert", id2label={0: "差", 1: "好"}), tmp_path / "source")
    cli("quantize", source, "--algorithm", "rtn", "--no-verify", "--export-to", "onnx", "--work-dir", tmp_path / "out")
    config = json.loads((tmp_path / "out-onnx/config.json").read_bytes())
    assert config["id2label"] == {"0": "差", "1": "好"} and config["model_type"] == "distilbert"
    assert "quantization_config" not in config and (tmp_path / "out-onnx/tokenizer.json").exists()
    assert "dynamic uint8 activations" in cli("inspect", tmp_path / "out-onnx").out


def test_a_rerankers_graph_is_where_sentence_transformers_looks(tmp_path):
    reranker = tiny.build("bert", zoo.BertForSequenceClassification, num_labels=1)
    report = pq.export(pq.quantize(reranker, RTN), tmp_path / "out", "onnx", examples=make_inputs([12] * 6))
    assert run(tmp_path / "out/onnx/model.onnx", make_inputs([5, 9]))["logits"].shape == (2, 1)
    assert report["speed"]["batch_size"] == 6 and report["speed"]["sample_shape"] == [6, 12]


def test_an_embedders_tokenizer_cuts_texts_at_the_embedders_own_limit(cli, tmp_path):
    source = tmp_path / "source"
    tiny.save_embedder(source, "mean_tokens", [])
    (source / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 30}))
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.enable_truncation(8)
    tokenizer.save(str(source / "tokenizer.json"))
    options = ["--algorithm", "rtn", "--no-verify", "--export-to", "onnx", "--json"]
    report = cli("quantize", source, *options, "--work-dir", tmp_path / "out").json
    assert len(tokenizers.Tokenizer.from_file(str(tmp_path / "out-onnx/tokenizer.json")).encode("a b " * 50)) == 30
    assert 0.99 < report["export"]["fidelity"]["cosine"] < 1


POOLS = {
    "mean_tokens": lambda states: states.mean(0),
    "cls_token": lambda states: states[0],
    "max_tokens": lambda states: states.max(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean_tokens": lambda states: np.average(states, 0, np.arange(len(states)) + 1),
    "lasttoken": lambda states: states[-1],
}


@pytest.mark.parametrize("pooling", POOLS)
def test_each_pooling_ignores_the_padding(tmp_path, pooling):
    from paddle_quant_plugin.importers.companions import find_companions
    from paddle_quant_plugin.importers.sentence_modules import read_sentence_head

    tiny.save_embedder(tmp_path, pooling, [])
    states = np.random.default_rng(0).standard_normal((2, 12, 64), np.float32)
    mask = make_inputs([12, 5])["attention_mask"]
    vectors = read_sentence_head(find_companions(tmp_path))(paddle.to_tensor(states), paddle.to_tensor(mask))
    np.testing.assert_allclose(vectors, [POOLS[pooling](states[0]), POOLS[pooling](states[1, :5])], atol=1e-5)


@pytest.mark.parametrize("pooling", ["mean_tokens", "cls_token", "lasttoken"])
def test_an_embedder_gives_its_vectors_through_every_module(cli, tmp_path, pooling):
    model, weight, bias = tiny.save_embedder(tmp_path / "source", pooling, ["Dense", "Normalize"])
    options = ["--algorithm", "rtn", "--no-verify", "--export-to", "onnx"]
    cli("quantize", tmp_path / "source", *options, "--work-dir", tmp_path / "out")
    inputs = make_inputs([12, 3, 8])
    texts = (states[mask == 1] for states, mask in zip(in_float(model, inputs), inputs["attention_mask"], strict=True))
    dense = np.tanh(np.array(list(map(POOLS[pooling], texts))) @ weight.T + bias)
    outputs = run(tmp_path / "out-onnx/onnx/model.onnx", inputs)
    assert list(outputs) == ["last_hidden_state", "pooler_output", "sentence_embedding"]
    assert tiny.error(outputs["sentence_embedding"], dense / np.linalg.norm(dense, axis=1, keepdims=True)) < 0.05
    for name in ("modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors"):
        assert (tmp_path / "out-onnx" / name).read_bytes() == (tmp_path / "source" / name).read_bytes()


def test_our_own_check_applies_the_dense_module(cli, tmp_path):
    """This one gives every text the same vector, so no rounding shows."""
    tiny.save_embedder(tmp_path / "source", "mean_tokens", ["Dense"])
    constant = {"linear.weight": np.zeros((24, 64), "f"), "linear.bias": np.ones(24, "f")}
    save_file(constant, tmp_path / "source/2_Dense/model.safetensors")
    options = ["--scheme", "w4a16", "--algorithm", "rtn", "--eval-samples", 8, "--json"]
    report = cli("quantize", tmp_path / "source", *options, "--work-dir", tmp_path / "out").json
    assert report["fidelity"]["cosine"] == pytest.approx(1, abs=1e-6)


def test_an_unknown_module_leaves_the_vectors_to_sentence_transformers(cli, tmp_path):
    tiny.save_embedder(tmp_path / "source", "mean_tokens", ["LSTM"])
    options = ["--algorithm", "rtn", "--no-verify", "--export-to", "onnx"]
    assert "computes 2_LSTM" in cli("quantize", tmp_path / "source", *options, "--work-dir", tmp_path / "out").out
    assert "sentence_embedding" not in run(tmp_path / "out-onnx/onnx/model.onnx", make_inputs([4]))
