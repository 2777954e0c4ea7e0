"""Quantization for PaddleNLP, PaddleX and any `paddle.nn.Layer`. `__all__` is the whole public interface."""

# The start-up hook imports this package in every Python process, so it imports nothing until asked.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from .algorithms.interface import Algorithm
    from .architectures.tables import Architecture
    from .errors import BudgetError, QuantizationError
    from .exporters import Exporter
    from .hookspecs import hookimpl
    from .hosts.startup import activate
    from .kernels.interface import Kernels
    from .numerics.observers import Observer
    from .numerics.schemes import Scheme
    from .numerics.weight import WeightFormat
    from .recipe import Recipe
    from .workflows.exporting.command import export
    from .workflows.in_memory import quantize
    from .workflows.static.weight_quantization import WeightQuantization
    from .workflows.training.programs import convert, quant_aware, quant_post
    from .workflows.training.ptq import ImperativePTQ
    from .workflows.training.qat import prepare_qat

__version__ = "0.1.0"
__all__ = [
    "Algorithm",
    "Architecture",
    "BudgetError",
    "Exporter",
    "ImperativePTQ",
    "Kernels",
    "Observer",
    "QuantizationError",
    "Recipe",
    "Scheme",
    "WeightFormat",
    "WeightQuantization",
    "activate",
    "convert",
    "export",
    "hookimpl",
    "prepare_qat",
    "quant_aware",
    "quant_post",
    "quantize",
]

_HOMES = {
    "Algorithm": "algorithms.interface",
    "Architecture": "architectures.tables",
    "BudgetError": "errors",
    "Exporter": "exporters",
    "ImperativePTQ": "workflows.training.ptq",
    "Kernels": "kernels.interface",
    "Observer": "numerics.observers",
    "QuantizationError": "errors",
    "Recipe": "recipe",
    "Scheme": "numerics.schemes",
    "WeightFormat": "numerics.weight",
    "WeightQuantization": "workflows.static.weight_quantization",
    "activate": "hosts.startup",
    "convert": "workflows.training.programs",
    "export": "workflows.exporting.command",
    "hookimpl": "hookspecs",
    "prepare_qat": "workflows.training.qat",
    "quant_aware": "workflows.training.programs",
    "quant_post": "workflows.training.programs",
    "quantize": "workflows.in_memory",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    if _HOMES[name].startswith("workflows"):
        import_module(f"{__name__}.hosts.startup").require_paddle()
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
