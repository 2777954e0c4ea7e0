import io
import json
import shlex
import sys

import numpy as np
import paddle
import paddlenlp.transformers as zoo
import pytest
import tiny
import tokenizers
from scipy.special import log_softmax

import paddle_quant_plugin as pq


@pytest.fixture
def result(cli, llama, tmp_path):
    cli(
        "quantize",
        llama,
        "--scheme",
        "int4",
        "--algorithm",
        "rtn",
        "--exclude",
        "layers.0.mlp",
        "--work-dir",
        tmp_path / "out",
        "--no-verify",
    )
    return tmp_path / "out"


def test_the_report_matches_a_measurement_made_apart(cli, llama, tmp_path):
    text = "It was a bright cold morning, and the ferry was late. " * 4
    (tmp_path / "eval.txt").write_text(text)
    arguments = [
        "quantize",
        llama,
        "--scheme",
        "w4a16",
        "--eval",
        tmp_path / "eval.txt",
        "--eval-seqlen",
        50,
        "--eval-samples",
        3,
        "--work-dir",
        tmp_path / "out",
    ]
    printed = cli(*arguments).out
    report = json.loads((tmp_path / "out/report.json").read_text())
    ids = np.reshape(zoo.AutoTokenizer.from_pretrained(str(tmp_path / "out"))(text)["input_ids"][:150], (3, 50))
    p, q = (
        log_softmax(tiny.output(zoo.AutoModelForCausalLM.from_pretrained(str(path)), paddle.to_tensor(ids))[:, :-1], -1)
        for path in (llama, tmp_path / "out")
    )
    assert report["fidelity"]["kl"] == pytest.approx((np.exp(p) * (p - q)).sum(-1).mean(), rel=1e-3)
    for key, scores in (("float_perplexity", p), ("perplexity", q)):
        assert report["fidelity"][key] == pytest.approx(
            np.exp(-np.take_along_axis(scores, ids[:, 1:, None], -1).mean()), rel=1e-4
        )
    assert report["size"]["bytes"] == (tmp_path / "out/model.safetensors").stat().st_size
    assert f"{report['fidelity']['kl']:.4f}" in printed and "Decode tokens/s" in printed
    assert shlex.split((tmp_path / "out/quantize.log").read_text().splitlines()[0]) == [
        "paddle-quant",
        *(str(each) if each != tmp_path / "eval.txt" else "YOUR_DATA" for each in arguments),
    ]


@pytest.mark.parametrize("names_in", ["config.json", "id2label.json"])
def test_accuracy_takes_label_names_and_numbers(cli, refused, tmp_path, names_in):
    model = tiny.build("distilbert", **({"id2label": {0: "BAD", 1: "GOOD"}} if names_in == "config.json" else {}))
    model.classifier.bias.set_value(np.array([0, 50], "f"))
    source, data = tiny.save(model, tmp_path / "source"), tmp_path / "dev.csv"
    (source / "id2label.json").write_text('{"0": "BAD", "1": "GOOD"}' if names_in == "id2label.json" else "[]")
    data.write_text("Sentence;Label\nfine;good\nlovely;1\nawful;0\nsuperb;1.0\n")
    report = cli("quantize", source, "--eval", data, "--work-dir", tmp_path / "out", "--json").json
    assert [report["fidelity"][key] for key in ("float_accuracy", "accuracy", "agreement")] == [0.75, 0.75, 1]
    assert list(report["float_layers"]) == ["classifier"]
    data.write_text("text,label\nfine,1\nso so,neutral\n")
    assert "line 3: the model has no label 'neutral'" in refused("eval", tmp_path / "out", "--eval", data)
    assert "generates no text" in refused("generate", tmp_path / "out", "hello")


@pytest.mark.parametrize(
    ("family", "kind", "task"),
    [
        ("bert", None, "token classification"),
        ("roberta", None, "span extraction"),
        ("ernie", zoo.ErnieModel, "features"),
        ("gpt", zoo.GPTModel, "features"),
        ("gemma", None, "language model"),
        ("mistral", None, "language model"),
    ],
)
def test_each_task_is_checked_even_without_a_tokenizer(cli, tmp_path, family, kind, task):
    source = tiny.save(tiny.build(family, kind), tmp_path / "source", tokenizer=False)
    report = cli("quantize", source, "--work-dir", tmp_path / "out", "--json").json
    assert report["fidelity"]["task"] == task and "random tokens" in report["fidelity"]["data"]
    assert 0 < report["fidelity"].get("kl", 0) < 0.001 or 0 < report["fidelity"]["relative_error"] < 0.03
    assert "rounded to nearest" in report["notes"][0]


def test_a_large_float_model_is_timed_with_one_block(cli, result, monkeypatch):
    monkeypatch.setattr("paddle_quant_plugin.workflows.dynamic.streams.WHOLE_FLOAT_BYTES", 0)
    assert cli("eval", result, "--json").json["speed"]["float_tokens_per_second"] > 0


def test_eval_finds_the_float_model_and_refuses_another(cli, refused, result, llama, tmp_path):
    kl = cli("eval", result, "--json").json["fidelity"]["kl"]
    moved = llama.rename(tmp_path / "moved")
    assert "--reference" in refused("eval", result)
    assert cli("eval", result, "--reference", moved, "--json").json["fidelity"]["kl"] == kl
    assert "is not the model" in refused(
        "eval", result, "--reference", tiny.save(tiny.build("llama", seed=1), tmp_path / "other")
    )


