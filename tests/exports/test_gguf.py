"""GGUF files in the real llama.cpp, whose programs are in the folder that PADDLE_QUANT_LLAMA_CPP names."""

import json
import os
import re
import shlex
import socket
import subprocess
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
import paddle
import paddlenlp.transformers as zoo
import pytest
import sentencepiece
import tiny
import tokenizers

import paddle_quant_plugin as pq

TEXT = "It's 2024: the café sold 1,250 cups.\n\nThey'll open  again, 明天见."
SIZES = {"intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def llama_cpp(program):
    if not (folder := os.environ.get("PADDLE_QUANT_LLAMA_CPP")):
        assert not os.environ.get("CI"), "CI must run these"
        pytest.skip("PADDLE_QUANT_LLAMA_CPP is not set")
    return Path(folder, program)


def run_in_llama_cpp(folder, text=TEXT):
    """Returns the ids that it gives the text, and the logits of the next token."""
    options = ["-m", folder / "model.gguf", "-p", text, "-t", "1", "--save-logits", "--logits-output-dir", folder]
    result = subprocess.run([llama_cpp("llama-debug"), *options], capture_output=True, errors="replace")
    assert result.returncode == 0, result.stderr[-3000:]
    ids = np.fromfile(folder / "llamacpp-model-tokens.bin", np.int32)
    return ids.tolist(), np.fromfile(folder / "llamacpp-model.bin", np.float32)


def build(family, **changes):
    from paddle_quant_plugin.importers.hugging_face import qwen3_ernie

    supplied = {"qwen3": qwen3_ernie.Qwen3ForCausalLM, "ernie4_5": qwen3_ernie.Ernie4_5ForCausalLM}
    if family in supplied:
        return tiny.build("llama", supplied[family], **SIZES | {"head_dim": 64} | changes)
    return tiny.build(family, **SIZES | changes)


def exported(tmp_path, family, recipe, **changes):
    source = tiny.save(build(family, **changes), tmp_path / "source")
    model = zoo.AutoModelForCausalLM.from_pretrained(str(source), quantize={"algorithm": "rtn"} | recipe)
    return model, pq.export(model, tmp_path / "gguf", "gguf")


def read_tensors(folder):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(folder / "model.gguf").tensors}


@pytest.mark.parametrize(
    ("family", "recipe", "changes"),
    [
        ("llama", {"scheme": "w4a16"}, {}),
        ("llama", {"scheme": "w8a16"}, {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}}),
        (
            "llama-fused",
            {"scheme": "w4a16", "symmetric": True},
            {"rope_scaling_type": "linear", "rope_scaling_factor": 2.0},
        ),
        ("mistral", {"scheme": "w4a16", "bits": {"v_proj": 8}, "exclude": "down_proj"}, {}),
        ("qwen2", {"scheme": "w8a8"}, {}),
        ("qwen3", {"scheme": "w4a16", "symmetric": False}, {}),
        ("ernie4_5", {"scheme": "w4a16"}, {}),
        ("gemma", {"scheme": "w4a16"}, {"head_dim": 32}),
        ("gpt", {"scheme": "w4a16"}, {}),
    ],
)
def test_llama_cpp_gives_each_familys_logits(tmp_path, family, recipe, changes):
    model, _ = exported(tmp_path, family, recipe | {"export_to": "gguf"}, **changes)
    ids, logits = run_in_llama_cpp(tmp_path / "gguf")
    assert ids == tokenizers.Tokenizer.from_file(str(tmp_path / "source/tokenizer.json")).encode(TEXT).ids
    assert tiny.error(logits, tiny.output(model, paddle.to_tensor([ids]))[0, -1]) < 0.04


@pytest.mark.parametrize(
    ("recipe", "block"),
    [
        ({"scheme": "w4a16"}, "Q4_1"),
        ({"scheme": "w4a16", "symmetric": True}, "Q4_0"),
        ({"scheme": "w8a8"}, "Q8_0"),
    ],
)
def test_the_integers_carry_over_in_the_smallest_block(tmp_path, recipe, block):
    model, report = exported(tmp_path, "llama", recipe)
    tensor = read_tensors(tmp_path / "gguf")["blk.1.ffn_down.weight"]
    assert tensor.tensor_type.name == block and report["layers"][block] >= 2
    with pytest.warns(UserWarning):
        weight = model.llama.layers[1].mlp.down_proj.weight.numpy()
    assert tiny.error(gguf.dequantize(tensor.data, tensor.tensor_type), weight.T) < 1e-3  # float16's rounding


