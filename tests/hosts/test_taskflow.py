"""Taskflow, with stock Taskflow on the float model as the oracle."""

import inspect
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import paddlenlp.transformers as zoo
import pytest
import sentencepiece
import tiny
import tiny_tasks
from fastapi.testclient import TestClient
from internals import path_of
from paddlenlp import SimpleServer, Taskflow
from paddlenlp.prompt import AutoTemplate, PromptModelForSequenceClassification, SoftVerbalizer
from paddlenlp.taskflow.models import LSTMModel, SkepSequenceModel
from paddlenlp.transformers.semantic_search.modeling import ErnieEncoder

import paddle_quant_plugin as pq
from paddle_quant_plugin.nn.layers import QuantizedLinear

TEXTS = ["张三去了北京。", "今天哈尔滨下雨，赵小明没有去。", "好"]
SCHEMA = ["人物", "地点"]
QUICK = ("--scheme", "w8a16", "--algorithm", "rtn", "--no-verify")


@pytest.fixture(autouse=True)
def downloads(monkeypatch, no_network):
    """The names of the files that the host would have fetched."""
    asked = []
    monkeypatch.setattr("paddlenlp.taskflow.task.download_check", lambda task: None)
    monkeypatch.setattr("paddlenlp.taskflow.task.download_file", lambda folder, name, *source: asked.append(name))
    yield asked
    paddle.disable_static()


@pytest.fixture(scope="module")
def uie(tmp_path_factory):
    return tiny_tasks.train_uie(tmp_path_factory.mktemp("uie"))


def stock(task, folder, tmp_path, **options):
    """On a copy, since it writes into its folder."""
    return Taskflow(task, task_path=str(shutil.copytree(folder, tmp_path / "stock")), **options)


def assert_alike(actual, expected, tolerance=0.03):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_alike(list(actual.items()), list(expected.items()), tolerance)
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_alike(one, other, tolerance)
    elif isinstance(expected, np.ndarray | paddle.Tensor):
        assert tiny.error(np.array(actual), np.array(expected)) < tolerance
    elif isinstance(expected, float | np.floating):
        assert actual == pytest.approx(expected, abs=tolerance)
    elif not inspect.isgenerator(expected):  # feature extraction also returns its used-up batches
        assert actual == expected


def is_quantized(flow):
    return any(isinstance(layer, QuantizedLinear) for layer in flow.task_instance._model.sublayers())


def both_entrances(cli, tmp_path, task, source, **options):
    """Neither may change its folder."""
    cli("quantize", source, *QUICK, "--work-dir", tmp_path / "out")
    for folder, quantize in ((tmp_path / "out", None), (source, "w8a16")):
        before = tiny.snapshot(folder)
        flow = Taskflow(task, task_path=str(folder), quantize=quantize, **options)
        assert is_quantized(flow)
        yield flow
        assert tiny.snapshot(folder) == before


def test_a_trained_uie_finds_the_spans_that_it_finds_in_float(cli, uie, tmp_path, downloads, caplog):
    rows = tiny_tasks.extraction_rows()
    train = tiny_tasks.write_rows(tmp_path / "train.txt", rows[:-40])
    dev = tiny_tasks.write_rows(tmp_path / "dev.txt", rows[-40:])
    options = ("--calib", train, "--eval", dev, "--max-drop", 1, "--work-dir", tmp_path / "out", "--json")
    fidelity = cli("quantize", uie, *options).json["fidelity"]

    texts = [text for text, _, _ in tiny_tasks.sentences()]
    expected = stock("information_extraction", uie, tmp_path, schema=SCHEMA)(texts)
    assert [found["地点"][0]["text"] for found in expected] == [place for _, _, place in tiny_tasks.sentences()]
    assert (fidelity["float_f1"], fidelity["f1"], fidelity["drop_unit"]) == (1, 1, "points of F1")

    downloads.clear()
    before = tiny.snapshot(tmp_path / "out")
    flow = Taskflow("information_extraction", schema=SCHEMA, task_path=str(tmp_path / "out"))
    assert_alike(flow(texts), expected)
    flow.set_schema(["地点"])
    assert list(flow(texts[0])[0]) == ["地点"]
    assert path_of(flow.task_instance._model)[0] == "fused" and "layer by layer" not in caplog.text
    assert tiny.snapshot(tmp_path / "out") == before and not downloads


