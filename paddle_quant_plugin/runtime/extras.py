"""Checks for the packages of the optional extras, and says how to install them."""

import sys
from importlib.util import find_spec

from ..errors import QuantizationError

_MODULES = {
    "paddlenlp": ("paddlenlp", "tokenizers"),
    "onnx": ("onnx", "onnxruntime"),
    "gguf": ("gguf",),
    "paddlex": ("paddlex", "cv2", "shapely", "rapidfuzz"),
    "documents": ("paddlex", "cv2", "rapidfuzz", "einops"),
}


def _install_hint(extra: str) -> str:
    return f'Run: pip install ".[{extra}]" in the paddle-quant-plugin folder'


def explain_missing_module(module: str, extra: str) -> str | None:
    """Returns the name of paddlenlp or paddle2onnx with why it is missing, for a message, or None if it is installed.

    Both install only up to Python 3.12.
    """
    if module in sys.modules or find_spec(module):
        return None
    if sys.version_info >= (3, 13):
        return f"{module}, which installs only on Python 3.10 to 3.12"
    return f"{module}, which is missing. {_install_hint(extra)}"


def explain_missing_converter() -> str | None:
    """Says why paddle2onnx cannot be used, or returns None.

    Its Windows builds import functions from one of Paddle's libraries, which no longer has them in Paddle 3.3.
    """
    if sys.platform == "win32":
        return "paddle2onnx, which does not load on Windows with Paddle 3.3"
    return explain_missing_module("paddle2onnx", "onnx")


def first_missing_module(extra: str) -> str | None:
    """Returns the first of the extra's modules that is not installed, or None."""
    return next((name for name in _MODULES[extra] if find_spec(name) is None), None)


def require_extra(extra: str) -> None:
    name = first_missing_module(extra)
    if name:
        raise QuantizationError(f"This needs {name}, which is missing. {_install_hint(extra)}")
