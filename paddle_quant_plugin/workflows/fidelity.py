"""How close a quantized model stays to float, in the terms of its task."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from ..datasets.records import is_number
from ..errors import QuantizationError
from ..nn.family import is_paddlenlp
from .any_model import call
from .progress import track
from .reference import Reference, first_output

_TASKS = {
    "CausalLM": "language model",
    "LMHeadModel": "language model",
    "SequenceClassification": "sequence classification",
    "TokenClassification": "token classification",
    "MaskedLM": "token classification",
    "QuestionAnswering": "span extraction",
}


def task_of(model: paddle.nn.Layer) -> str:
    task = next((task for suffix, task in _TASKS.items() if type(model).__name__.endswith(suffix)), "features")
    if not is_paddlenlp(model) or (task == "sequence classification" and model.config.num_labels == 1):
        return "features"
    return task


def label_ids(model: paddle.nn.Layer, samples: Sequence[Any]) -> list[int | None]:
    """Each sample's class, from its number or its name. Blank labels and GLUE's -1 count as none."""
    if task_of(model) != "sequence classification":
        return [None] * len(samples)
    names = {str(name).lower(): int(number) for number, name in (model.config.id2label or {}).items()}

    def label_id(sample: Any) -> int | None:
        text = "" if sample.label is None else str(sample.label).strip().lower()
        if text in ("", "-1"):
            return None
        if text in names:
            return names[text]
        text = {"false": "0", "true": "1"}.get(text, text)
        if is_number(text) and (number := float(text.replace(",", "."))) in range(model.config.num_labels):
            return int(number)
        raise QuantizationError(
            f"{sample.where}: the model has no label {sample.label!r}. "
            f"Use 0 to {model.config.num_labels - 1}, or: {', '.join(list(names)[:10])}."
        )

    return list(map(label_id, samples))


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def _compare_rows(totals: dict[str, Any], exact: np.ndarray, rounded: np.ndarray, targets: Any) -> None:
    step = max(1, (1 << 17) // exact.shape[1])  # rows that stay in the cache
    for start in range(0, len(exact), step):
        p, q = _log_softmax(exact[start : start + step]), _log_softmax(rounded[start : start + step])
        totals["kl"] += float(np.einsum("rc,rc->r", np.exp(p), p - q).sum())
        if targets is not None:
            wanted = np.asarray(targets[start : start + step])
            for name, scores in (("float", p), ("quantized", q)):
                totals[f"{name} loss"] -= float(scores[np.arange(len(wanted)), wanted].sum())
                totals[f"{name} right"] += int((scores.argmax(1) == wanted).sum())
    totals["rows"] += len(exact)
    totals["labelled"] += 0 if targets is None else len(targets)


def measure(
    model: paddle.nn.Layer, reference: Reference, description: str = "Comparing with float", shown: list | None = None
) -> dict[str, Any]:
    """`shown` receives a few inputs with both answers: the first ones, and some on which the models differ."""
    task, samples = task_of(model), reference.samples
    labels = label_ids(model, samples)
    totals: dict[str, Any] = defaultdict(int)
    with contextlib.closing(iter(reference)) as outputs:  # type: ignore[type-var]
        for _ in track(samples, description):
            index, exact = next(outputs)
            rounded = first_output(model, call(model, samples[index]))
            if not np.isfinite(rounded).all():
                raise QuantizationError(
                    f"The {'quantized' if np.isfinite(exact).all() else 'float'} model's output is not finite. "
                    "Check the model, or exclude its most extreme layers."
                )
            exact, rounded = (each.reshape(-1, each.shape[-1] if each.ndim else 1) for each in (exact, rounded))
            if task == "features":
                totals["error"] += float(np.square(rounded - exact).sum())
                totals["size"] += float(np.square(exact).sum())
                continue
            targets: Any = None if labels[index] is None else [labels[index]]
            if task == "language model":
                exact, rounded, targets = exact[:-1], rounded[:-1], samples[index].ids[1:]
            _compare_rows(totals, exact, rounded, targets)
            same = exact.argmax(1) == rounded.argmax(1)
            same = same.all(keepdims=True) if task == "span extraction" else same
            if shown is not None and len(shown) < (3 if same.all() or task == "language model" else 6):
                ids, answers = samples[index].ids, [exact.argmax(1), rounded.argmax(1)]
                shown.append(
                    (ids[:24], *(x[:24][-1:] for x in answers)) if task == "language model" else (ids, *answers)
                )
            totals["same"] += int(same.sum())
            totals["answers"] += same.size
    return {"task": task, "samples": len(samples), **_figures(task, totals)}


def _figures(task: str, totals: dict[str, Any]) -> dict[str, Any]:
    """`drop` is what `--max-drop` bounds, in `drop_unit`."""
    if task == "features":
        error = math.sqrt(totals["error"] / max(totals["size"], 1e-30))
        return {"relative_error": error, "drop": 100 * error, "drop_unit": "% output error"}
    figures = {
        "predictions": totals["answers"],
        "kl": max(0.0, totals["kl"] / totals["rows"]),
        "agreement": totals["same"] / totals["answers"],
    }
    if task == "language model":
        exact, rounded = (
            math.exp(min(700, totals[f"{name} loss"] / totals["rows"])) for name in ("float", "quantized")
        )
        return figures | {
            "float_perplexity": exact,
            "perplexity": rounded,
            "drop": 100 * (rounded / exact - 1),
            "drop_unit": "% perplexity",
        }
    if totals["labelled"]:
        exact, rounded = (totals[f"{name} right"] / totals["labelled"] for name in ("float", "quantized"))
        return figures | {
            "float_accuracy": exact,
            "accuracy": rounded,
            "drop": 100 * (exact - rounded),
            "drop_unit": "points of accuracy",
        }
    return figures | {"drop": 100 * (1 - figures["agreement"]), "drop_unit": "points of agreement"}
