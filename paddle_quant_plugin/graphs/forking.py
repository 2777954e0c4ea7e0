"""Lets a preloading server fork a process that has quantized or opened a static model."""

import ctypes
import functools
import gc
import os
import weakref
from collections.abc import Callable
from typing import Any

# ONNX Runtime reads this as it is imported. Its usage reports have a thread, which a fork waits for as it exits.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Calibrating starts Paddle's OpenMP threads. joblib switches their restart in a fork off, for another OpenMP release.
os.environ["KMP_INIT_AT_FORK"] = "TRUE"
_CAN_FORK = hasattr(os, "register_at_fork")


class ForkSafeSession:
    """Stands for the session that `open_session` gives. A forked process opens its own when it first needs one."""

    def __init__(self, open_session: Callable[[], Any]) -> None:
        self._open_session = open_session
        self._session = open_session()
        _sessions.add(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copy and pickle ask before there is any attribute
            raise AttributeError(name)
        if self._session is None:
            self._session = self._open_session()
        return getattr(self._session, name)

    def abandon(self) -> None:
        """Freeing the parent's session would wait for threads that this process lacks, so it is never freed."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session = None


_sessions: weakref.WeakSet[ForkSafeSession] = weakref.WeakSet()


def _abandon_sessions() -> None:
    for session in _sessions:
        session.abandon()


@functools.cache
def collect_garbage_before_forks() -> None:
    """A used Paddle predictor that only a cycle keeps alive would crash the fork that frees it."""
    if _CAN_FORK:
        os.register_at_fork(before=gc.collect)


if _CAN_FORK:
    os.register_at_fork(after_in_child=_abandon_sessions)