def test_a_default_model_is_quantized_as_it_loads(uie, tmp_path, downloads):
    shutil.copytree(uie, tmp_path / "taskflow/information_extraction/uie-base")
    flow = Taskflow("information_extraction", schema=SCHEMA, home_path=str(tmp_path), quantize="w8a8")
    assert is_quantized(flow) and "model_state.pdparams" in downloads  # the host still keeps its own files current
    assert_alike(flow(TEXTS), stock("information_extraction", uie, tmp_path, schema=SCHEMA)(TEXTS))


def test_an_old_uie_checkpoint_is_read_and_not_rewritten(cli, uie, tmp_path):
    old = shutil.copytree(uie, tmp_path / "old")
    state = paddle.load(str(old / "model_state.pdparams"))
    paddle.save(
        {name.replace("ernie.", "encoder."): each for name, each in state.items()}, str(old / "model_state.pdparams")
    )
    (old / "config.json").unlink()
    config = {"init_class": "UIE", "init_args": [{**tiny_tasks.SIZE, "init_class": "ErnieModel"}]}
    (old / "model_config.json").write_text(json.dumps(config))
    expected = stock("information_extraction", uie, tmp_path, schema=SCHEMA)(TEXTS)
    for flow in both_entrances(cli, tmp_path, "information_extraction", old, schema=SCHEMA):
        assert_alike(flow(TEXTS), expected)


def test_the_simple_server_serves_it(uie, tmp_path):
    app = SimpleServer()
    app.register_taskflow("uie", Taskflow("information_extraction", schema=SCHEMA, task_path=str(uie), quantize="w8a8"))
    answer = TestClient(app).post("/uie", json={"data": {"text": TEXTS[:1]}})
    assert answer.json()["result"][0]["人物"][0]["text"] == "张三"


def save_uie_m(folder):
    folder.mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text for text, _, _ in tiny_tasks.sentences()),
        model_prefix=str(folder.parent / "pieces"),
        model_type="char",
        minloglevel=2,
    )
    model = tiny.randomized(zoo.UIEM(zoo.ErnieMConfig(**tiny_tasks.SIZE)))
    model.save_pretrained(str(folder))
    vocabulary = folder.parent / "vocab.txt"
    vocabulary.write_text("\n".join(["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *tiny_tasks.CHARACTERS]), "utf-8")
    zoo.ErnieMTokenizer(str(vocabulary), str(folder.parent / "pieces.model")).save_pretrained(str(folder))
    return folder


def test_uie_m_computes_what_its_static_graph_does(cli, tmp_path):
    source = save_uie_m(tmp_path / "float")
    options = {"model": "uie-m-base", "schema": SCHEMA[:1], "position_prob": 1}

    def probabilities(flow):
        flow(TEXTS)
        return [handle.copy_to_cpu() for handle in flow.task_instance.output_handle]

    expected = probabilities(stock("information_extraction", source, tmp_path, **options))
    for flow in both_entrances(cli, tmp_path, "information_extraction", source, **options):
        assert_alike(probabilities(flow), expected)


LABELS = {"num_labels": 3, "id2label": {0: "甲", 1: "乙", 2: "丙"}}
CASES = {
    "classification": ("text_classification", zoo.ErnieForSequenceClassification, LABELS, {"batch_size": 2}, TEXTS),
    "multi-label": (
        "text_classification",
        zoo.ErnieForSequenceClassification,
        LABELS,
        {"problem_type": "multi_label", "multilabel_threshold": 0.01},
        TEXTS,
    ),
    "utc": (
        "zero_shot_text_classification",
        zoo.UTC,
        {},
        {"schema": ["好", "坏", "下雨"], "batch_size": 2, "pred_threshold": 0.01},
        TEXTS,
    ),
    "skep": (
        "sentiment_analysis",
        SkepSequenceModel,
        {"tokenizer": zoo.SkepTokenizer, "num_labels": 2},
        {"model": "skep_ernie_1.0_large_ch", "batch_size": 2},
        TEXTS,
    ),
    "fill-mask": ("fill_mask", zoo.ErnieForMaskedLM, {}, {}, ["张三去了[MASK]京。"]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_task_returns_what_it_returns_in_float(cli, tmp_path, case, caplog):
    task, kind, settings, options, inputs = CASES[case]
    source = tiny_tasks.save(kind, tmp_path / "float", **settings)
    expected = stock(task, source, tmp_path, **options)(inputs)
    assert expected
    for flow in both_entrances(cli, tmp_path, task, source, **options):
        assert_alike(flow(inputs), expected)
    assert "layer by layer" not in caplog.text


def test_a_config_that_asks_for_a_cache_changes_no_answer(cli, tmp_path):
    source = tiny_tasks.save(zoo.BertForMaskedLM, tmp_path / "float", zoo.BertTokenizer)
    expected = stock("fill_mask", source, tmp_path)("张三去了[MASK]京。")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"use_cache": True}))  # as on Hugging Face
    for flow in both_entrances(cli, tmp_path, "fill_mask", source):
        assert_alike(flow("张三去了[MASK]京。"), expected)


def serve_by_name(monkeypatch, name, folder, *classes):
    """Stock Taskflow would download these from Baidu."""
    for kind in classes:
        original = kind.from_pretrained

        def load(given, *args, original=original, **options):
            return original(str(folder) if given == name else given, *args, **options)

        monkeypatch.setattr(kind, "from_pretrained", load)


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        ("simbert-base-chinese", zoo.BertModel),
        ("rocketqa-nano-cross-encoder", ErnieEncoder),
        ("rocketqav2-en-marco-cross-encoder", ErnieEncoder),
    ],
)
def test_similarity(cli, tmp_path, monkeypatch, model, kind, caplog):
    source = tiny_tasks.save(kind, tmp_path / "float")
    pairs = [TEXTS[:2], TEXTS[1:]]
    with monkeypatch.context() as patch:
        serve_by_name(patch, model, source, zoo.AutoTokenizer, zoo.ErnieTokenizer)
        expected = stock("text_similarity", source, tmp_path, model=model, batch_size=2)(pairs)
    for flow in both_entrances(cli, tmp_path, "text_similarity", source, model=model, batch_size=2):
        assert_alike(flow(pairs), expected, tolerance=0.01)
    assert "layer by layer" not in caplog.text


