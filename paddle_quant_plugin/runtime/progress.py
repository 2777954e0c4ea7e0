"""Reports the progress of long work to the current reporter, such as a progress bar. Without one, nothing is shown."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Protocol, TypeVar

from ..context import set_context

T = TypeVar("T", covariant=True)


class Steps(Protocol[T]):
    """Items that can be counted before they are iterated."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[T]: ...


Reporter = Callable[[Steps, str], Iterable]  # takes items and a description, and shows progress as it yields the items

_reporter: ContextVar[Reporter | None] = ContextVar("reporter", default=None)


def reporting(reporter: Reporter | None) -> contextlib.AbstractContextManager[None]:
    """Sends all progress within a `with` block to the reporter."""
    return set_context(_reporter, reporter)


def track(items: Steps[T], description: str) -> Iterable[T]:
    """Returns the items to iterate, and shows progress through them unless the description is empty."""
    reporter = _reporter.get()
    return reporter(items, description) if reporter and description else items


@contextlib.contextmanager
def showing_progress(description: str) -> Iterator[None]:
    """Shows a piece of work that has no steps to count."""
    for _ in track([description], description):
        yield
