"""The heavy linear algebra of calibration and solving. A run on an accelerator swaps in a subclass of `Algebra`."""

import contextlib
from contextvars import ContextVar

import numpy as np

from ..context import set_context


class Algebra:
    """Linear algebra on the CPU, by BLAS. SciPy is imported on first use, since running a model needs none of it.

    BLAS wants column-major arrays. A row-major array's transpose is column-major, so passing it avoids a copy.

    NumPy and SciPy each bring a BLAS, whose threads spin for a while after a call and so slow the other BLAS.
    The solvers therefore use only SciPy's BLAS, and `matmul` is for the portable kernels.
    """

    def matmul(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return left @ right

    def add_product(self, total: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
        """Adds leftᵀ right to `total`, in place. All are float32."""
        from scipy.linalg.blas import sgemm

        if left.size and right.size:
            total.T[...] = sgemm(alpha=1.0, a=right.T, b=left.T, trans_b=True, beta=1.0, c=total.T, overwrite_c=True)

    def add_gram(self, gram: np.ndarray, rows: np.ndarray) -> None:
        """Adds rowsᵀ rows to the lower triangle of `gram`, in place. Both are float32; `rows` is [tokens, width]."""
        from scipy.linalg.blas import ssyrk

        ssyrk(alpha=1.0, a=rows.T, beta=1.0, c=gram.T, overwrite_c=True)

    def cholesky(self, matrix: np.ndarray) -> np.ndarray | None:
        """Returns the lower Cholesky factor of a symmetric `matrix`, which it may overwrite, or None if that fails."""
        from scipy.linalg import LinAlgError, cholesky

        try:
            return cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        except LinAlgError:
            return None

    def solve_factored(self, lower: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Returns (L Lᵀ)⁻¹ `right`, where L is the factor that `cholesky` returned."""
        from scipy.linalg import cho_solve

        return cho_solve((lower, True), right, check_finite=False)


ON_CPU = Algebra()
_current: ContextVar[Algebra] = ContextVar("algebra", default=ON_CPU)


def current_algebra() -> Algebra:
    """Returns the algebra that `using_algebra` has chosen, or else `ON_CPU`."""
    return _current.get()


def using_algebra(chosen: Algebra) -> contextlib.AbstractContextManager[None]:
    """Makes `chosen` the current algebra of this thread, within the context."""
    return set_context(_current, chosen)
