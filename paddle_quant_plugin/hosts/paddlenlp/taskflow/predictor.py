"""Stands in for the Paddle Inference predictor of a task, over a dynamic model."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import paddle
from paddle.static import InputSpec

from ....kernels.threads import using_threads
from ....nn.tensors import flat_outputs


class Handle:
    def __init__(self, array: np.ndarray | None = None) -> None:
        self._array = array

    def copy_from_cpu(self, array: np.ndarray) -> None:
        self._array = array

    def copy_to_cpu(self) -> np.ndarray | None:
        return self._array


class Predictor:
    """`function` takes an argument for each of the `specs`, in order. `outputs` are there once it has run."""

    def __init__(self, function: Callable, specs: Sequence[InputSpec], threads: int | None) -> None:
        self.inputs = [Handle() for _ in specs]
        self.outputs: list[Handle] = []
        self._function = function
        self._names = [spec.name for spec in specs]
        self._threads = threads

    def get_input_names(self) -> list[str]:
        return self._names

    def run(self) -> None:
        with _dynamic_mode(), paddle.no_grad(), using_threads(self._threads):
            output = self._function(*(paddle.to_tensor(handle.copy_to_cpu()) for handle in self.inputs))
            self.outputs[:] = map(Handle, flat_outputs(output))


@contextlib.contextmanager
def _dynamic_mode() -> Iterator[None]:
    """Many tasks turn static mode on around their predictor."""
    if paddle.in_dynamic_mode():
        yield
        return
    paddle.disable_static(paddle.base.framework._current_expected_place_())
    try:
        yield
    finally:
        paddle.enable_static()
