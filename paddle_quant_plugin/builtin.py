"""Registers the built-in schemes, algorithms, kernels and so on, through the same hooks as a third party's plugin.

Each hook does its own imports, which keeps `--help` quick.
"""

from collections.abc import Iterable
from functools import partial
from importlib import import_module
from typing import Any

from .plugin_api import Export, Exporter, hookimpl

# The module and function that write each export format. They are imported only on use, because they need Paddle, and
# the `doctor` command must work without it.
_WRITERS = {
    "paddle": ("exporters.graph_formats", "write_program"),
    "onnx": ("exporters.graph_formats", "write_onnx"),
    "compressed-tensors": ("exporters.hugging_face", "write_compressed_tensors"),
    "awq": ("exporters.hugging_face", "write_awq"),
    "paddlenlp": ("exporters.paddlenlp_inference", "write_fused_inference"),
}
_ONLY_OPTIONS: dict[str, dict[str, Any]] = {
    "awq": {"scheme": "w4a16"},
    "paddlenlp": {"scheme": "w8a8", "static_activations": True},
}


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


def _write_export(format: str, job: Export) -> dict[str, Any]:
    module, function = _WRITERS[format]
    return getattr(import_module(f"{__package__}.{module}"), function)(job)


@hookimpl
def paddle_quant_exporters() -> Iterable[object]:
    return [Exporter(format, partial(_write_export, format), _ONLY_OPTIONS.get(format)) for format in _WRITERS]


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
