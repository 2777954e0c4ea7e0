"""Rows that hold several samples each."""

from collections.abc import Iterable, Iterator, Mapping

from .records import Row

_PASSAGE_COLUMNS = ("pos", "neg", "positive", "negative", "pos_passage", "neg_passage", "passages")


def unnested(rows: Iterable[Row], passages: bool = False) -> Iterator[Row]:
    """A row for each question of SQuAD's layout, which DuReader and CMRC share. Rows of any other pass unchanged.

    With `passages`, there is also a row for each passage that stands beside a query.
    """
    for row in rows:
        match row.value:
            case {"paragraphs": [{"context": _}, *_] as paragraphs}:
                yield from unnested(Row(row.where, paragraph) for paragraph in paragraphs)
            case {"context": context, "qas": [*questions]} if all(isinstance(each, dict) for each in questions):
                for question in questions:
                    yield Row(row.where, question | {"context": context})
            case {"query": query, **others} if passages and others.keys() & _PASSAGE_COLUMNS:
                for passage in _passages(others):
                    yield Row(row.where, {"query": query, "passage": passage})
            case _:
                yield row


def _passages(fields: Mapping[object, object]) -> Iterator[object]:
    for name in _PASSAGE_COLUMNS:
        value = fields.get(name) or []
        yield from value if isinstance(value, list) else [value]
