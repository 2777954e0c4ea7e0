"""How long work tells the user where it is."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
reporter: ContextVar[Callable[[Sequence, str], Iterable] | None] = ContextVar("reporter", default=None)


def track(items: Sequence[T], description: str) -> Iterable[T]:
    report = reporter.get()
    return report(items, description) if report else items
