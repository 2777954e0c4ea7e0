"""Chooses the device of a run. Weights are always read and packed on the CPU."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator

import numpy as np
import paddle

from ..errors import QuantizationError
from ..nn.install import accelerate
from ..numerics.algebra import Algebra, algebra, using_algebra

_log = logging.getLogger(__name__)
_KINDS = ("gpu", "npu", "gcu", "rocm", "xpu", "mlu", "intel_hpu")
_IN_PADDLE = {"rocm": "gpu", "cuda": "gpu"}


def _cards(kind: str) -> int:
    """Those that the driver shows, and so only those in CUDA_VISIBLE_DEVICES and its like."""
    with contextlib.suppress(Exception):  # a build whose driver is missing raises whatever its runtime does
        if kind == "gpu":
            return paddle.device.cuda.device_count()
        if kind == "xpu":
            return paddle.base.core.get_xpu_device_count() if paddle.is_compiled_with_xpu() else 0
        return sum(name.partition(":")[0] == kind for name in paddle.device.get_available_custom_device() or ())
    return 0


def _built_for() -> str:
    if not (
        paddle.is_compiled_with_cuda() or paddle.is_compiled_with_xpu() or paddle.device.get_all_custom_device_type()
    ):
        return "cpu"  # spares a static model the import of PaddleNLP
    from paddlenlp.utils.tools import get_env_device

    return get_env_device()


def choose(device: str) -> str:
    name = _built_for() if device == "auto" else device.strip().lower()
    if name == "cpu":
        return name
    if not (parts := re.fullmatch(rf"({'|'.join(_KINDS)}|cuda)(?::(\d{{1,4}}))?", name)):
        raise QuantizationError(f"Unknown device {device!r}. Choose from: auto, cpu, {', '.join(_KINDS)}, as in gpu:1.")
    kind, index = (
        _IN_PADDLE.get(parts[1], parts[1]),
        int(parts[2] or getattr(paddle.distributed.ParallelEnv(), "_device_id", 0)),
    )
    if index < _cards(kind):
        return f"{kind}:{index}"
    if device != "auto":
        raise QuantizationError(
            f"There is no {kind}:{index}: this Paddle sees {_cards(kind)} such card(s). "
            "Check its build and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    _log.warning("Paddle is built for %s but sees no such card, so this runs on the CPU.", name)
    return "cpu"


class PaddleAlgebra(Algebra):
    def __init__(self, device: str) -> None:
        self.device, self._place = device, paddle.device._convert_to_place(device)

    def _sent(self, values: np.ndarray) -> paddle.Tensor:
        return paddle.to_tensor(np.ascontiguousarray(values), place=self._place)

    def matmul(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        with placed(self.device):
            return paddle.matmul(self._sent(left), self._sent(right)).numpy() if left.size else left @ right

    def add_gram(self, gram: np.ndarray, rows: np.ndarray) -> None:
        with placed(self.device):
            sent = self._sent(rows)
            gram += paddle.matmul(sent, sent, transpose_x=True).tril().numpy()

    def cholesky(self, matrix: np.ndarray) -> np.ndarray | None:
        with placed(self.device), contextlib.suppress(RuntimeError, ValueError):
            return paddle.linalg.cholesky(self._sent(matrix)).numpy()
        return super().cholesky(matrix)  # not every accelerator has that operator


@contextlib.contextmanager
def placed(device: str) -> Iterator[None]:
    """Restores the caller's device, also after an error."""
    before = paddle.get_device()
    paddle.set_device(device)
    try:
        yield
    finally:
        paddle.set_device(before)


@contextlib.contextmanager
def solving_on(device: str) -> Iterator[None]:
    """Models are built on the CPU meanwhile, and the heavy algebra goes to `device`, or to one chosen further out."""
    with placed("cpu"), using_algebra(algebra() if device == "cpu" else PaddleAlgebra(device)):
        yield


def built_for_caller(build: Callable[[], paddle.nn.Layer]) -> paddle.nn.Layer:
    """Builds a quantized model, and puts it on the caller's device."""
    device = paddle.get_device()
    with solving_on(device):
        model = build()
    return model if device == "cpu" else accelerate(model, device)
