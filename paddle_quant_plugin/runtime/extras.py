"""The optional parts of the installation."""

from importlib.util import find_spec

from ..errors import QuantizationError

_MODULES = {
    "onnx": ("onnx", "onnxruntime", "paddle2onnx"),
    "paddlex": ("paddlex", "cv2", "shapely", "rapidfuzz"),
    "documents": ("paddlex", "cv2", "rapidfuzz", "einops"),
}


def missing_from(extra: str) -> str | None:
    """The first of the extra's modules that is not installed."""
    return next((name for name in _MODULES[extra] if find_spec(name) is None), None)


def require_extra(extra: str) -> None:
    name = missing_from(extra)
    if name:
        raise QuantizationError(
            f'This needs {name}, which is missing. Run: pip install ".[{extra}]" in the paddle-quant-plugin folder'
        )
