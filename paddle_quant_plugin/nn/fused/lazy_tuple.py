"""A tuple of model outputs that is computed only if somebody reads it."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any


class LazyTuple(tuple):
    """A tuple whose items come from a function, which is called when they are first read."""

    _compute: Callable[[], tuple]

    def __new__(cls, source: Callable[[], Iterable] | Iterable) -> Any:
        if not callable(source):  # the Trainer rebuilds what it maps over as `type(outputs)(items)`
            return tuple(source)
        cache = super().__new__(cls)
        cache._compute = functools.cache(lambda: tuple(source()))
        return cache

    def __len__(self) -> int:
        return len(self._compute())

    def __iter__(self) -> Iterator:
        return iter(self._compute())

    def __getitem__(self, index: Any) -> Any:
        return self._compute()[index]

    def __add__(self, other: tuple) -> tuple:
        return self._compute() + other

    def __reduce__(self) -> tuple[type, tuple]:
        return tuple, (self._compute(),)

    def __repr__(self) -> str:
        return repr(self._compute())
