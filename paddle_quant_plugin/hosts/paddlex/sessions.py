"""The ONNX Runtime sessions that PaddleX opens. It is imported with PaddleX, so it must stay light."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ...graphs.sessions import ForkSafeSession
from ...result_files import has_manifest

if TYPE_CHECKING:
    from onnxruntime import SessionOptions
    from paddlex.inference.models.runners.onnxruntime_runner import ONNXRuntimeRunner


def sharing_cores(original: Callable) -> Callable:
    def _build_session_options(self: ONNXRuntimeRunner) -> SessionOptions:
        options = original(self)
        if has_manifest(self.model_dir):
            from ...kernels.threads import thread_count

            options.add_session_config_entry("session.force_spinning_stop", "1")
            options.intra_op_num_threads = options.intra_op_num_threads or thread_count()
        return options

    return _build_session_options


def surviving_forks(original: Callable) -> Callable:
    """A float stage gets this too, since one session is enough to hang a quantized pipeline's worker."""

    def _create_session(self: ONNXRuntimeRunner) -> ForkSafeSession:
        # A copy, or the runner and its session would keep each other alive.
        return ForkSafeSession(partial(original, copy.copy(self)))

    return _create_session
