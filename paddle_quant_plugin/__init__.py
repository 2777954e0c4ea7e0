"""Quantization for PaddleNLP and any `paddle.nn.Layer`. The names in `__all__` are the whole public interface."""

# The start-up hook imports this package in every Python process, so it imports nothing until asked.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from .algorithms.interface import Algorithm
    from .architectures.tables import Architecture
    from .errors import BudgetError, QuantizationError
    from .hookspecs import hookimpl
    from .hosts.startup import activate
    from .kernels.interface import Kernels
    from .numerics.observers import Observer
    from .numerics.schemes import Scheme
    from .numerics.weight import WeightFormat
    from .recipe import Recipe
    from .workflows.in_memory import quantize

__version__ = "0.1.0"
__all__ = [
    "Algorithm",
    "Architecture",
    "BudgetError",
    "Kernels",
    "Observer",
    "QuantizationError",
    "Recipe",
    "Scheme",
    "WeightFormat",
    "activate",
    "hookimpl",
    "quantize",
]

_HOMES = {
    "Algorithm": "algorithms.interface",
    "Architecture": "architectures.tables",
    "BudgetError": "errors",
    "Kernels": "kernels.interface",
    "Observer": "numerics.observers",
    "QuantizationError": "errors",
    "Recipe": "recipe",
    "Scheme": "numerics.schemes",
    "WeightFormat": "numerics.weight",
    "activate": "hosts.startup",
    "hookimpl": "hookspecs",
    "quantize": "workflows.in_memory",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    if name == "quantize":
        import_module(f"{__name__}.hosts.startup").require_paddle()
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
