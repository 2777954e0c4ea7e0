"""PaddleNLP's other families and heads. The oracle is the host's own float model."""

import copy
import inspect
import json
import pickle
import re

import numpy as np
import paddle
import paddlenlp.transformers as zoo
import pytest
import tiny
import tiny_tasks
from internals import fuse, path_of

import paddle_quant_plugin as pq

_SIZES = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size|d_model|n_embd|emb_dim|embedding_size|word_embed_proj_dim": 64,
    "intermediate_size|ffn_hidden_size|d_ff|d_inner|(en|de)coder_ffn_dim": 112,
    "num_hidden_layers|n_layers?|num_layers|num_decoder_layers|(num_)?(en|de)coder_layers": 2,
    "num_attention_heads|n_heads?|num_heads|(en|de)coder_attention_heads": 4,
    "d_kv|d_head|kv_channels": 16,
    "(pad|bos|unk|decoder_start)_token_id": 1,
    "(forced_)?eos_token_id": 2,
}


def build(name, **changes):
    kind = getattr(zoo, name)
    fields = inspect.signature(kind.config_class.__init__).parameters
    sizes = {field: size for field in fields for pattern, size in _SIZES.items() if re.fullmatch(pattern, field)}
    model = kind(kind.config_class(**sizes | changes, dtype="float32"))
    positions = {name: each.clone() for name, each in model.named_parameters() if each.stop_gradient}
    tiny.randomized(model).set_state_dict(positions)
    return model


def output(model, **inputs):
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = tiny.ids(2, 5, seed=2)
    with paddle.no_grad():
        result = model(input_ids=inputs.pop("input_ids", tiny.ids()), **inputs)
    return (result[0] if isinstance(result, tuple) else result).numpy()


FUSED = {
    "BartForConditionalGeneration": {},
    "BlenderbotForConditionalGeneration": {},
    "BlenderbotSmallForConditionalGeneration": {},
    "ElectraForSequenceClassification": {"embedding_size": 48},
    "ErnieGramForTokenClassification": {},
    "ErnieMForSequenceClassification": {},
    "MBartForConditionalGeneration": {},
    "MPNetModel": {},
    "MegatronBertForMaskedLM": {},
    "OPTForCausalLM": {},
    "PPMiniLMForSequenceClassification": {},
    "PegasusForConditionalGeneration": {},
    "RoFormerForTokenClassification": {},
    "SkepForSequenceClassification": {},
    "TinyBertForSequenceClassification": {},
    "XLMRobertaForQuestionAnswering": {},
    "XLMRobertaModel": {},
}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", FUSED)
def test_a_fused_family_computes_what_the_host_does(name, masked, caplog):
    model = build(name, **FUSED[name])
    ids = tiny.ids(2, 126)
    ids[0, 9:] = 1
    ids[1, 0] = 0  # ERNIE-M hides it without a mask
    inputs = {"input_ids": ids, "attention_mask": (ids != 1).astype("int64")} if masked else {"input_ids": ids}
    if masked and name.startswith("Megatron"):  # it adds its mask as it is
        inputs["attention_mask"] = (ids == 1).astype("float32") * -1e4
    expected = output(model, **inputs)
    actual = output(fuse(model), **inputs)
    if expected.shape[:2] == (2, 126):
        expected, actual = (each[ids.numpy() != 1] for each in (expected, actual))
    np.testing.assert_allclose(actual, expected, atol=2e-4)
    assert path_of(model)[0] == "fused" and "layer by layer" not in caplog.text


@pytest.mark.parametrize("strategy", [{}, {"decode_strategy": "beam_search", "num_beams": 3}])
@pytest.mark.parametrize("hooked", [False, True])
def test_opt_generates_what_the_host_does(strategy, hooked):
    model = build("OPTForCausalLM")
    ids = tiny.ids(2, 6)
    ids[0, :2] = 1
    options = {"attention_mask": (ids != 1).astype("int64"), "max_new_tokens": 6, **strategy}
    expected = model.generate(ids, **options)[0].tolist()
    _, cache = fuse(model)(ids, use_cache=True)
    if hooked:
        tiny.layer_by_layer(model)
    assert model.generate(ids, **options)[0].tolist() == expected
    continued, _ = model(ids[:, :1], use_cache=True, cache=cache)
    np.testing.assert_allclose(continued[:, 0], model(paddle.concat([ids, ids[:, :1]], 1))[:, -1], atol=1e-4)


