"""Teaches Taskflow quantized folders and `quantize=`. Any other task is left untouched, and imports no more of us."""

import functools
import os
from typing import Any

from ..folders import is_quantized


def patch() -> None:
    from paddlenlp.taskflow.task import Task

    original = Task.__init__

    # Every task calls this first, and then builds its model through methods that `take_over` replaces.
    @functools.wraps(original)
    def __init__(self: Task, *args: object, quantize: object = None, **options: Any) -> None:
        original(self, *args, **options)
        folder = options.get("task_path")
        has_quantized_folder = isinstance(folder, str | os.PathLike) and is_quantized(folder, None)
        if has_quantized_folder or quantize not in (None, False):
            from .building import take_over

            take_over(self, quantize, has_quantized_folder)

    Task.__init__ = __init__
