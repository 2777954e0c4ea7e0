"""The heavy algebra of calibration and solving. A run on an accelerator swaps in its own."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np


class Algebra:
    """On the CPU, by BLAS."""

    def matmul(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return left @ right

    def add_gram(self, gram: np.ndarray, rows: np.ndarray) -> None:
        """To the lower triangle alone."""
        from scipy.linalg.blas import ssyrk

        ssyrk(1.0, rows.T, 1.0, gram.T, overwrite_c=True)

    def cholesky(self, matrix: np.ndarray) -> np.ndarray | None:
        """The lower factor, if there is one. It may overwrite the matrix."""
        from scipy.linalg import LinAlgError, cholesky

        with contextlib.suppress(LinAlgError):
            return cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        return None


ON_CPU = Algebra()
_current: ContextVar[Algebra] = ContextVar("algebra", default=ON_CPU)


def algebra() -> Algebra:
    return _current.get()


@contextlib.contextmanager
def using_algebra(chosen: Algebra) -> Iterator[None]:
    token = _current.set(chosen)
    try:
        yield
    finally:
        _current.reset(token)
