"""A checkpoint is read as the library that wrote it would read it, or is refused for its true cause."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import paddle
import paddlenlp.transformers as zoo
import pytest
import tiny
import tokenizers
from internals import path_of, stored
from safetensors.numpy import save_file

import paddle_quant_plugin as pq
from paddle_quant_plugin.importers.hugging_face.config import AS_IN_TRANSFORMERS
from paddle_quant_plugin.importers.hugging_face.families import FAMILIES

PEERS = os.environ.get("PADDLE_QUANT_PEERS")
CLASSES = """
    Qwen3ForCausalLM Ernie4_5ForCausalLM
    LlamaForCausalLM Qwen2ForCausalLM MistralForCausalLM GemmaForCausalLM GPT2LMHeadModel BloomForCausalLM OPTModel
    BertForMaskedLM RobertaForMaskedLM XLMRobertaForSequenceClassification ErnieForSequenceClassification
    DistilBertForSequenceClassification ElectraForSequenceClassification AlbertModel DebertaForSequenceClassification
    DebertaV2ForSequenceClassification NystromformerModel SqueezeBertModel FunnelForSequenceClassification XLMModel
    MPNetModel BartModel T5ForConditionalGeneration MT5Model
""".split()  # noqa: SIM905


def first_output(model, inputs):
    with paddle.no_grad():
        output = model(**{name: paddle.to_tensor(array) for name, array in inputs.items()})
    return (output if isinstance(output, paddle.Tensor) else output[0]).numpy()


def float_output(folder, **inputs):
    opened = stored(folder).open_float()
    with opened.loaded(opened.tensors):
        return first_output(opened.model, inputs)


@pytest.fixture
def published(tmp_path):
    """A copy of one of the folders that transformers wrote, with these changes to its config."""

    def copy(name, **changes):
        folder = shutil.copytree(tiny.FIXTURES / "hugging_face" / name, tmp_path / name)
        tiny.edit_json(folder / "config.json", **changes)
        return folder

    return copy


@pytest.mark.peers
@pytest.mark.skipif(not PEERS and not os.environ.get("CI"), reason="needs PADDLE_QUANT_PEERS")
def test_every_setting_of_every_family_is_honoured_or_refused_by_name(tmp_path):
    subprocess.run([PEERS, Path(__file__).with_name("peer_settings.py"), *CLASSES], cwd=tmp_path, check=True)
    families = set()
    faults = []
    for folder in sorted(tmp_path.glob("*/*")):
        setting = folder.name.partition("=")[0]
        inputs = dict(np.load(folder / "run.npz"))
        expected = inputs.pop("output")
        try:
            error = tiny.error(float_output(folder, **inputs), expected)
        except pq.QuantizationError as refusal:
            is_named = re.search(rf"\b{setting}\b", str(refusal))
            if not is_named and (folder.parent.name, setting) != ("OPTModel", "hidden_size"):
                faults.append((str(folder), str(refusal)))
            continue
        families.add(json.loads((folder / "config.json").read_text())["model_type"])
        has_other_gelu = "Gemma" in folder.parent.name or "gelu" in folder.name
        if not error < (5e-4 if has_other_gelu else 2e-5):
            faults.append((str(folder), error))
    assert not faults
    assert families == set(FAMILIES)


# The first stands for its base model, and the others' own `forward` raises on such a call.
NOT_COMPARED = """
    BertForPreTraining SqueezeBertForQuestionAnswering FunnelModel FunnelForQuestionAnswering
    FunnelForTokenClassification
