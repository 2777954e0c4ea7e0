"""Lets Paddle trace a model into a legacy program.

Paddle 3.3 has moved many of its functions into C++, where they take only the values of its new IR. While a model is
traced, the common ones are replaced by functions that append the legacy operator.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from unittest import mock

import paddle
from paddle.base.framework import Variable
from paddle.base.layer_helper import LayerHelper

# These modules hold the C++ functions under their own names.
_MODULES = (
    "paddle._C_ops",
    "paddle.tensor",
    *(f"paddle.tensor.{name}" for name in ("math", "linalg", "logic", "ops", "manipulation")),
    "paddle.nn.functional.activation",
)
_UNARY = ("abs", "cos", "exp", "floor", "log", "logical_not", "round", "rsqrt", "sigmoid", "sin", "sqrt", "tanh")
_BINARY = {
    "multiply": "elementwise_mul",
    "maximum": "elementwise_max",
    "minimum": "elementwise_min",
    **{name: name for name in ("bmm", "greater_than", "logical_and", "logical_or")},
}


def append_op(kind: str, inputs: Mapping[str, Variable], output: str = "Out", **attributes: Any) -> Variable:
    """Appends an operator to the legacy program that is being traced, and returns its one output."""
    helper = LayerHelper(kind)
    result = helper.create_variable_for_type_inference("float32")  # the operator infers the true type
    helper.append_op(type=kind, inputs=dict(inputs), outputs={output: result}, attrs=attributes)
    return result


def _unary(kind: str, x: Variable, name: str | None = None) -> Variable:
    return append_op(kind, {"X": x})


def _binary(kind: str, x: Variable, y: Variable, name: str | None = None) -> Variable:
    return append_op(kind, {"X": x, "Y": y})


def _matmul(
    x: Variable, y: Variable, transpose_x: bool = False, transpose_y: bool = False, name: str | None = None
) -> Variable:
    return append_op("matmul_v2", {"X": x, "Y": y}, trans_x=transpose_x, trans_y=transpose_y)


def _gelu(x: Variable, approximate: bool = False, name: str | None = None) -> Variable:
    return append_op("gelu", {"X": x}, approximate=approximate)


def _softplus(x: Variable, beta: float = 1, threshold: float = 20, name: str | None = None) -> Variable:
    return append_op("softplus", {"X": x}, beta=float(beta), threshold=float(threshold))


def _sum(
    x: Variable,
    axis: int | Sequence[int] | None = None,
    dtype: str | None = None,
    keepdim: bool = False,
    name: str | None = None,
) -> Variable:
    axes = [axis] if isinstance(axis, int) else list(axis or ())
    terms = x if dtype is None else x.astype(dtype)
    return append_op("reduce_sum", {"X": terms}, dim=axes or [0], keep_dim=keepdim, reduce_all=not axes)


def _roll(x: Variable, shifts: Sequence[int], axis: Sequence[int], name: str | None = None) -> Variable:
    return append_op("roll", {"X": x}, shifts=paddle.utils.flatten(shifts), axis=paddle.utils.flatten(axis))


_FUNCTIONS: dict[str, Callable[..., Variable]] = {
    **{name: partial(_unary, name) for name in _UNARY},
    **{name: partial(_binary, kind) for name, kind in _BINARY.items()},
    "matmul": _matmul,
    "gelu": _gelu,
    "softplus": _softplus,
    "sum": _sum,
    "roll": _roll,
}


@contextlib.contextmanager
def tracing_legacy_programs() -> Iterator[None]:
    """Temporarily has `paddle.jit.save` write legacy programs."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(paddle.pir_utils.DygraphOldIrGuard())
        for name in _MODULES:
            namespace = vars(sys.modules[name])
            for function in namespace.keys() & _FUNCTIONS.keys():
                stack.enter_context(mock.patch.object(sys.modules[name], function, _FUNCTIONS[function]))
        stack.enter_context(mock.patch.object(Variable, "matmul", _matmul, create=True))
        yield
