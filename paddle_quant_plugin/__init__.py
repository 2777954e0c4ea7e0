"""Quantization for PaddleNLP, PaddleX and any `paddle.nn.Layer`. `__all__` is the whole public interface."""

# The start-up hook imports this package in every Python process, so it imports nothing until asked.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from .algorithms.interface import Algorithm, Problem
    from .architectures.tables import Architecture, BlockInput
    from .compat.imperative_ptq import ImperativePTQ
    from .compat.programs import convert, quant_aware, quant_post
    from .compat.weight_quantization import WeightQuantization
    from .errors import BudgetError, QuantizationError
    from .exporter import Export, Exporter, LayerView, ModelView
    from .hookspecs import hookimpl
    from .host import Host, Location
    from .hosts.startup import activate
    from .kernels.interface import Kernels
    from .kernels.operands import Matrix
    from .numerics.observers import Observed, Observer
    from .numerics.schemes import Scheme
    from .numerics.weight import Grid, QuantizedWeight, WeightFormat
    from .recipe import Recipe
    from .version import __version__ as __version__
    from .workflows.dynamic.in_memory import quantize
    from .workflows.export import export
    from .workflows.lookup import load
    from .workflows.qat.prepare import prepare_qat


__all__ = [
    "Algorithm",
    "Architecture",
    "BlockInput",
    "BudgetError",
    "Export",
    "Exporter",
    "Grid",
    "Host",
    "ImperativePTQ",
    "Kernels",
    "LayerView",
    "Location",
    "Matrix",
    "ModelView",
    "Observed",
    "Observer",
    "Problem",
    "QuantizationError",
    "QuantizedWeight",
    "Recipe",
    "Scheme",
    "WeightFormat",
    "WeightQuantization",
    "activate",
    "convert",
    "export",
    "hookimpl",
    "load",
    "prepare_qat",
    "quant_aware",
    "quant_post",
    "quantize",
]

_MODULES = {
    "algorithms.interface": ("Algorithm", "Problem"),
    "architectures.tables": ("Architecture", "BlockInput"),
    "compat.imperative_ptq": ("ImperativePTQ",),
    "compat.programs": ("convert", "quant_aware", "quant_post"),
    "compat.weight_quantization": ("WeightQuantization",),
    "errors": ("BudgetError", "QuantizationError"),
    "exporter": ("Export", "Exporter", "LayerView", "ModelView"),
    "hookspecs": ("hookimpl",),
    "host": ("Host", "Location"),
    "hosts.startup": ("activate",),
    "kernels.interface": ("Kernels",),
    "kernels.operands": ("Matrix",),
    "numerics.observers": ("Observed", "Observer"),
    "numerics.schemes": ("Scheme",),
    "numerics.weight": ("Grid", "QuantizedWeight", "WeightFormat"),
    "recipe": ("Recipe",),
    "version": ("__version__",),
    "workflows.dynamic.in_memory": ("quantize",),
    "workflows.export": ("export",),
    "workflows.lookup": ("load",),
    "workflows.qat.prepare": ("prepare_qat",),
}


def __getattr__(name: str) -> object:
    if name not in __dir__():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    module = next(module for module, names in _MODULES.items() if name in names)
    if module.startswith(("compat", "workflows")):
        import_module(f"{__name__}.hosts.startup").require_paddle()
    return getattr(import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
