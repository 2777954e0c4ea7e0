"""Keeps the pickles that PaddleNLP or PaddleX opens on our behalf from running code.

These libraries unpickle weights, vocabularies and scikit-learn scalers in many places, through `pickle`, joblib and
`paddle.load`. All three raise the same audit event before they look up a global, so the check is made there.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from contextvars import ContextVar

from ..context import set_context
from ..errors import QuantizationError

_DATA_GLOBALS = {
    "builtins": ("dict", "list", "tuple", "set", "frozenset", "int", "float", "str"),
    "collections": ("OrderedDict", "defaultdict"),
    "_codecs": ("encode",),  # which protocol 2 writes bytes with
    "numpy": ("ndarray", "dtype"),
    "numpy.core.multiarray": ("_reconstruct", "scalar"),
    "numpy.core.numeric": ("_frombuffer",),
    "joblib.numpy_pickle": ("NumpyArrayWrapper",),
    "sklearn.preprocessing._data": ("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler"),
}

# The globals that were refused within `data_only_pickles`. Outside it this is None, and nothing is checked.
_refused: ContextVar[list[str] | None] = ContextVar("refused", default=None)


def _refuse_unsafe_global(event: str, arguments: tuple) -> None:
    """Records and refuses any global that a pickle asks for, unless `_DATA_GLOBALS` lists it. It is an audit hook."""
    if event != "pickle.find_class" or (refused := _refused.get()) is None:
        return
    module, name = arguments
    canonical_module = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
    if name not in _DATA_GLOBALS.get(canonical_module, ()):
        refused.append(f"{module}.{name}")
        raise PermissionError(refused[-1])


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_refuse_unsafe_global)


@contextlib.contextmanager
def data_only_pickles(source: object) -> Iterator[None]:
    """Within the block, this thread may unpickle only containers, arrays and scikit-learn scalers.

    `source` is the model's folder or name, for the error message.
    """
    _install_hook()
    refused: list[str] = []
    try:
        with set_context(_refused, refused):
            yield
    finally:
        if refused:  # even if the library has caught or replaced the hook's error
            raise QuantizationError(
                f"A pickle file in {source} asks to run {refused[0]}, and a model folder may hold only data. "
                "Get the model from a source that you trust."
            ) from None