@pytest.mark.parametrize(
    ("model", "kind", "options"),
    [
        ("rocketqa-zh-nano-query-encoder", zoo.ErnieModel, {}),
        ("moka-ai/m3e-base", zoo.BertModel, {"pooling_mode": "mean_tokens"}),
    ],
)
def test_feature_extraction_takes_the_users_folder(cli, tmp_path, monkeypatch, model, kind, options):
    source = tiny_tasks.save(kind, tmp_path / "float")
    options = {"model": model, "batch_size": 2, "return_tensors": "np", **options}
    with monkeypatch.context() as patch:
        serve_by_name(patch, model, source, zoo.AutoTokenizer, zoo.AutoModel, ErnieEncoder)
        expected = stock("feature_extraction", source, tmp_path, **options)(TEXTS)
    for flow in both_entrances(cli, tmp_path, "feature_extraction", source, **options):
        assert_alike(flow(TEXTS), expected)


def test_summarization(cli, tmp_path):
    special = {"unk_token_id": 4, "mask_token_id": 3, "bos_token_id": 1, "eos_token_id": 3}
    source = tiny_tasks.save(zoo.UNIMOLMHeadModel, tmp_path / "float", zoo.UNIMOTokenizer, **special)
    options = {"model": "unimo-text-1.0-summary", "max_length": 3, "batch_size": 2}
    expected = stock("text_summarization", source, tmp_path, **options)(TEXTS[:2])
    assert any(expected)
    for flow in both_entrances(cli, tmp_path, "text_summarization", source, **options):
        assert flow(TEXTS[:2]) == expected


def test_pp_uie_takes_the_users_folder(cli, tmp_path, monkeypatch):
    source = tiny.save(tiny.build("qwen2"), tmp_path / "float")
    cli("quantize", source, *QUICK, "--work-dir", tmp_path / "tokenized")
    tokenizer = zoo.AutoTokenizer.from_pretrained(str(tmp_path / "tokenized"))
    name = "paddlenlp/PP-UIE-0.5B"
    options = {"model": name, "schema": SCHEMA, "precision": "float32", "tgt_length": 2}
    with monkeypatch.context() as patch:
        serve_by_name(patch, name, source, zoo.AutoModelForCausalLM)
        patch.setattr(zoo.AutoTokenizer, "from_pretrained", lambda name: tokenizer)
        expected = Taskflow("information_extraction", **options)(TEXTS[0])
    flow = Taskflow("information_extraction", task_path=str(tmp_path / "tokenized"), **options)
    assert flow(TEXTS[0]) == expected and path_of(flow.task_instance._model)[0] == "fused"


