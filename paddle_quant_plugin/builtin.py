"""Everything built in, as a plugin. Imports wait for their hook, which keeps `--help` quick."""

from collections.abc import Iterable

from .hookspecs import hookimpl


@hookimpl
def paddle_quant_schemes() -> Iterable[object]:
    from .numerics.schemes import SCHEMES

    return SCHEMES


@hookimpl
def paddle_quant_algorithms() -> Iterable[object]:
    from .algorithms import gptq, interface, scaling

    return interface.RTN, gptq.GPTQ, scaling.AWQ, scaling.SMOOTHQUANT


@hookimpl
def paddle_quant_observers() -> Iterable[object]:
    from .hosts import paddleslim
    from .numerics.observers import OBSERVERS

    return *OBSERVERS, *paddleslim.observers()


@hookimpl
def paddle_quant_kernels() -> Iterable[object]:
    from .kernels import native, portable

    return *native.installed(), portable.PORTABLE


@hookimpl
def paddle_quant_architectures() -> Iterable[object]:
    from .architectures.tables import ARCHITECTURES

    return ARCHITECTURES


@hookimpl
def paddle_quant_exporters() -> Iterable[object]:
    from .workflows.exporting.formats import EXPORTERS

    return EXPORTERS


@hookimpl
def paddle_quant_commands() -> Iterable[object]:
    from .cli import qat, quantize, verbs

    return quantize.quantize, qat.qat, verbs.export, verbs.eval, verbs.generate, verbs.inspect, verbs.doctor
