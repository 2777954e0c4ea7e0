"""Runs each page's examples in order, with tiny models under the names that they use."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import paddlenlp.transformers as zoo
import pictures
import pytest
import tiny
import tiny_ocr
import tiny_tasks

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^```(python|console|yaml)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PROGRAMS = (["paddlenlp"], ["paddlex"], ["paddle-quant"])


def commands(block):
    lines = (part for line in block.splitlines() for part in line.removeprefix("$ ").split(" && "))
    return [words[1:] for words in (shlex.split(line, comments=True) for line in lines) if words[:1] in PROGRAMS]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PADDLE_QUANT_CACHE", str(tmp_path / "cache"))
    tiny.save(tiny.build("llama", intermediate_size=128), tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    tiny.save(tiny.build("ernie"), tmp_path / "my-classifier")
    for name in ("train", "dev"):
        rows = ({"text": f"Sentence {number} of the {name} set, and a few more words."} for number in range(32))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples_of(page):
    blocks = BLOCK.findall(page.read_text("utf-8"))
    return [(kind, commands(block) if kind == "console" else block) for kind, block in blocks]


def pages_by_examples():
    """Pages with the very same examples, as a translation has, share one run."""
    found = {}
    for page in PAGES:
        if page.stem not in ("plugins", "benchmarks"):
            found.setdefault(repr(examples_of(page)), []).append(page)
    return [pages for pages in found.values() if any(content for _, content in examples_of(pages[0]))]


@pytest.mark.parametrize("pages", pages_by_examples(), ids=lambda pages: "+".join(map(name_of, pages)))
@pytest.mark.usefixtures("small_built_in_pages")
def test_examples_run(cli, folder, pages, monkeypatch, request):
    page = pages[0]
    if page.stem in ("paddleocr", "documents") or page.match("README*"):
        request.getfixturevalue("official_models")
        tiny_ocr.write(folder)
    if page.stem == "paddlex":
        pictures.colour_classifier(folder / "PP-LCNet_x1_0")
        pictures.write_images(folder / "images"), pictures.write_images(folder / "dev", seed=1), tiny_ocr.write(folder)
    if page.stem == "taskflow" or page.match("README*"):
        monkeypatch.setattr("paddlenlp.taskflow.task.download_check", lambda task: None)
        tiny_tasks.train_uie(folder / "model_best")
        rows = tiny_tasks.extraction_rows()
        tiny_tasks.write_rows(folder / "train.txt", rows[:-40]), tiny_tasks.write_rows(folder / "dev.txt", rows[-40:])
    if page.stem == "training":  # with a tokenizer that PaddleNLP's own AutoTokenizer knows
        shutil.rmtree(folder / "my-classifier")
        tiny_tasks.save(zoo.ErnieForSequenceClassification, folder / "my-classifier")
    if page.stem == "export":
        tiny.save_embedder(folder / "sentence-transformers/all-MiniLM-L6-v2", "mean_tokens", ["Normalize"])
    names = {}
    for kind, block in examples_of(page):
        if kind == "python":
            exec(block, names)
        elif kind == "yaml":
            (folder / block.split()[1]).write_text(block)
        else:
            for arguments in block:
                assert cli(*arguments).out
    if page.stem == "export":
        assert tiny.error(names["vectors"], names["same_vectors"]) < 0.03


@pytest.mark.parametrize("name", ["README.md", "docs/getting-started.md", "docs/paddleocr.md", "docs/taskflow.md"])
def test_a_translation_has_its_originals_examples(name):
    translation = name.replace("docs/", "docs/zh/").replace("README", "README.zh")
    assert examples_of(ROOT / translation) == examples_of(ROOT / name)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], anchor


@pytest.mark.slow
def test_the_plugin_tutorial(folder):
    example, page = ROOT / "examples/paddle-quant-example", (ROOT / "docs/plugins.md").read_text("utf-8")
    blocks = BLOCK.findall(page)
    assert all(block in (example / "paddle_quant_example.py").read_text() for kind, block in blocks if kind == "python")
    subprocess.run(["cp", "-r", example, folder / "example"], check=True)
    subprocess.run([sys.executable, "-m", "pip", "install", "--target", "site", "./example"], check=True)
    outputs = [
        subprocess.check_output(
            [sys.executable, "-m", "paddle_quant_plugin", *each], env=os.environ | {"PYTHONPATH": "site"}, text=True
        )
        for kind, block in blocks
        if kind == "console"
        for each in commands(block)
    ]
    greeting, quantized, exported = outputs
    assert greeting == "Hello, Paddle\n"
    assert "w4-trimmed by trim+gptq" in quantized and "14 in int4, groups of 64" in quantized
    assert "Weights: " in exported and (folder / "smol-npz/model.npz").exists()
