"""How long work tells the user where it is."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
_reporter: ContextVar[Callable[[Sequence, str], Iterable] | None] = ContextVar("reporter", default=None)


@contextlib.contextmanager
def reporting(report: Callable[[Sequence, str], Iterable] | None) -> Iterator[None]:
    token = _reporter.set(report)
    try:
        yield
    finally:
        _reporter.reset(token)


def track(items: Sequence[T], description: str) -> Iterable[T]:
    report = _reporter.get()
    return report(items, description) if report else items
