"""Each task's figures, against the host's own models and other libraries' metrics."""

import json

import numpy as np
import paddle
import paddlenlp.transformers as zoo
import pytest
import tiny
import tiny_tasks
from paddlenlp.utils.tools import get_bool_ids_greater_than, get_span
from scipy.special import log_softmax
from scipy.stats import rankdata
from seqeval.metrics import f1_score as entity_f1
from sklearn.metrics import f1_score
from sklearn.neighbors import NearestNeighbors

COARSE = ("--scheme", "w4a16", "--algorithm", "rtn")  # so that the two models differ
TEXTS = [text for text, _, _ in tiny_tasks.sentences()][::3]


class Proved:
    """A tiny model, quantized on some evaluation data."""

    def __init__(self, cli, source, kind, data, *options):
        out = source.with_name("out")
        self.arguments = ("quantize", source, *COARSE, "--eval", data, "--work-dir", out, "--overwrite", "--json")
        self.fidelity = cli(*self.arguments, *options).json["fidelity"]
        self.models = [kind.from_pretrained(str(folder)) for folder in (source, out)]
        self.tokenizer = zoo.ErnieTokenizer.from_pretrained(str(source))
        self._cli = cli

    def outputs(self, *columns):
        """Of the float model, and of the quantized one."""
        inputs = [self.tokenizer(*texts, return_tensors="pd") for texts in zip(*columns, strict=True)]
        for model in self.models:
            model.eval()
        return [[model(**each) for each in inputs] for model in self.models]

    def assert_budget_holds(self, calib, unit):
        limit = 0.8 * self.fidelity["drop"]
        assert limit > 0 and self.fidelity["drop_unit"] == unit
        report = self._cli(*self.arguments, "--calib", calib, "--max-drop", limit).json
        assert report["budget"]["raised"] and report["fidelity"]["drop"] <= limit


def write(path, lines):
    path.write_text("\n".join(lines) + "\n", "utf-8")
    return path


@pytest.fixture
def other_texts(tmp_path):
    return write(tmp_path / "calib.txt", [text for text, _, _ in tiny_tasks.sentences() if text not in TEXTS])


def set_f1(found, wanted):
    shared = sum(len(one & other) for one, other in zip(found, wanted, strict=True))
    return 2 * shared / (sum(map(len, found)) + sum(map(len, wanted)))


def test_span_f1(cli, tmp_path):
    source = tiny_tasks.save(zoo.UIE, tmp_path / "float")
    rows = tiny_tasks.extraction_rows()[:60]
    wanted = [{(4 + span["start"], 3 + span["end"]) for span in row["result_list"]} for row in rows]
    rows.append({"content": "北京好", "prompt": "好坏", "result_list": [{"text": "坏", "start": -2, "end": -1}]})
    rows.append({"content": " \r\n北京", "prompt": "地点", "result_list": [{"text": "京", "start": 4, "end": 5}]})
    wanted += [{(2, 2)}, {(5, 5)}]
    model = zoo.UIE.from_pretrained(str(source))
    model.eval()
    probabilities = model(paddle.to_tensor([[1, 9, 10, 2, *range(11, 22)]]), paddle.to_tensor([[0] * 4 + [1] * 11]))
    for layer, own in zip((model.linear_start, model.linear_end), probabilities, strict=True):
        layer.bias.set_value(layer.bias - paddle.logit(own).mean())  # so that about half of the tokens count
    model.save_pretrained(str(source))
    proved = Proved(cli, source, zoo.UIE, tiny_tasks.write_rows(tmp_path / "dev.txt", rows))

    outputs = proved.outputs([row["prompt"] for row in rows], [row["content"] for row in rows])
    exact, rounded = (
        [get_span(*(get_bool_ids_greater_than(each[0].numpy()) for each in pair)) for pair in own] for own in outputs
    )
    assert 0 < set_f1(rounded, exact) == pytest.approx(proved.fidelity["f1_agreement"]) and exact != rounded
    assert 0 < set_f1(exact, wanted) == pytest.approx(proved.fidelity["float_f1"])
    assert set_f1(rounded, wanted) == pytest.approx(proved.fidelity["f1"])


def test_a_span_outside_its_content_is_refused(refused, tmp_path):
    row = {"content": "北京", "prompt": "地点", "result_list": [{"text": "京", "start": 4, "end": 5}]}
    data = tiny_tasks.write_rows(tmp_path / "dev.txt", [row])
    source = tiny_tasks.save(zoo.UIE, tmp_path / "float")
    assert "dev.txt, line 1" in refused("quantize", source, "--eval", data, "--work-dir", tmp_path / "out")