def test_generate_goes_through_the_chat_template(cli, result):
    tokenizer = zoo.AutoTokenizer.from_pretrained(str(result))
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "[user]hi[assistant]"
    ids = tokenizer("[user]hi[assistant]", return_tensors="pd")["input_ids"]
    expected = zoo.AutoModelForCausalLM.from_pretrained(str(result)).generate(ids, max_new_tokens=9)[0][0].tolist()
    answer = cli("generate", result, "hi", "--max-new-tokens", 9, "--json").json
    assert answer["tokens"] == expected
    assert cli("generate", result, "--prompt", "hi", "--max-new-tokens", 9).out == answer["text"] + "\n"


def test_generate_without_a_prompt_holds_a_conversation(cli, refused, result, monkeypatch):
    tokenizer = zoo.AutoTokenizer.from_pretrained(str(result))
    model = zoo.AutoModelForCausalLM.from_pretrained(str(result))
    said = "[system]Be brief."
    expected = ""
    for turn in ("hi", "and then?"):
        said += f"[user]{turn}[assistant]"
        answer = model.generate(tokenizer(said, return_tensors="pd")["input_ids"], max_new_tokens=6)[0][0].tolist()
        text = tokenizers.Tokenizer.from_file(str(result / "tokenizer.json")).decode(answer)
        said += text
        expected += text + "\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO("hi\n\nand then?\r\n"))
    assert cli("generate", result, "--system", "Be brief.", "--max-new-tokens", 6).out == expected
    assert "Give a prompt" in refused("generate", result)
    assert "--no-chat turns it off" in refused("generate", result, "hi", "--system", "Be brief.", "--no-chat")


def test_a_conversation_past_the_context_drops_its_oldest_turns(cli, result, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(("a" * 200 + "\n") * 3))
    assert "1 oldest turn(s) are dropped" in cli("generate", result, "--max-new-tokens", 2).err


def test_generate_refuses_a_closed_input_and_a_temperature_that_is_no_number(refused, result, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert "Give a prompt" in refused("generate", result)
    for temperature in ("inf", "nan"):
        assert "--temperature" in refused("generate", result, "hi", "--temperature", temperature)


def test_a_tiny_temperature_is_greedy(cli, result):
    flags = ["hi", "--max-new-tokens", 6]
    assert cli("generate", result, *flags, "--temperature", 1e-40).out == cli("generate", result, *flags).out


def test_top_p_samples_as_the_model_does_under_the_same_seed(cli, result):
    ids = zoo.AutoTokenizer.from_pretrained(str(result))("hi", return_tensors="pd")["input_ids"]
    model = zoo.AutoModelForCausalLM.from_pretrained(str(result))
    paddle.seed(5)
    expected = model.generate(ids, max_new_tokens=9, decode_strategy="sampling", top_k=0, top_p=0.8)[0][0].tolist()
    flags = ["--no-chat", "--top-p", 0.8, "--seed", 5, "--max-new-tokens", 9, "--json"]
    assert cli("generate", result, "hi", *flags).json["tokens"] == expected


def test_inspect_names_the_path_and_the_float_layers(cli, result, monkeypatch):
    shown = cli("inspect", result, "--layers").out
    assert "Path: fused" in shown and "(excluded by 'layers.0.mlp')" in shown and "11 in int4, groups of 64" in shown
    monkeypatch.setenv("PADDLE_QUANT_KERNELS", "portable")
    assert cli("inspect", result, "--json").json["runtime"]["path"] == "layer-by-layer"


def test_a_recipe_holds_every_option_and_flags_win(cli, llama, tmp_path):
    recipe = (
        f"model: llama\r\nwork-dir: {tmp_path / 'out'}\r\nScheme: w4a16\r\nalgorithm: rtn\r\ngroup_size: "
        f"32\r\nno-verify: true\r\nbits: {{o_proj: 8}}\r\n"
    )
    (tmp_path / "recipe.yaml").write_bytes(recipe.encode("utf-16"))
    report = cli("quantize", "--recipe", tmp_path / "recipe.yaml", "--group-size", 16, "--json").json
    assert report["layers"] == {"int8, per channel": 4, "int4, groups of 16": 12} and "fidelity" not in report


def test_the_version(cli):
    assert cli("--version").out == f"paddle-quant-plugin {pq.__version__}\n"


@pytest.mark.parametrize(("flags", "steps"), [([], 3), (["--epochs", 2], 4), (["--max-steps", 1], 1)])
def test_a_flag_of_qat_wins_over_the_files_steps_and_an_absent_one_over_nothing(cli, llama, tmp_path, flags, steps):
    (tmp_path / "recipe.yaml").write_text("max-steps: 3\ntrain-samples: 4\nbatch-size: 2\ndistill: false\njson: true")
    options = ["--algorithm", "rtn", "--seqlen", 8, "--no-verify", "--work-dir", tmp_path / "out"]
    training = json.loads(cli("qat", llama, "--recipe", tmp_path / "recipe.yaml", *options, *flags).out)["training"]
    assert (training["steps"], training["loss"]) == (steps, "cross-entropy")