VOCABULARY_HEADS = [
    "AlbertForMaskedLM",
    "BartForConditionalGeneration",
    "BertForMaskedLM",
    "BlenderbotForCausalLM",
    "BloomForCausalLM",
    "CTRLLMHeadModel",
    "ChatGLMv2ForCausalLM",
    "ConvBertForMaskedLM",
    "ElectraForMaskedLM",
    "ErnieForMaskedLM",
    "GAUAlphaForMaskedLM",
    "MPNetForMaskedLM",
    "PegasusForConditionalGeneration",
    "RWForCausalLM",
    "RoFormerv2ForMaskedLM",
    "RobertaForMaskedLM",
    "T5ForConditionalGeneration",
    "XLMRobertaForMaskedLM",
    "XLMWithLMHeadModel",
    "XLNetLMHeadModel",
]


@pytest.mark.filterwarnings("error:Reading `weight`")
@pytest.mark.parametrize("name", VOCABULARY_HEADS)
def test_no_vocabulary_stays_in_float(cli, tmp_path, name):
    exact = build(name)
    exact.save_pretrained(str(tmp_path / "float"))
    cli("quantize", tmp_path / "float", "--scheme", "w8a16", "--no-verify", "--work-dir", tmp_path / "out")
    stored = tiny.tensors(tmp_path / "out").items()
    assert not [key for key, each in stored if each.shape in ((272, 64), (64, 272)) and each.dtype.kind == "f"]

    model = type(exact).from_pretrained(str(tmp_path / "out"))
    assert tiny.error(output(model), output(exact)) < 0.05
    model.save_pretrained(str(tmp_path / "again"))
    for other in (type(exact).from_pretrained(str(tmp_path / "again")), copy.deepcopy(model)):
        np.testing.assert_array_equal(output(other), output(model))


def test_t5s_shortened_layers_compute_what_the_hosts_do_and_still_train():
    model = pq.quantize(build("T5ForConditionalGeneration", feed_forward_proj="gated-gelu"), "w8a16")
    dense = model.t5.decoder.block[0].layer[-1]
    hidden = paddle.randn([2, 5, 64]) * 3
    for layer in (dense.layer_norm, dense.DenseReluDense.gelu_act, dense.dropout):
        assert "forward" in vars(layer)
        with paddle.no_grad():
            np.testing.assert_allclose(layer(hidden).numpy(), type(layer).forward(layer, hidden).numpy(), atol=1e-5)
    model.train()
    hidden.stop_gradient = False
    assert (dense.dropout(hidden) == 0).any() and not dense.layer_norm(hidden).stop_gradient


def test_a_tied_head_shares_its_embeddings_integers_and_gives_the_hosts_loss():
    exact = build("T5ForConditionalGeneration", bos_token_id=1)
    model = pickle.loads(pickle.dumps(pq.quantize(exact, "w8a16")))
    assert model.vocabulary_head.qweight is model.t5.shared.qweight
    losses = [float(each(tiny.ids(), labels=tiny.ids(2, 5))[0]) for each in (model, exact)]
    assert losses[0] == pytest.approx(losses[1], rel=0.01) and "vocabulary_head" not in exact._sub_layers


class OwnBart(zoo.BartForConditionalGeneration):
    def forward(self, input_ids, decoder_input_ids):
        return 2 * super().forward(input_ids, decoder_input_ids=decoder_input_ids)


def test_a_subclass_with_its_own_forward_keeps_its_head_in_float(tmp_path, caplog):
    exact = build("BartForConditionalGeneration")
    exact.save_pretrained(str(tmp_path / "float"))
    pq.quantize(exact, "w8a16").save_pretrained(str(tmp_path / "out"))
    for folder, options in (("float", {"quantize": "w8a16"}), ("out", {})):
        assert tiny.error(output(OwnBart.from_pretrained(str(tmp_path / folder), **options)), 2 * output(exact)) < 0.03
    assert "reads this weight directly" in caplog.text and "vocabulary head runs in float" in caplog.text


