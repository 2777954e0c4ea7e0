"""Text encoders: w8a8 against ONNX Runtime's int8, and Taskflow."""

import textwrap
from collections.abc import Sequence
from functools import partial

import numpy as np
from tokenizers import BertWordPieceTokenizer

from ..data import fetch_model
from ..run import FLOAT, Rows, Run, speed_rows

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_BERT = "google-bert/bert-base-multilingual-cased"
PEER = "ONNX Runtime int8"
PASSAGE_CHARACTERS = 1700
MOST_TOKENS = 512
SENTENCES = [
    "周三上午，市图书馆新馆正式向读者开放，馆长在开馆仪式上介绍了三层阅览区的布局。",
    "昨晚的比赛中，主队在最后两分钟连得七分，以九十八比九十六险胜来访的对手。",
    "气象台预计，本周末沿海地区将有一次明显的降雨过程，部分山区可能出现大到暴雨，请市民注意出行安全。",
    "这家工厂去年搬到了江北的新园区。",
]
PAGE = ("".join(SENTENCES) * 4)[:500]  # It leaves no padding to skip.

Outputs = dict[str, list[np.ndarray]]


def tokenize(model: str, texts: Sequence[str], batch_size: int) -> list[dict[str, np.ndarray]]:
    tokenizer = BertWordPieceTokenizer(str(fetch_model(model) / "vocab.txt"), lowercase=model != MULTILINGUAL_BERT)
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MOST_TOKENS)
    batches = []
    for start in range(0, len(texts), batch_size):
        encodings = tokenizer.encode_batch(list(texts[start : start + batch_size]))
        ids = np.array([encoding.ids for encoding in encodings])
        mask = np.array([encoding.attention_mask for encoding in encodings])
        batches.append({"input_ids": ids, "attention_mask": mask})
    return batches


def compare(run: Run, model: str, texts: Sequence[str], batch_size: int) -> tuple[Rows, Outputs]:
    """Times every contender on the same token ids. Returns each text's logits, or its hidden states without padding."""
    source = fetch_model(model)
    batches = tokenize(model, texts, batch_size)
    result = run.quantize(source, "--scheme", "w8a8", "--no-verify", *run.choose([], ["--algorithm", "rtn"]))
    float_file, int8_file = run.call(run.peers, "onnx_encoders.export", source, run.scratch)
    reference = run.start(run.peers, "engines.OnnxRuntime", float_file).call("infer", batches).output
    workers = {
        "w8a8": run.start(run.product, "paddlenlp_models.Encoder", result.folder, model == DISTILBERT),
        PEER: run.start(run.peers, "engines.OnnxRuntime", int8_file),
    }
    timings = run.time({name: partial(worker.call, "infer", batches) for name, worker in workers.items()}, rounds=5)

    rows = {FLOAT: {"mb": result.float_mb}} | speed_rows(timings, "w8a8")
    rows["w8a8"]["mb"] = result.mb
    rows[PEER]["mb"] = int8_file.stat().st_size / 1e6
    lengths = [mask.sum() for batch in batches for mask in batch["attention_mask"]]
    batched = {FLOAT: reference} | {name: timing.output for name, timing in timings.items()}
    outputs = {}
    for name, output_batches in batched.items():
        padded = [output for batch in output_batches for output in batch]
        outputs[name] = [output[:length] for output, length in zip(padded, lengths, strict=True)]
    return rows, outputs


def mean_cosine(vectors: np.ndarray, references: np.ndarray) -> float:
    norms = np.linalg.norm(vectors, axis=1) * np.linalg.norm(references, axis=1)
    return float(np.mean((vectors * references).sum(1) / norms))


def distilbert(run: Run) -> Rows:
    texts, labels = zip(*run.data.labelled_sentences()[: run.choose(None, 8)], strict=True)
    rows, outputs = compare(run, DISTILBERT, texts, 1)
    for name, logits in outputs.items():
        answers = np.argmax(logits, 1)
        rows[name]["accuracy"] = np.mean(answers == labels)
        rows[name]["agreement"] = np.mean(answers == np.argmax(outputs[FLOAT], 1))
    return rows


def minilm(run: Run) -> Rows:
    rows, outputs = compare(run, MINILM, run.data.plain_sentences()[: run.choose(None, 8)], 32)
    embeddings = {name: np.array([text.mean(0) for text in states]) for name, states in outputs.items()}
    for name, row in rows.items():
        row["cosine"] = mean_cosine(embeddings[name], embeddings[FLOAT])
    return rows


def multilingual_bert(run: Run) -> Rows:
    passages = textwrap.wrap(" ".join(run.data.text().split()), PASSAGE_CHARACTERS)
    rows, outputs = compare(run, MULTILINGUAL_BERT, passages[: run.choose(16, 1)], 1)
    for name, row in rows.items():
        row["cosine"] = mean_cosine(np.concatenate(outputs[name]), np.concatenate(outputs[FLOAT]))
    return rows


def taskflow(run: Run) -> Rows:
    source = run.scratch / "uie"
    run.call(run.product, "paddlenlp_models.write_random_uie", source, PAGE, run.choose(12, 1))
    folders = {FLOAT: source, "w8a8": run.round_to_nearest(source, "w8a8").folder}
    workers = {name: run.start(run.product, "paddlenlp_models.Extractor", folder) for name, folder in folders.items()}
    rows = {}
    for title, texts in (("Short sentences", SENTENCES), ("A full page", [PAGE])):
        jobs = {f"{title}, {name}": partial(worker.call, "extract", texts) for name, worker in workers.items()}
        rows |= speed_rows(run.time(jobs, rounds=3), f"{title}, w8a8")
    return rows
