"""Registers the built-in schemes, algorithms, kernels and so on, through the same hooks as a third party's plugin.

Each hook does its own imports, which keeps `--help` quick.
"""

from collections.abc import Iterable

from .plugin_api import hookimpl


@hookimpl
def paddle_quant_schemes() -> Iterable[object]:
    from .numerics.schemes import SCHEMES

    return SCHEMES


@hookimpl
def paddle_quant_algorithms() -> Iterable[object]:
    from .algorithms import gptq, problem, scaling

    return problem.RTN, gptq.GPTQ, scaling.AWQ, scaling.SMOOTHQUANT


@hookimpl
def paddle_quant_observers() -> Iterable[object]:
    from .hosts import paddleslim
    from .numerics.observers import OBSERVERS

    return *OBSERVERS, *paddleslim.list_observers()


@hookimpl
def paddle_quant_kernels() -> Iterable[object]:
    from .kernels import native, portable

    return *native.load_installed(), portable.PORTABLE


@hookimpl
def paddle_quant_architectures() -> Iterable[object]:
    from .architectures import paddlenlp, paddlex

    return *paddlenlp.ARCHITECTURES, *paddlex.ARCHITECTURES


@hookimpl
def paddle_quant_exporters() -> Iterable[object]:
    from .exporters.formats import EXPORTERS

    return EXPORTERS


@hookimpl
def paddle_quant_commands() -> Iterable[object]:
    from .cli.commands import doctor, eval, export, generate, inspect, qat, quantize

    return quantize, qat, export, eval, generate, inspect, doctor


@hookimpl
def paddle_quant_hosts() -> Iterable[object]:
    from .hosts.paddlenlp.host import PaddleNLPHost
    from .hosts.paddlex.host import PaddleXHost
    from .hosts.plain_paddle import PaddleHost

    return PaddleHost(), PaddleNLPHost(), PaddleXHost()