def test_a_prompt_model_is_quantized_once_its_state_is_loaded(tmp_path):
    source = tmp_path / "float"
    tokenizer = tiny_tasks.save_tokenizer(source)
    base = zoo.ErnieForMaskedLM.from_pretrained(str(tiny_tasks.save(zoo.ErnieForMaskedLM, source / "plm")))
    shutil.copy(source / "plm/config.json", source)
    template = AutoTemplate.create_from("{'text': 'text_a'}是{'mask'}", tokenizer, 32, model=base)
    verbalizer = SoftVerbalizer({"甲": ["好"], "乙": ["坏"]}, tokenizer, base)
    trained = tiny.randomized(PromptModelForSequenceClassification(base, template, verbalizer), seed=1)
    template.save(str(source))
    verbalizer.save(str(source))
    paddle.save(trained.state_dict(), str(source / "model_state.pdparams"))

    flow = Taskflow("text_classification", mode="prompt", task_path=str(source), quantize="w8a16")
    assert is_quantized(flow)
    assert_alike(flow(TEXTS), stock("text_classification", source, tmp_path, mode="prompt")(TEXTS))


def test_the_default_sentiment_model_is_no_transformer(tmp_path):
    source = tmp_path / "float"
    source.mkdir()
    (source / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", *tiny_tasks.PEOPLE, *tiny_tasks.PLACES]), "utf-8")
    model = LSTMModel(12, 2, direction="bidirect", padding_idx=0, pooling_type="max")
    paddle.save(model.state_dict(), str(source / "model_state.pdparams"))
    flow = Taskflow("sentiment_analysis", task_path=str(source), quantize="w8a8")
    assert is_quantized(flow)
    assert_alike(flow(TEXTS), stock("sentiment_analysis", source, tmp_path)(TEXTS))


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("dependency_parsing", {"quantize": "w8a8"}, "dependency_parsing with ddparser cannot run quantized"),
        ("poetry_generation", {}, "poetry_generation with gpt-cpm-large-cn cannot run quantized"),
        ("word_segmentation", {"mode": "fast"}, "word_segmentation with fast cannot run quantized"),
        ("text_correction", {}, "takes no quantized folder"),
        ("information_extraction", {"quantize": "w8a8"}, "already quantized"),
        ("information_extraction", {"quantize": "w9a9"}, "Unknown scheme"),
        ("text_classification", {}, "has no tokenizer"),
    ],
)
def test_refusals_name_their_cause_and_leave_the_folder_alone(tmp_path, downloads, task, options, message):
    pq.quantize(tiny.build("ernie")).save_pretrained(str(tmp_path))
    before = tiny.snapshot(tmp_path)
    with pytest.raises(pq.QuantizationError, match=message):
        Taskflow(task, task_path=str(tmp_path), **options)
    assert tiny.snapshot(tmp_path) == before and not downloads


def test_a_folder_without_weights_gets_none_downloaded(uie, tmp_path, downloads):
    folder = shutil.copytree(uie, tmp_path / "float", ignore=shutil.ignore_patterns("*.pdparams"))
    with pytest.raises(pq.QuantizationError, match="has no weights"):
        Taskflow("information_extraction", task_path=str(folder), quantize="w8a8")
    assert not downloads


def test_nptag(cli, tmp_path):
    source = tiny_tasks.save(zoo.ErnieCtmNptagModel, tmp_path / "float", zoo.ErnieCtmTokenizer, embedding_size=32)
    (source / "name_category_map.json").write_text(json.dumps({"人物": "a", "地点": "b"}))
    expected = stock("knowledge_mining", source, tmp_path, model="nptag")(TEXTS[:2])
    for flow in both_entrances(cli, tmp_path, "knowledge_mining", source, model="nptag"):
        assert flow(TEXTS[:2]) == expected


def test_wordtag_is_judged_by_its_tags(cli, tmp_path):
    settings = {"embedding_size": 32, "num_labels": 5}
    source = tiny_tasks.save(zoo.ErnieCtmWordtagModel, tmp_path / "float", zoo.ErnieCtmTokenizer, **settings)
    options = ("--calib-samples", 4, "--eval-samples", 4, "--work-dir", tmp_path / "out", "--json")
    assert cli("quantize", source, *options).json["fidelity"]["drop_unit"] == "points of agreement"


def test_threads_that_share_a_task_get_their_own_answers(uie):
    flow = Taskflow("information_extraction", schema=SCHEMA, task_path=str(uie), quantize="w8a16")
    sentences = tiny_tasks.sentences()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(flow, [text for text, *_ in sentences]))
    finally:
        sys.setswitchinterval(interval)
    assert answers == [flow(text) for text, *_ in sentences]
    assert (
        sum(answer[0]["人物"][0]["text"] == person for answer, (_, person, _) in zip(answers, sentences, strict=True))
        > 90
    )