NAMES = ["甲类", "甲类##一个很长很长很长很长很长很长很长的小类", "乙类", "丙类", "丁类", "戊类"]


@pytest.mark.parametrize("layout", ["names", "numbers", "lists", "pandas", "flags"])
def test_multi_label_f1(cli, tmp_path, layout):
    kind = zoo.ErnieForSequenceClassification
    source = tiny_tasks.save(kind, tmp_path / "float", num_labels=6, id2label=dict(enumerate(NAMES)))
    wanted = np.random.default_rng(0).random((len(TEXTS), 6)) < 0.4
    wanted[:, 0] |= wanted[:, 1] | ~wanted.any(1)
    numbers = [np.flatnonzero(row).tolist() for row in wanted]
    labels = {
        "names": [",".join(NAMES[each] for each in row if not (each == 0 and 1 in row)) for row in numbers],
        "numbers": [",".join(map(str, row)) for row in numbers],
        "lists": numbers,
        "pandas": [str([NAMES[each] for each in row]) for row in numbers],
        "flags": wanted.astype(float).tolist(),
    }[layout]
    pairs = list(zip(TEXTS, labels, strict=True))
    lines = [f"{a}\t{b}" if isinstance(b, str) else json.dumps({"text": a, "labels": b}) for a, b in pairs]
    if layout == "pandas":
        lines.insert(0, "text\tlabel")
    proved = Proved(cli, source, kind, write(tmp_path / "dev.txt", lines))

    exact, rounded = (paddle.concat(own).numpy() > 0 for own in proved.outputs(TEXTS))
    assert proved.fidelity["task"] == "multi-label classification"
    assert proved.fidelity["float_f1"] == pytest.approx(f1_score(wanted, exact, average="micro"))
    assert proved.fidelity["f1"] == pytest.approx(f1_score(wanted, rounded, average="micro"))
    assert proved.fidelity["f1_agreement"] == pytest.approx(f1_score(exact, rounded, average="micro"))


def test_a_multi_label_config_needs_no_labels(cli, tmp_path, other_texts):
    kind = zoo.ErnieForSequenceClassification
    source = tiny_tasks.save(kind, tmp_path / "float", num_labels=300, problem_type="multi_label_classification")
    proved = Proved(cli, source, kind, write(tmp_path / "dev.txt", TEXTS))
    proved.assert_budget_holds(other_texts, "estimated points of F1")


TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


@pytest.mark.parametrize("layout", ["conll", "lists", "numbers", "paddlenlp"])
def test_entity_f1(cli, tmp_path, other_texts, layout):
    kind = zoo.ErnieForTokenClassification
    source = tiny_tasks.save(kind, tmp_path / "float", num_labels=5, id2label=dict(enumerate(TAGS)))
    random = np.random.default_rng(0)
    words = [[text[:2], *text[2:]] for text in TEXTS]  # the first has two tokens
    wanted = [random.choice(TAGS, len(each)).tolist() for each in words]
    rows = list(zip(words, wanted, strict=True))
    lines = {
        "conll": ["".join(f"{word} {tag}\n" for word, tag in zip(*row, strict=True)) for row in rows],
        "lists": [json.dumps({"tokens": each, "labels": tags}) for each, tags in rows],
        "numbers": [json.dumps({"tokens": each, "ner_tags": list(map(TAGS.index, tags))}) for each, tags in rows],
        "paddlenlp": ["text_a\tlabel", *("\t".join(map("\x02".join, row)) for row in rows)],
    }[layout]
    proved = Proved(cli, source, kind, write(tmp_path / "dev.txt", lines))

    exact, rounded = (
        [[TAGS[number] for number in np.delete(each[0].argmax(1).numpy(), [0, 2, -1])] for each in own]
        for own in proved.outputs(TEXTS)
    )
    assert 0 < proved.fidelity["float_f1"] == pytest.approx(entity_f1(wanted, exact))
    assert proved.fidelity["f1"] == pytest.approx(entity_f1(wanted, rounded))
    assert 1 > proved.fidelity["f1_agreement"] == pytest.approx(entity_f1(exact, rounded))
    if layout == "conll":
        unlabelled = Proved(cli, source, kind, write(tmp_path / "texts.txt", TEXTS))
        unlabelled.assert_budget_holds(other_texts, "estimated points of F1")


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, lambda states: states.mean(0)),
        ({"pooling_mode": "cls"}, lambda states: states[0]),
        ({"pooling_mode": ["max", "lasttoken"]}, lambda states: np.r_[states.max(0), states[-1]]),
    ],
)
def test_cosine_and_neighbours_are_pooled_as_the_folder_says(cli, tmp_path, other_texts, settings, pool):
    source = tiny_tasks.save(zoo.ErnieModel, tmp_path / "float")
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text(json.dumps(settings))
    (source / "modules.json").write_text(json.dumps([{"path": "1_Pooling", "type": "models.Pooling"}]))
    proved = Proved(cli, source, zoo.ErnieModel, write(tmp_path / "dev.txt", TEXTS))

    exact, rounded = (np.array([pool(each[0][0].numpy()) for each in own]) for own in proved.outputs(TEXTS))
    cosines = (exact * rounded).sum(1) / np.linalg.norm(exact, axis=1) / np.linalg.norm(rounded, axis=1)
    assert 1 - proved.fidelity["cosine"] == pytest.approx(1 - cosines.mean(), rel=0.01)
    nearest = [NearestNeighbors(metric="cosine").fit(each).kneighbors()[1] for each in (exact, rounded)]
    overlap = np.mean([len(set(one) & set(other)) / 5 for one, other in zip(*nearest, strict=True)])
    assert 1 > proved.fidelity["top5_overlap"] == pytest.approx(overlap)
    if "pooling_mode" not in settings:
        proved.assert_budget_holds(other_texts, "points of cosine")