@pytest.mark.parametrize(("options", "widths"), [({}, {5, 6}), ({"export_to": "gguf"}, {5, 8})])
def test_the_mixed_bits_of_a_budget_carry_over(tmp_path, options, widths):
    budget = {"scheme": "w4a16", "max_size": "77kB" if options else "73kB", "calib": list(tiny.ids(8, 48).numpy())}
    model, report = exported(tmp_path, "llama", budget | options)
    chosen = Counter(layer.spec.format.bits for layer in model.sublayers() if hasattr(layer, "spec"))
    assert widths <= chosen.keys() and (6 in chosen) == (6 in widths)  # in GGUF, 6 bits take 8
    assert report["layers"]["Q5_0"] >= chosen[5] - 1  # a tied head counts twice
    ids, logits = run_in_llama_cpp(tmp_path / "gguf")
    assert tiny.error(logits, tiny.output(model, paddle.to_tensor([ids]))[0, -1]) < 0.04


def train_sentencepiece(folder):
    sentences = iter([TEXT, "the cat sold the cups again and again"] * 4)
    options = {"model_type": "bpe", "vocab_size": 320, "byte_fallback": True, "normalization_rule_name": "identity"}
    options |= {"remove_extra_whitespaces": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_prefix=folder / "sentencepiece.bpe", **options
    )
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return [1, *sentencepiece.SentencePieceProcessor(str(folder / "sentencepiece.bpe.model")).encode(TEXT)]


def train_byte_level(folder):
    splitters = tokenizers.pre_tokenizers
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = splitters.Sequence([splitters.Digits(True), splitters.ByteLevel(add_prefix_space=False)])
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=320, initial_alphabet=splitters.ByteLevel.alphabet())
    backend.train_from_iterator([TEXT], trainer)
    backend.save(str(folder / "tokenizer.json"))
    return backend.encode(TEXT).ids


@pytest.mark.parametrize("train", [train_sentencepiece, train_byte_level])
def test_llama_cpp_splits_text_as_the_tokenizer_does(tmp_path, train):
    source = tiny.save(build("llama", vocab_size=352), tmp_path / "source", tokenizer=False)
    expected = train(source)
    model = zoo.AutoModelForCausalLM.from_pretrained(str(source), quantize={"scheme": "w8a16", "algorithm": "rtn"})
    pq.export(model, tmp_path / "gguf", "gguf")
    assert len(expected) < len(TEXT)  # it has merged some
    assert run_in_llama_cpp(tmp_path / "gguf")[0] == expected


@pytest.mark.parametrize(
    ("family", "recipe", "changes", "remedy"),
    [
        ("llama", {"scheme": "w4a16", "group_size": 16}, {}, "--group-size 32"),
        ("llama", {"scheme": "w4a16", "rotate": True}, {}, "without --rotate"),
        ("llama", {"scheme": "w8a8"}, {"intermediate_size": 112}, "--exclude down_proj"),
        ("qwen2", {"scheme": "w8a8"}, {"hidden_act": "relu"}, "relu activation"),
    ],
)
def test_what_it_cannot_hold_is_refused_with_the_options_that_fit(tmp_path, family, recipe, changes, remedy):
    with pytest.raises(pq.QuantizationError, match=remedy):
        exported(tmp_path, family, recipe, **changes)
    assert not (tmp_path / "gguf").exists()


def test_a_model_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(pq.QuantizationError, match="holds its tokenizer"):
        pq.export(pq.quantize(build("llama"), "w8a16"), tmp_path / "gguf", "gguf")


@pytest.mark.slow
def test_the_docs_go_from_a_real_model_to_a_served_chat(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    page = (Path(__file__).parents[2] / "docs/export.md").read_text("utf-8").replace("8080", port)
    section = page.partition("## A chat model in llama.cpp")[2].partition("\n## ")[0]
    quantize, serve, ask = (shlex.split(line) for line in re.findall(r"^\$ (.*?)(?: &)?$", section, re.MULTILINE))
    program = llama_cpp(serve[0])
    cli(*quantize[1:], "--algorithm", "rtn", "--no-verify")
    with subprocess.Popen([program, *serve[1:], "-t", "1", "-c", "256", "-n", "16", "--temp", "0"]) as server:
        try:
            until_loaded = ["--fail", "--retry", "60", "--retry-delay", "1", "--retry-connrefused", "--noproxy", "*"]
            answer = json.loads(subprocess.check_output([*ask, *until_loaded]))
        finally:
            server.kill()
    assert "Paris" in answer["choices"][0]["message"]["content"]
    fields = gguf.GGUFReader("smol-gguf/model.gguf").fields
    assert fields["tokenizer.ggml.tokens"].contents(fields["tokenizer.ggml.eos_token_id"].contents()) == "<|im_end|>"
