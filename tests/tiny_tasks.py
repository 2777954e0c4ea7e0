"""Tiny models of Taskflow's tasks, with a vocabulary of some Chinese characters, and a UIE that has been trained."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np
import paddle
import paddlenlp.transformers as zoo
import tiny

PEOPLE = ["张三", "李四", "王五", "赵小明", "孙小红"]
PLACES = ["北京", "上海", "广州", "哈尔滨", "杭州"]
_FORMS = ["{0}去了{1}。", "昨天{0}在{1}开会。", "{1}是{0}的家。", "今天{1}下雨，{0}没有去。"]
_SPECIAL = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]", "[O-MASK]"]
CHARACTERS = sorted(set("".join([*PEOPLE, *PLACES, *_FORMS, "人物地点好坏"])) - set("{}01"))
SIZE = {
    "vocab_size": len(_SPECIAL) + len(CHARACTERS),
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
SIZE |= {"intermediate_size": 112, "max_position_embeddings": 514}


def sentences():
    """Each with its person and its place."""
    return [(form.format(person, place), person, place) for person in PEOPLE for place in PLACES for form in _FORMS]


def extraction_rows():
    """As UIE's own scripts write them, in a fixed shuffled order."""
    rows = []
    for text, person, place in sentences():
        for prompt, found in (("人物", person), ("地点", place)):
            span = {"text": found, "start": text.index(found), "end": text.index(found) + len(found)}
            rows.append({"content": text, "result_list": [span], "prompt": prompt})
    return [rows[place] for place in np.random.default_rng(0).permutation(len(rows))]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


def save_tokenizer(folder, kind=zoo.ErnieTokenizer):
    folder.mkdir(parents=True, exist_ok=True)
    lines = [*_SPECIAL, *CHARACTERS]
    if kind is zoo.UNIMOTokenizer:
        lines = [f"{token}\t{number}" for number, token in enumerate(lines)]
    (folder / "vocab.txt").write_text("\n".join(lines) + "\n", "utf-8")
    tokenizer = kind(str(folder / "vocab.txt"), model_max_length=512)
    tokenizer.save_pretrained(str(folder))
    return tokenizer


def save(kind, folder, tokenizer=zoo.ErnieTokenizer, **settings):
    model = tiny.randomized(kind(kind.config_class(**SIZE | settings)))
    model.save_pretrained(str(folder))
    save_tokenizer(folder, tokenizer)
    return folder


def train_uie(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in _trained_uie().items():
        (folder / name).write_bytes(content)
    return folder


@functools.cache
def _trained_uie():
    with tempfile.TemporaryDirectory() as folder:
        return {path.name: path.read_bytes() for path in _train_uie(Path(folder)).iterdir()}


def _train_uie(folder):
    """On all but the last 40 rows. It sees padding, as the real ones have."""
    paddle.seed(0)
    tokenizer = save_tokenizer(folder)
    model = zoo.UIE(
        zoo.ErnieConfig(**SIZE, initializer_range=0.1, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    )
    rows = extraction_rows()[:-40]
    prompts, texts = ([row[name] for row in rows] for name in ("prompt", "content"))
    inputs = tokenizer(prompts, texts, padding="max_length", max_length=24, return_tensors="pd")
    targets = np.zeros((2, len(rows), 24), np.float32)
    for place, row in enumerate(rows):
        (span,) = row["result_list"]
        targets[0, place, 4 + span["start"]] = targets[1, place, 3 + span["end"]] = 1

    optimizer = paddle.optimizer.Adam(3e-3, parameters=model.parameters())
    for step in range(300):
        batch = slice(step % 8, None, 8)
        probabilities = paddle.stack(model(**{name: each[batch] for name, each in inputs.items()}))
        paddle.nn.functional.binary_cross_entropy(probabilities, paddle.to_tensor(targets[:, batch])).backward()
        optimizer.step()
        optimizer.clear_grad()
    model.save_pretrained(str(folder))
    return folder