def test_a_model_with_a_bare_head_exports(tmp_path):
    report = pq.export(pq.quantize(build("MPNetForMaskedLM"), "w8a16"), tmp_path / "out", "onnx")
    assert report["fidelity"]["relative_error"] < 0.02


def test_a_program_that_onednn_computes_a_little_wrongly_is_not_written(tmp_path):
    with pytest.raises(pq.QuantizationError, match="oneDNN computes it wrongly"):
        pq.export(pq.quantize(build("MPNetForMaskedLM"), "w8a8"), tmp_path / "out", "paddle")


@pytest.mark.parametrize(
    "name",
    [
        "BartForSequenceClassification",
        "BlenderbotForCausalLM",
        "ErnieForMultipleChoice",
        "PegasusForConditionalGeneration",
        "RoFormerForCausalLM",
        "T5ForConditionalGeneration",
        "UNIMOLMHeadModel",
        "UTC",
    ],
)
def test_an_unusual_class_is_calibrated_and_proved(cli, tmp_path, name):
    source = tiny.save(build(name), tmp_path / "float")
    data = tmp_path / "data.txt"
    data.write_text("\n".join("word " * count for count in range(1, 9)))
    if "LM" in name:
        data.write_text("word " * 100)
    report = cli(
        "quantize",
        source,
        "--calib",
        data,
        "--eval",
        data,
        "--eval-samples",
        3,
        "--work-dir",
        tmp_path / "out",
        "--json",
    ).json
    assert report["calibration"]["tokens"] > 150 and report["speed"]["speedup"] > 0
    assert report["fidelity"].get("kl", 0) < 0.01 and report["fidelity"].get("relative_error", 0) < 0.1


def test_a_crf_tagger_is_judged_by_the_tags_that_it_decodes(cli, tmp_path):
    exact = build("SkepCrfForTokenClassification", num_labels=3, id2label={0: "O", 1: "B-X", 2: "I-X"})
    for parameter in (exact.fc.bias, exact.crf.transitions):  # or they alone would choose the tags
        parameter.set_value(parameter * 0.01)
    exact.save_pretrained(str(tmp_path / "float"))
    rows = tiny.ids(16, 30).tolist()
    data = tmp_path / "data.jsonl"
    data.write_text("\n".join(json.dumps({"input_ids": row}) for row in rows))
    options = ("--scheme", "w4a16", "--eval", data, "--work-dir", tmp_path / "out", "--json")
    fidelity = cli("quantize", tmp_path / "float", *options).json["fidelity"]

    inputs = {"input_ids": paddle.to_tensor(rows), "attention_mask": paddle.ones([16, 30], "int64")}
    equal = output(exact, **inputs) == output(type(exact).from_pretrained(str(tmp_path / "out")), **inputs)
    assert 0.5 < equal.mean() < 1 and fidelity["agreement"] == pytest.approx(equal.mean())
    assert fidelity["drop_unit"] == "points of agreement"


def test_outliers_in_the_vocabulary_of_t5_do_not_drown_its_other_channels():
    exact = build("T5ForConditionalGeneration", d_model=256, tie_word_embeddings=False)
    gains = exact.t5.decoder.final_layer_norm.weight
    with paddle.no_grad():  # an input that no weight reads, and weights that no input reaches
        gains[0], exact.lm_head.weight[0] = 300, 0
        gains[255], exact.lm_head.weight[255] = 0, 5
    assert tiny.error(output(pq.quantize(exact, "w8a8")), output(exact)) < 0.15


def test_a_decoder_whose_tokenizer_the_host_saved_is_calibrated_on_text(cli, tmp_path):
    source = tiny.save(tiny.build("gpt"), tmp_path / "float", tokenizer=False)
    tiny_tasks.save_tokenizer(source)
    options = ("--calib-samples", 2, "--eval-samples", 2, "--work-dir", tmp_path / "out", "--json")
    report = cli("quantize", source, *options).json
    assert report["calibration"]["samples"] == 2 and report["fidelity"]["kl"] < 0.01
