"""Chooses the device of a quantization job, and runs the solvers' linear algebra on it.

Weights are always read and packed on the CPU.
"""

import contextlib
import logging
import re
from collections.abc import Iterator

import numpy as np
import paddle

from ..errors import QuantizationError
from ..numerics.algebra import Algebra, current_algebra, using_algebra

_log = logging.getLogger(__name__)
_KINDS = ("gpu", "npu", "gcu", "rocm", "xpu", "mlu", "intel_hpu")
_PADDLE_SPELLINGS = {"rocm": "gpu", "cuda": "gpu"}
_DEVICE = re.compile(rf"(?P<kind>{'|'.join(_KINDS)}|cuda)(:(?P<index>\d{{1,4}}))?")


def _count_cards(kind: str) -> int:
    """Counts the visible accelerators of this kind. CUDA_VISIBLE_DEVICES and similar variables limit the count."""
    with contextlib.suppress(Exception):  # a build whose driver is missing raises whatever its runtime does
        if kind == "gpu":
            return paddle.device.cuda.device_count()
        if kind == "xpu":
            return paddle.base.core.get_xpu_device_count() if paddle.is_compiled_with_xpu() else 0
        return sum(name.partition(":")[0] == kind for name in paddle.device.get_available_custom_device() or ())
    return 0


def _is_cpu_build() -> bool:
    has_accelerator = paddle.is_compiled_with_cuda() or paddle.is_compiled_with_xpu()
    return not (has_accelerator or paddle.device.get_all_custom_device_type())


def _launcher_card() -> int:
    """Returns the index of the accelerator that Paddle's distributed launcher chose for this process.

    A CPU build of Paddle does not set the attribute, and gets 0.
    """
    return int(getattr(paddle.distributed.ParallelEnv(), "_device_id", 0))


def choose_device(asked: str) -> str:
    """Checks a value of `--device`, and returns the device in Paddle's own spelling."""
    name = asked.strip().lower()
    if asked == "auto":
        name = "cpu" if _is_cpu_build() else paddle.get_device()
    if name == "cpu":
        return name

    parts = _DEVICE.fullmatch(name)
    if not parts:
        raise QuantizationError(f"Unknown device {asked!r}. Choose from: auto, cpu, {', '.join(_KINDS)}, as in gpu:1.")
    kind = _PADDLE_SPELLINGS.get(parts["kind"], parts["kind"])
    index = int(parts["index"]) if parts["index"] else _launcher_card()
    card_count = _count_cards(kind)
    if index < card_count:
        return f"{kind}:{index}"
    if asked != "auto":
        raise QuantizationError(
            f"There is no {kind}:{index}: this Paddle sees {card_count} such card(s). "
            "Check its build and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    _log.warning("Paddle is built for %s but sees no such card, so this runs on the CPU.", name)
    return "cpu"


class PaddleAlgebra(Algebra):
    """Runs the heavy linear algebra of GPTQ and the other solvers on `device`, with Paddle's operators."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._place = paddle.device._convert_to_place(device)

    def _to_device(self, values: np.ndarray) -> paddle.Tensor:
        return paddle.to_tensor(np.ascontiguousarray(values), place=self._place)

    def matmul(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        with default_device(self.device):
            if not left.size:
                return left @ right
            return paddle.matmul(self._to_device(left), self._to_device(right)).numpy()

    def add_product(self, total: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
        """Adds leftᵀ @ right to `total`, in place."""
        total += self.matmul(left.T, right)

    def add_gram(self, gram: np.ndarray, rows: np.ndarray) -> None:
        """Adds the lower triangle of rowsᵀ @ rows to `gram`, in place."""
        with default_device(self.device):
            tensor = self._to_device(rows)
            gram += paddle.matmul(tensor, tensor, transpose_x=True).tril().numpy()

    def cholesky(self, matrix: np.ndarray) -> np.ndarray | None:
        with default_device(self.device), contextlib.suppress(RuntimeError, ValueError):
            return paddle.linalg.cholesky(self._to_device(matrix)).numpy()
        return super().cholesky(matrix)  # not every accelerator has that operator


@contextlib.contextmanager
def default_device(device: str) -> Iterator[None]:
    """Makes `device` Paddle's default within the block. The previous default is restored, also after an error."""
    before = paddle.get_device()
    if before == device:  # all threads share the default, so it is not set without need
        yield
        return
    paddle.set_device(device)
    try:
        yield
    finally:
        paddle.set_device(before)


@contextlib.contextmanager
def solving_on(device: str) -> Iterator[None]:
    """Within the block, models are built on the CPU, and the solvers' linear algebra runs on `device`.

    If `device` is "cpu", the algebra stays on whatever device an enclosing block has chosen.
    """
    with default_device("cpu"), using_algebra(current_algebra() if device == "cpu" else PaddleAlgebra(device)):
        yield
