"""The search for the smallest result within a budget: how good it is, how long it takes, and how steady it is."""

import json
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..data import fetch_model
from ..run import Result, Rows, Run
from . import language
from .encoders import DISTILBERT, MINILM, tokenize

Options = Mapping[str, object]

_FOUR_BITS: Options = {"scheme": "w4a16"}
_NARROW_TABLES: Options = _FOUR_BITS | {"bits": {"word_embeddings": 4}}
_ROTATED_WORDS: Options = _NARROW_TABLES | {"rotate": True}
_ENCODER_GUESSES = {
    "4-bit words": _NARROW_TABLES,
    "4-bit words, per channel": _NARROW_TABLES | {"group_size": -1},
    "4-bit words, rotated": _ROTATED_WORDS,
}
_DECODER_GUESSES = {
    f"rotated, {size}": _FOUR_BITS | {"rotate": True, "max_size": size} for size in ("88MB", "90MB", "92MB")
}
_ENCODER_BUDGETS = (("DistilBERT", DISTILBERT, 1), ("MiniLM", MINILM, 0.5))
_DRAWS = 10
_DRAWN_ROWS = 200


class Subject(NamedTuple):
    """A model with its `data` and a budget, and the options that an expert might try by hand.

    Attributes:
        max_drop: The budget. Without one, the loss must be negligible.
        time: Returns how many times as fast one result is as another, on the work where it gains least.
    """

    title: str
    model: Path
    data: Options
    max_drop: float | None
    guesses: Mapping[str, Options]
    time: Callable[[Result, Result], float]


def _time_encoders(run: Run, model: str, result: Result, baseline: Result) -> float:
    load = partial(run.start, run.product, "paddlenlp_models.Encoder")
    workers = {"result": load(result.folder, model == DISTILBERT), "w8a8": load(baseline.folder, model == DISTILBERT)}
    speedups = []
    for batch_size in (1, 32):
        batches = tokenize(model, run.data.plain_sentences()[: run.choose(256, 2)], batch_size)
        timings = run.time({name: partial(worker.call, "infer", batches) for name, worker in workers.items()})
        speedups.append(timings["result"].speedup_over(timings["w8a8"]))
    for worker in workers.values():
        worker.close()
    return min(speedups)


def _time_decoders(run: Run, result: Result, baseline: Result) -> float:
    workers = {"result": language.load(run, result), "w8a8": language.load(run, baseline)}
    speedups = []
    for length, count in ((1, language.DECODED_TOKENS), (language.PROMPT_TOKENS, 1)):
        timings = run.time(
            {name: partial(language.generate_fresh, each, length, count) for name, each in workers.items()}
        )
        speedups.append(timings["result"].speedup_over(timings["w8a8"]))
    return min(speedups)


def _write_sentences(run: Run) -> Path:
    return run.write_rows("sentences.jsonl", run.data.labelled_sentences())


def _list_subjects(run: Run) -> Iterator[Subject]:
    sentences = {"calib": run.data.training_sentences(), "eval": _write_sentences(run)}
    for title, model, max_drop in _ENCODER_BUDGETS:
        source = fetch_model(model, with_pooling=model == MINILM)
        guesses = _ENCODER_GUESSES | {"the same, with the budget": _ROTATED_WORDS | {"max_drop": max_drop}}
        yield Subject(title, source, sentences, max_drop, guesses, partial(_time_encoders, run, model))
    text = {"calib": run.data.calibration_text(), "eval": run.write("text.txt", run.data.text())}
    yield Subject("135M", language.smol("135M"), text, None, _DECODER_GUESSES, partial(_time_decoders, run))


def _quantize(run: Run, model: Path, options: Options) -> Result:
    brief = run.choose({}, {"calib_samples": 2, "eval_samples": 2, "calib_seqlen": 32, "eval_seqlen": 32})
    return run.quantize(model, "--recipe", run.write("recipe.yaml", json.dumps({**options, **brief}, default=str)))


def _loss(subject: Subject, result: Result) -> float:
    return result.report["fidelity"]["drop"] if subject.max_drop else result.report["verdict"]["harm"]["value"]


def _compare(run: Run, subject: Subject) -> Rows:
    tried = {"w8a8": {"scheme": "w8a8"}, "w4a16": _FOUR_BITS, **run.choose(subject.guesses, {})}
    by_hand = {name: _quantize(run, subject.model, subject.data | options) for name, options in tried.items()}
    found = _quantize(run, subject.model, subject.data | {"scheme": "auto", "max_drop": subject.max_drop})
    limit = subject.max_drop or found.report["verdict"]["harm"]["negligible"]
    passing: Sequence[float] = [each.mb for each in by_hand.values() if _loss(subject, each) <= limit]
    rows = {
        name: {"mb": result.mb, "loss": _loss(subject, result), "quantizing_seconds": result.seconds}
        for name, result in (by_hand | {"auto": found}).items()
    }
    rows["auto"] |= {
        "size_ratio": found.mb / min(passing, default=found.float_mb),
        "time_ratio": found.seconds / by_hand["w4a16"].seconds,
        "speedup": subject.time(found, by_hand["w8a8"]),
    }
    return {f"{subject.title}, {name}": row for name, row in rows.items()}


def auto(run: Run) -> Rows:
    return {title: row for subject in _list_subjects(run) for title, row in _compare(run, subject).items()}


def draws(run: Run) -> Rows:
    rows = {}
    for title, model, max_drop in _ENCODER_BUDGETS:
        source = fetch_model(model, with_pooling=model == MINILM)
        budget = {"scheme": "auto", "max_drop": max_drop, "eval": _write_sentences(run)}
        sizes = []
        for seed in range(run.choose(_DRAWS, 1)):
            drawn = random.Random(seed).sample(run.data.plain_sentences(), _DRAWN_ROWS)
            sizes.append(_quantize(run, source, budget | {"calib": run.write("drawn.txt", "\n".join(drawn))}).mb)
        rows[f"{title}, --max-drop {max_drop}"] = {
            "sizes": sizes,
            "mb_range": [min(sizes), max(sizes)],
            "size_spread": max(sizes) / min(sizes) - 1,
        }
    return rows
