"""The two losses of the `qat` command: distillation from the float model's stored outputs, and cross-entropy.

Each gives a sum over rows. A row is one prediction: of a token, or of a whole text.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import paddle
from paddle.nn.functional import cross_entropy, softmax
from scipy import special

from ...calibration.stream import Spill
from ...datasets.samples import TokenSample
from ...evaluation.tasks import LANGUAGE_MODEL, SPAN_EXTRACTION, Answer
from ...runtime.progress import track
from ..dynamic.runner import call_model
from ..dynamic.streams import StreamFactory, open_reference
from ..dynamic.text_runner import TextRunner
from .distillation import extract_logits

PASS_TOKENS = 512  # the activations of one backward pass are all in memory at once
_KEPT_TOKENS = 128  # the likeliest of the vocabulary, whose probabilities are kept
_LEAST_REST = 1e-5  # is added to the probability of all other tokens, which round-off could make zero or less


def split_into_passes(samples: Sequence[TokenSample]) -> Iterator[list[TokenSample]]:
    """Yields groups of samples of like length, each of at most `PASS_TOKENS` with its padding, or of one sample."""
    group: list[TokenSample] = []
    for sample in sorted(samples, key=lambda sample: len(sample.ids)):
        if group and (len(group) + 1) * len(sample.ids) > PASS_TOKENS:
            yield group
            group = []
        group.append(sample)
    if group:
        yield group


def compute_logits(runner: TextRunner, samples: Sequence[TokenSample]) -> paddle.Tensor:
    """Returns the logits [rows, classes], without padding. A span head's classes are the start and the end."""
    arrays = runner.padded(samples)
    logits = extract_logits(call_model(runner.model, arrays), runner.model)
    if runner.task is SPAN_EXTRACTION:
        logits = paddle.stack(logits.split(2), -1)
    if logits.ndim == 2:
        return logits
    is_token = arrays["attention_mask"].ravel() != 0
    rows = logits.flatten(0, 1)
    return rows if is_token.all() else paddle.gather(rows, paddle.to_tensor(np.flatnonzero(is_token)))


def label_losses(runner: TextRunner, samples: Sequence[TokenSample]) -> paddle.Tensor:
    """Returns each row's cross-entropy with the sample's label or, in a language model, with the next token."""
    if runner.task is LANGUAGE_MODEL:
        ignored = -100
        labels = np.concatenate([np.append(sample.ids[1:], ignored) for sample in samples])
    else:
        labels = np.array([runner.text_model.label_class(sample) for sample in samples])
    return cross_entropy(compute_logits(runner, samples), paddle.to_tensor(labels, "int64"), reduction="none")


class Teacher:
    """What the distillation loss needs of the float model's outputs. That model runs once, a block at a time.

    Of a whole vocabulary's probabilities only the largest are kept, and the others count as one more class.
    """

    def __init__(self, streams: StreamFactory, samples: Sequence[TokenSample], spill: Spill, scratch: Path) -> None:
        assert isinstance(streams.runner, TextRunner)
        self._predicts_tokens = streams.runner.text_model.predicts_tokens
        self._spill = spill
        reference = open_reference(streams, samples, scratch, lambda _, outputs: Answer(streams.runner.task, outputs))
        with contextlib.closing(reference):
            for sample, answer in track(reference, "Keeping the float model's answers"):
                spill[sample.key] = self._summarize(answer.value)

    def _summarize(self, outputs: list[np.ndarray]) -> np.ndarray:
        """Returns the logits [rows, classes], or else the likeliest tokens' ids and probabilities [rows, 2, tokens]."""
        logits = np.stack(outputs, -1) if len(outputs) == 2 else outputs[0]
        rows = logits.reshape(-1, logits.shape[-1])
        if not self._predicts_tokens:
            return rows
        count = min(_KEPT_TOKENS, rows.shape[1])
        ids = np.argpartition(rows, -count)[:, -count:]
        return np.stack([ids, np.take_along_axis(special.softmax(rows, 1), ids, 1)], 1, dtype=np.float32)

    def losses(self, runner: TextRunner, samples: Sequence[TokenSample]) -> paddle.Tensor:
        """Returns each row's KL divergence from the float model or, for a task's few classes, its squared error.

        A classifier is so sure of its training samples that the KL divergence would hardly show an error of its logits.
        """
        logits = compute_logits(runner, samples)
        kept = np.concatenate([self._spill[sample.key] for sample in samples])
        if not self._predicts_tokens:
            return (logits - paddle.to_tensor(kept)).square().mean(1)
        ids = paddle.to_tensor(kept[:, 0].astype(np.int64))
        expected = _append_rest(paddle.to_tensor(kept[:, 1]).clip(1e-30))
        actual = _append_rest(paddle.take_along_axis(softmax(logits), ids, 1, broadcast=False).clip(1e-30))
        return (expected * (expected.log() - actual.log())).sum(1)


def _append_rest(probabilities: paddle.Tensor) -> paddle.Tensor:
    return paddle.concat([probabilities, 1 + _LEAST_REST - probabilities.sum(1, keepdim=True)], 1)
