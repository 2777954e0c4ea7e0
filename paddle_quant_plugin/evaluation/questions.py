"""Compares the answers of two extractive question-answering models, by SQuAD's exact match and F1."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .metrics import FINE_TUNED_TEMPERATURE, add_distributions, log_softmax
from .totals import Totals

TokenSpan = tuple[int, int]  # its first and its last token
NO_ANSWER: TokenSpan = (0, 0)  # a model points at the first token if the passage holds no answer

_MAX_ANSWER_TOKENS = 30
_LIKELY_SPANS = 20
_ARTICLES = ("a", "an", "the")
_WORD = re.compile(r"[\u3400-\u9fff]|[^\s\u3400-\u9fff]+")  # each Chinese character counts as a word, as in CMRC


class FoundAnswer(NamedTuple):
    """The `logits` of each token's starting and ending the answer, and the likeliest spans with their probabilities.

    `text` is the best span's, if the sample has labels.
    """

    logits: np.ndarray
    spans: dict[TokenSpan, float]
    text: str = ""

    @property
    def best(self) -> TokenSpan:
        return next(iter(self.spans))


def find_answer(logits: np.ndarray, in_passage: np.ndarray) -> FoundAnswer:
    """Ranks the spans that lie among the tokens `in_passage`, and `NO_ANSWER`."""
    starts, ends = log_softmax(logits)
    scores = starts[:, None] + ends
    is_allowed = np.tril(np.triu(np.outer(in_passage, in_passage)), _MAX_ANSWER_TOKENS - 1)
    is_allowed[NO_ANSWER] = True
    firsts, lasts = np.nonzero(is_allowed)
    likeliest = np.argsort(-scores[firsts, lasts], kind="stable")[:_LIKELY_SPANS]
    probabilities = np.exp(log_softmax(scores[firsts, lasts][likeliest] / FINE_TUNED_TEMPERATURE))
    spans = zip(firsts[likeliest].tolist(), lasts[likeliest].tolist(), strict=True)
    return FoundAnswer(logits, dict(zip(spans, probabilities.tolist(), strict=True)))


def _split_words(text: str) -> list[str]:
    """Returns a text's words, without case, punctuation and English articles."""
    plain = "".join(character for character in text.lower() if unicodedata.category(character)[0] not in "PS")
    return [word for word in _WORD.findall(plain) if word not in _ARTICLES]


def _f1(found: Sequence[object], wanted: Sequence[object]) -> float:
    return 2 * (Counter(found) & Counter(wanted)).total() / (len(found) + len(wanted)) if found or wanted else 1


def _expected_f1(span: TokenSpan, belief: FoundAnswer) -> float:
    """Returns a span's F1, if the true answer is as likely to be each span as a model believes."""
    tokens = range(span[0], span[1] + 1)
    return sum(share * _f1(tokens, range(first, last + 1)) for (first, last), share in belief.spans.items())


def add_answer(totals: Totals, reference: FoundAnswer, quantized: FoundAnswer, truth: Sequence[str] | None) -> None:
    """Adds one question. `truth` has all of its right answers, of which the best match counts."""
    add_distributions(totals, reference.logits, quantized.logits)
    totals.agreement.add(reference.best == quantized.best, 1)
    totals.harms["answers"].add(_expected_f1(reference.best, reference) - _expected_f1(quantized.best, reference), 1)
    if truth is None:
        return
    right_answers = list(map(_split_words, truth))
    scored = ((reference, totals.float_accuracy, totals.float_f1), (quantized, totals.accuracy, totals.f1))
    for answer, exact_match, f1 in scored:
        words = _split_words(answer.text)
        exact_match.add(words in right_answers, 1)
        f1.add(max(_f1(words, each) for each in right_answers), 1)