def test_rank_correlation_is_the_mean_over_the_queries(cli, tmp_path, other_texts):
    kind = zoo.ErnieForSequenceClassification
    source = tiny_tasks.save(kind, tmp_path / "float", num_labels=1)
    rows = [{"query": query, "pos": TEXTS[:1], "neg": TEXTS[1:]} for query in tiny_tasks.PLACES]
    proved = Proved(cli, source, kind, tiny_tasks.write_rows(tmp_path / "dev.jsonl", rows))

    correlations = []
    for query in tiny_tasks.PLACES:
        ranks = [rankdata(paddle.concat(own).numpy().ravel()) for own in proved.outputs([query] * len(TEXTS), TEXTS)]
        correlations.append(np.corrcoef(ranks)[0, 1])
    assert 1 > proved.fidelity["rank_correlation"] == pytest.approx(np.mean(correlations), abs=1e-3)
    rows = [{"query": query, "passages": other_texts.read_text("utf-8").split()} for query in tiny_tasks.PEOPLE]
    proved.assert_budget_holds(tiny_tasks.write_rows(tmp_path / "train.jsonl", rows), "points of rank correlation")


def test_an_encoder_decoder_is_judged_on_what_float_writes(cli, tmp_path, other_texts):
    kind = zoo.T5ForConditionalGeneration
    size = {"d_model": 64, "d_kv": 16, "d_ff": 112, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
    config = zoo.T5Config(
        vocab_size=tiny_tasks.SIZE["vocab_size"], tie_word_embeddings=False, bos_token_id=0, eos_token_id=2, **size
    )
    source = tmp_path / "float"
    tiny.randomized(kind(config)).save_pretrained(str(source))
    tiny_tasks.save_tokenizer(source)
    proved = Proved(cli, source, kind, write(tmp_path / "dev.txt", TEXTS[:6]))

    divergences = []
    equal = []
    for text in TEXTS[:6]:
        ids = proved.tokenizer(text, return_tensors="pd")["input_ids"]
        for model in proved.models:
            model.eval()
        written = [model.generate(ids, max_new_tokens=32)[0] for model in proved.models]
        equal.append(written[0].tolist() == written[1].tolist())
        logits = [model(ids, labels=written[0])[1][0].numpy() for model in proved.models]
        exact, rounded = log_softmax(logits, -1)
        divergences.extend((np.exp(exact) * (exact - rounded)).sum(1))
    assert proved.fidelity["kl"] == pytest.approx(np.mean(divergences), rel=0.01)
    assert proved.fidelity["equal_outputs"] == pytest.approx(np.mean(equal))

    said = cli("generate", tmp_path / "out", text, "--max-new-tokens", 32, "--json").json
    assert said["tokens"] == written[1][0].tolist()
    assert cli("eval", tmp_path / "out", "--eval", tmp_path / "dev.txt", "--json").json["fidelity"] == proved.fidelity
    pairs = [{"src": text, "tgt": text[:4]} for text in other_texts.read_text("utf-8").split()[:12]]
    proved.assert_budget_holds(tiny_tasks.write_rows(tmp_path / "train.jsonl", pairs), "points of agreement")
