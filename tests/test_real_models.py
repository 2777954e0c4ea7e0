"""Published models through the real `paddlenlp` script."""

import json
import os
import subprocess
import sys

import paddlenlp.transformers as zoo
import pytest

pytestmark = pytest.mark.slow


def paddlenlp(*arguments, cwd):
    result = subprocess.run(
        [os.path.join(os.path.dirname(sys.executable), "paddlenlp"), *arguments],
        capture_output=True,
        text=True,
        cwd=cwd,
    )
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr and "INFO" not in result.stderr
    return result.stdout


def test_a_chat_model(tmp_path):
    command = (
        "quantize HuggingFaceTB/SmolLM2-135M-Instruct --scheme w8a8 --work-dir smol-int8 --algorithm rtn "
        "--eval-samples 1 --eval-seqlen 256 --json"
    )
    report = json.loads(paddlenlp(*command.split(), cwd=tmp_path))
    assert report["size"]["bytes"] < 150e6 and report["fidelity"]["kl"] < 0.012
    assert "Paris" in paddlenlp(
        "quant", "generate", "smol-int8", "What is the capital of France?", "--max-new-tokens", "12", cwd=tmp_path
    )
    tokenizer, model = (
        auto.from_pretrained(str(tmp_path / "smol-int8")) for auto in (zoo.AutoTokenizer, zoo.AutoModelForCausalLM)
    )
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "What is the capital of Italy?"}], tokenize=False, add_generation_prompt=True
    )
    assert "Rome" in tokenizer.decode(
        model.generate(**tokenizer(prompt, return_tensors="pd"), max_new_tokens=12)[0][0].tolist()
    )


def test_a_classifier(tmp_path):
    (tmp_path / "dev.tsv").write_text(
        "text\tlabel\nA delight from start to finish.\tpositive\nDull and far too long.\tnegative\n"
    )
    command = (
        "quantize distilbert/distilbert-base-uncased-finetuned-sst-2-english --algorithm rtn --eval dev.tsv "
        "--work-dir out --json"
    )
    report = json.loads(paddlenlp(*command.split(), cwd=tmp_path))
    assert report["size"]["bytes"] < 75e6 and report["fidelity"]["accuracy"] == 1