""".split()  # noqa: SIM905


def padded_batch_errors(folder):
    """Of the float model and of the quantized one against transformers, where the tokens are no padding."""
    inputs = dict(np.load(folder / "run.npz"))
    expected = inputs.pop("output")
    kind = type(stored(folder).open_float().model)
    quantized = first_output(kind.from_pretrained(str(folder), quantize="w8a16"), inputs)
    visible = inputs["attention_mask"] != 0
    compared = visible if expected.shape[:2] == visible.shape else ...
    return [tiny.error(each[compared], expected[compared]) for each in (float_output(folder, **inputs), quantized)]


@pytest.mark.peers
@pytest.mark.skipif(not PEERS and not os.environ.get("CI"), reason="needs PADDLE_QUANT_PEERS")
def test_every_head_gives_what_transformers_does_of_a_padded_batch_or_is_refused(tmp_path):
    subprocess.run([PEERS, Path(__file__).with_name("peer_heads.py"), *CLASSES], cwd=tmp_path, check=True)
    errors = {}
    refusals = {}
    for folder in sorted(tmp_path.iterdir()):
        if folder.name in NOT_COMPARED:
            continue
        try:
            errors[folder.name] = padded_batch_errors(folder)
        except pq.QuantizationError as refusal:
            refusals[folder.name] = str(refusal)

    for name in ("BertForMultipleChoice", "ErnieForMultipleChoice"):
        assert "num_choices" in refusals[name]
        tiny.edit_json(tmp_path / name / "config.json", num_choices=3)
        errors[name] = padded_batch_errors(tmp_path / name)
    assert "tie_word_embeddings" in refusals["MT5ForConditionalGeneration"]
    assert {"DebertaV2ForSequenceClassification", "XLMRobertaForMaskedLM"} <= set(errors)
    assert {"BartForConditionalGeneration", "MPNetForMaskedLM", "OPTForCausalLM"} <= set(errors)
    for family in ("GPT2", "Qwen2", "Bloom"):  # in float, these score the token that the host chooses
        assert errors.pop(f"{family}ForSequenceClassification")[1] < 0.03
    assert not {name: both for name, both in errors.items() if not (both[0] < 5e-4 and both[1] < 0.1)}


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("gpt2", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"logits_scaling": 8.0}, "logits_scaling"),
        ("llama", {"rope_parameters": {"rope_theta": 50.0, "mrope_section": [1, 1, 2]}}, "mrope_section"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"hidden_act": "gelu_new"}, "hidden_act"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("llama", {"model_type": "granite"}, "'granite'"),
        ("mistral", {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}, "'mixtral'"),
        ("llama", {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"]}, "'Phi3ForCausalLM'"),
        ("llama", {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}, "mixture of experts"),
        ("llama", {"model_type": "ernie4_5_moe", "architectures": ["Ernie4_5_MoeForCausalLM"]}, "mixture of experts"),
    ],
)
def test_a_refusal_names_the_setting_and_neither_blames_the_files_nor_advises_relabelling(
    refused, published, name, changes, named
):
    folder = published(name, **changes)
    message = refused("quantize", folder, "--work-dir", folder.parent / "out")
    assert named in message
    assert not re.search("architectures|adapter|shards|damaged|belongs", message)


def test_notes_that_tools_leave_in_a_config_are_passed_over(published):
    notes = {"unsloth_version": "1", "rope_interleaved": False, "my_threshold": 0.5, "_attn_implementation": "eager"}
    notes["sbert_ce_default_activation_function"] = "torch.nn.modules.linear.Identity"
    outputs = np.load(tiny.FIXTURES / "hugging_face/outputs.npz")
    assert (
        tiny.error(float_output(published("llama", **notes), input_ids=outputs["input_ids"]), outputs["llama"]) < 1e-5
    )


def test_a_padding_token_that_is_attended_keeps_its_embedding_in_the_result(published, tmp_path):
    outputs = np.load(tiny.FIXTURES / "hugging_face/outputs.npz")
    folder = published("mistral", pad_token_id=int(outputs["input_ids"][0, 1]))
    zoo.AutoModelForCausalLM.from_pretrained(str(folder), quantize="w8a16").save_pretrained(tmp_path / "out")
    model = zoo.AutoModelForCausalLM.from_pretrained(str(tmp_path / "out"))
    assert tiny.error(tiny.output(model, paddle.to_tensor(outputs["input_ids"])), outputs["mistral"]) < 0.02


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_no_pad_id_is_invented(published, name, tmp_path):
    folder = published(name, eos_token_id=63)
    config = json.loads((folder / "config.json").read_text())
    config.pop("pad_token_id", None)
    (folder / "config.json").write_text(json.dumps(config))
    model = zoo.AutoModelForCausalLM.from_pretrained(str(folder), quantize="w8a16")
    model.save_pretrained(tmp_path / "out")
    ids = paddle.to_tensor([[0, 9, 0, 11, 0]])
    for each in (model, zoo.AutoModelForCausalLM.from_pretrained(str(tmp_path / "out"))):
        _, unmasked = each.generate(ids, max_new_tokens=3)
        assert unmasked == each.generate(ids, attention_mask=paddle.ones_like(ids), max_new_tokens=3)[1]
    if name == "llama":
        pq.export(model, tmp_path / "export", "compressed-tensors")
        assert json.loads((tmp_path / "export/config.json").read_text())["pad_token_id"] is None


def test_the_pad_id_that_the_host_invents_for_gpt2_is_forgotten():
    model = pq.quantize(tiny.build("gpt", eos_token_id=50256))
    ids = paddle.to_tensor([[9, 0, 11]])
    assert model.generate(ids, max_new_tokens=3)[1] == model.generate(ids, attention_mask=ids >= 0, max_new_tokens=3)[1]


def test_gpt2_is_a_known_family_as_it_loads(published):
    model = zoo.AutoModelForCausalLM.from_pretrained(str(published("gpt2")), quantize="w8a8+kvint8")
    assert path_of(model)[0] == "fused"


SQUARE = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
SAVED_BY_THE_HOST = {
    "MPNetModel": SQUARE,
    "DebertaModel": SQUARE | {"embedding_size": 16},
    "DebertaV2Model": SQUARE | {"embedding_size": 16},
    "ConvBertModel": SQUARE | {"embedding_size": 16},
    "T5EncoderModel": {"vocab_size": 64, "d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 2},
    "GPTJForCausalLM": {"vocab_size": 64, "n_embd": 16, "n_inner": 16, "n_head": 2, "n_layer": 2, "rotary_dim": 4},
    "BloomForCausalLM": {"vocab_size": 64, "hidden_size": 16, "n_head": 2, "n_layer": 2},
}


@pytest.mark.parametrize("name", SAVED_BY_THE_HOST)
def test_what_the_host_saved_reads_as_its_own_loader_reads_it(name, tmp_path):
    kind = getattr(zoo, name)
    model = tiny.randomized(kind(kind.config_class(**SAVED_BY_THE_HOST[name])))
    opened = stored(tiny.save(model, tmp_path, tokenizer=False)).open_float()
    if name != "GPTJForCausalLM":  # the host fails to load its safetensors
        model = kind.from_pretrained(str(tmp_path))
    for key, tensor in model.state_dict().items():
        np.testing.assert_array_equal(opened.read(key), tensor.numpy())


def test_a_layout_that_nothing_tells_is_refused(refused, tmp_path):
    folder = tiny.save(zoo.DebertaV2Model(zoo.DebertaV2Config(**SQUARE, embedding_size=16)), tmp_path / "model")
    save_file(tiny.tensors(folder), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    del config["paddlenlp_version"]
    (folder / "config.json").write_text(json.dumps(config))
    assert "fit both" in refused("quantize", folder, "--work-dir", tmp_path / "out")


def test_a_decoders_classifier_reads_a_mask_that_is_given_by_position():
    exact = tiny.build("gpt", zoo.GPTForSequenceClassification, pad_token_id=None)
    setattr(exact.config, AS_IN_TRANSFORMERS, True)
    model = pq.quantize(exact, "w8a16")
    padded = model(paddle.to_tensor([[9, 10, 11, 5, 5]]), None, paddle.to_tensor([[1, 1, 1, 0, 0]]))
    np.testing.assert_allclose(padded, model(paddle.to_tensor([[9, 10, 11]])), atol=1e-3)


def test_the_export_of_a_decoders_classifier_is_refused(tmp_path):
    exact = tiny.build("gpt", zoo.GPTForSequenceClassification)
    setattr(exact.config, AS_IN_TRANSFORMERS, True)
    with pytest.raises(pq.QuantizationError, match="would score a padding token"):
        pq.export(pq.quantize(exact, "w8a16"), tmp_path / "out", "onnx")


def test_a_bert_hides_its_tokenizers_padding_and_not_its_configs(published, tmp_path):
    folder = published("bert", pad_token_id=0)
    vocabulary = {"<s>": 0, "<pad>": 1, "<unk>": 2}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"pad_token": "<pad>"}')
    model = zoo.BertModel.from_pretrained(str(folder), quantize="w8a16")
    model.save_pretrained(str(tmp_path / "out"))
    ids = np.array([[0, 5, 6, 1, 1]])
    expected = first_output(model, {"input_ids": ids, "attention_mask": 1 * (ids != 1)})
    for each in (model, zoo.BertModel.from_pretrained(str(tmp_path / "out"))):
        np.testing.assert_array_equal(first_output(each, {"input_ids": ids}), expected)
