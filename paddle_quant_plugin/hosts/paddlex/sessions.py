"""Sets up the ONNX Runtime sessions that PaddleX opens. This module is imported with PaddleX, and needs no Paddle."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from paddlex.inference.models.runners.onnxruntime_runner import ONNXRuntimeRunner

from ...graphs.sessions import ForkSafeSession
from ...kernels.threads import thread_count
from ...result_files import has_manifest


def sharing_cores(original: Callable) -> Callable:
    """Makes a quantized model's session respect the CPU quota, and stop its threads from spinning after a run."""

    def _build_session_options(self: ONNXRuntimeRunner) -> Any:
        options = original(self)
        if has_manifest(self.model_dir):
            options.add_session_config_entry("session.force_spinning_stop", "1")
            options.intra_op_num_threads = options.intra_op_num_threads or thread_count()
        return options

    return _build_session_options


def surviving_forks(original: Callable) -> Callable:
    """Makes every session survive a fork, since even a float stage's session would hang a pipeline's worker."""

    def _create_session(self: ONNXRuntimeRunner) -> ForkSafeSession:
        # Without the copy, the runner and its session would keep each other alive.
        return ForkSafeSession(partial(original, copy.copy(self)))

    return _create_session
