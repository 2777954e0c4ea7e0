"""Teaches Taskflow quantized folders and `quantize=`. Any other task is left untouched, and imports no more of us."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ....importers.folder_kinds import is_quantized
from ....runtime.unpickling import data_only_pickles
from ....workflows.keyword import KEY, is_asked_for

_locks: weakref.WeakKeyDictionary[object, contextlib.AbstractContextManager] = weakref.WeakKeyDictionary()


def _is_quantized_folder(task_path: object) -> bool:
    return isinstance(task_path, str | os.PathLike) and is_quantized(task_path, None)


def taskflow_constructor(original: Callable) -> Callable:
    def __init__(self: Any, *args: object, **options: Any) -> None:
        folder = options.get("task_path")
        is_ours = is_asked_for(options.get(KEY)) or _is_quantized_folder(folder)
        with data_only_pickles(folder or "the task's folder") if is_ours else contextlib.nullcontext():
            original(self, *args, **options)

    return __init__


def task_constructor(original: Callable) -> Callable:
    def __init__(self: Any, *args: object, quantize: object = None, **options: Any) -> None:
        original(self, *args, **options)
        has_quantized_folder = _is_quantized_folder(options.get("task_path"))
        if has_quantized_folder or is_asked_for(quantize):
            from .builder import take_over

            take_over(self, quantize, has_quantized_folder)
            _locks[self] = threading.RLock()

    return __init__


def one_at_a_time(original: Callable) -> Callable:
    """One call already computes on all of the task's threads, so taking turns costs little."""

    def method(self: Any, *args: object, **kwargs: object) -> object:
        with _locks.get(self.task_instance, contextlib.nullcontext()):
            return original(self, *args, **kwargs)

    return method
