"""The engines that run static-graph models: their protocols, ONNX Runtime, Paddle Inference and our kernels."""

from __future__ import annotations

import contextlib
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

from .. import plugins
from ..errors import QuantizationError
from ..evaluation.outputs import squared_error
from ..graphs.files import GraphFiles, UnsupportedGraphError, find_graph
from ..graphs.integrity import read_graph_manifest, require_self_contained, verify_graph
from ..graphs.sessions import Feed, ForkSafeSession, LoadedGraph, explaining_failure, onnx_session
from ..kernels.threads import MAX_THREADS, thread_count
from ..manifest import EngineName
from ..runtime.extras import require_extra

if TYPE_CHECKING:
    import onnx

    from .native.session import NativeSession

_log = logging.getLogger(__name__)
_PADDLEX_OPTIMIZATION_LEVEL = 3
_ONEDNN_TOLERANCE = 0.01
# In Paddle 3.3, oneDNN's int8 pooling, concatenation and matmul get wrong scales, so only convolutions may be in int8.
INT8_OPERATORS = ("conv2d", "depthwise_conv2d", "fused_conv2d")
# After this pass, a ReLU that follows the sum of two signed tensors saturates at half of its range.
SATURATING_PASS = "conv_elementwise_add_onednn_fuse_pass"
_WRONG = "computes wrongly"
_ASCII_ONLY = "On Windows it opens only paths in ASCII. Use folders, and a TEMP, whose paths have no other characters."


class Engine(Protocol):
    """An inference runtime. Its `name` is for manifests and PaddleX's configs, and its `title` for reports."""

    name: EngineName
    title: str

    def load(self, files: GraphFiles) -> LoadedGraph:
        """Loads a graph with the settings that are least likely to fail on it."""

    def load_fastest(self, files: GraphFiles, feed: Feed, allows_onednn: bool) -> tuple[str, LoadedGraph]:
        """Loads a graph with the fastest settings that work on `feed`. Returns their title and the graph.

        `allows_onednn` is false for a model that oneDNN is known to compute wrongly.
        """

    def check_default_settings(self, result: GraphFiles, source: GraphFiles, feed: Feed) -> list[str]:
        """Runs the quantized model, `result`, in the engine's default settings, as a user's own code would.

        Returns a warning for a fault that the float model, `source`, has too. Any other fault raises.
        """


@runtime_checkable
class IntegerEngine(Engine, Protocol):
    """An engine that runs ONNX graphs, and computes some of their layers in integers."""

    def load_model(self, model: onnx.ModelProto) -> LoadedGraph:
        """Loads a graph that is in memory."""


def load_onnx(model: Path | onnx.ModelProto, shapes_first: bool = False) -> LoadedGraph:
    """Loads a model in ONNX Runtime, on the CPU."""
    session = onnx_session(model, shapes_first=shapes_first)
    input_names = [each.name for each in session.get_inputs()]
    output_names = [each.name for each in session.get_outputs()]

    def run(feed: Feed) -> list[np.ndarray]:
        with _explaining_bad_input():
            inputs = _inputs_by_name(input_names, feed)
            outputs = session.run(None, inputs)
            # If an output is also an input, some versions return a view of memory that they do not keep alive.
            return [inputs.get(name, values) for name, values in zip(output_names, outputs, strict=True)]

    return run


class OnnxRuntime:
    """ONNX Runtime, which has integer kernels for convolutions and matmuls."""

    name: EngineName = "onnxruntime"
    title = "ONNX Runtime"

    def load(self, files: GraphFiles) -> LoadedGraph:
        return load_onnx(files.program)

    def load_fastest(self, files: GraphFiles, feed: Feed, allows_onednn: bool) -> tuple[str, LoadedGraph]:
        """Loads a graph as `load` does, since there are no faster settings to try."""
        return f"{self.title} float32", self.load(files)

    def check_default_settings(self, result: GraphFiles, source: GraphFiles, feed: Feed) -> list[str]:
        return []  # `load` uses the default optimizations

    def load_model(self, model: onnx.ModelProto) -> LoadedGraph:
        return load_onnx(model)


class NativeEngine(OnnxRuntime):
    """Our kernels for a graph's convolutions, and ONNX Runtime for the rest. To PaddleX it is ONNX Runtime."""

    title = "our kernels"

    def load(self, files: GraphFiles) -> LoadedGraph:
        import onnx

        return self.load_model(onnx.load(files.program))

    def load_model(self, model: onnx.ModelProto) -> LoadedGraph:
        from .native.graph import NativeGraph  # it needs the extra `onnx`

        return NativeGraph(model).run_in_order


def load_program(
    files: GraphFiles, onednn: bool = False, default_config: bool = False, int8: bool = False
) -> LoadedGraph:
    """Loads a program in Paddle Inference as PaddleX sets it up, with oneDNN's kernels or with Paddle's own.

    If `default_config` is set, it keeps the defaults of a new `Config` instead, which use oneDNN where Paddle has it.
    `int8` adds oneDNN's int8 kernels, for a legacy program with quantizers.
    """
    from paddle import inference

    remedy = "Export the model again."
    if os.name == "nt" and not str(files.program).isascii():
        remedy = _ASCII_ONLY
    with explaining_failure(f"Paddle Inference cannot load {files.program}", remedy):
        config = inference.Config(str(files.program), str(files.parameters))
        config.disable_gpu()
        config.disable_glog_info()
        config.set_cpu_math_library_num_threads(thread_count())
        if not default_config:
            if onednn:
                config.enable_onednn()
                if int8:
                    config.enable_onednn_int8(set(INT8_OPERATORS))
                    config.delete_pass(SATURATING_PASS)
            else:
                config.disable_onednn()
            # In the new IR, oneDNN fails on an interpolation's scale, so a legacy program then stays in the old IR.
            config.enable_new_ir(files.format == "pir" or not onednn)
            config.enable_new_executor()
            config.set_optimization_level(_PADDLEX_OPTIMIZATION_LEVEL)
        predictor = inference.create_predictor(config)

    def run(feed: Feed) -> list[np.ndarray]:
        with _explaining_bad_input():
            for name, value in _inputs_by_name(predictor.get_input_names(), feed).items():
                predictor.get_input_handle(name).copy_from_cpu(value)
            predictor.run()
            return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]

    return run


def _fault_with_default_config(files: GraphFiles, feed: Feed) -> str | None:
    """Returns "fails" or "computes wrongly" if a program does so in Paddle Inference's default settings, else None."""
    try:
        outputs = load_program(files, default_config=True)(feed)
    except QuantizationError:
        return "fails"
    error = squared_error(load_program(files)(feed), outputs).value ** 0.5
    return _WRONG if error > _ONEDNN_TOLERANCE else None


class PaddleInference:
    """Paddle Inference, which runs Paddle programs in float32, whatever their weights are stored in."""

    name: EngineName = "paddle_static"
    title = "Paddle Inference"

    def load(self, files: GraphFiles) -> LoadedGraph:
        return load_program(files)

    def load_fastest(self, files: GraphFiles, feed: Feed, allows_onednn: bool) -> tuple[str, LoadedGraph]:
        """Loads a program with oneDNN if that is allowed and runs on `feed`, and else without. Returns a title too."""
        if allows_onednn:
            with contextlib.suppress(QuantizationError):  # oneDNN fails on some programs
                graph = load_program(files, onednn=True)
                graph(feed)
                return f"{self.title} float32, oneDNN", graph
        return f"{self.title} float32", self.load(files)

    def check_default_settings(self, result: GraphFiles, source: GraphFiles, feed: Feed) -> list[str]:
        """Checks the quantized model with oneDNN. Warns of a fault that `source` shares, and raises on any other."""
        fault = _fault_with_default_config(result, feed)
        if fault is None:
            return []
        if _fault_with_default_config(source, feed) not in (fault, _WRONG):
            raise UnsupportedGraphError(
                f"Paddle Inference {fault} on the result, in its default settings", "Use --scheme w8a8."
            )
        remedy = "Where you make its Config yourself, call config.disable_onednn()."
        return [f"Paddle Inference {fault} on this model with oneDNN, which is its default. {remedy}"]


def _explaining_bad_input() -> contextlib.AbstractContextManager[None]:
    return explaining_failure("The model fails on its input", "Give data that it accepts.")


def _inputs_by_name(names: list[str], feed: Feed) -> dict[str, np.ndarray]:
    return {name: np.require(value, requirements="C") for name, value in zip(sorted(names), feed, strict=True)}


ONNX_RUNTIME: IntegerEngine = OnnxRuntime()

PADDLE_INFERENCE: Engine = PaddleInference()

NATIVE: IntegerEngine = NativeEngine()


def has_native_kernels() -> bool:
    return plugins.kernels()._convnet is not None and not plugins.has_slow_kernels()


def stock_engine(files: GraphFiles) -> Engine:
    """Returns the engine that runs a graph without this package."""
    return ONNX_RUNTIME if files.format == "onnx" else PADDLE_INFERENCE


def engine_for(files: GraphFiles) -> Engine:
    """Returns the engine that a graph was made for, if this machine has it."""
    if not (files.format == "onnx" and files.is_quantized and read_graph_manifest(files).native):
        return stock_engine(files)
    if has_native_kernels():
        return NATIVE
    _log.warning("%s computes in float, since the kernels are %s.", files.folder, plugins.describe_kernels())
    return ONNX_RUNTIME


def load_graph(files: GraphFiles) -> LoadedGraph:
    return engine_for(files).load(files)


def open_session(folder: str | os.PathLike, threads: int | None = None) -> NativeSession | ForkSafeSession:
    """Opens an ONNX result of `quantize` in the engine that it was made for. It needs no Paddle.

    The session has `run`, `get_inputs` and `get_outputs`, as ONNX Runtime's does.
    """
    files = find_graph(Path(folder))
    if files is None or files.format != "onnx":
        raise QuantizationError(f"{folder} holds no inference.onnx. Give the work-dir of an inference model in w8a8.")
    if threads is not None and not (isinstance(threads, int) and 0 < threads <= MAX_THREADS):
        raise QuantizationError(f"threads is {threads!r}; give a whole number from 1 to {MAX_THREADS}.")
    require_extra("onnx")
    from .native.session import NativeSession

    verify_graph(files)
    require_self_contained(files)
    if engine_for(files) is NATIVE:
        return NativeSession(files.program, threads)
    return onnx_session(files.program, threads=threads)


class FastestGraph:
    """A graph that is loaded at its first call, with the fastest settings that work on that input."""

    def __init__(self, files: GraphFiles, allows_onednn: bool) -> None:
        self._files = files
        self._allows_onednn = allows_onednn
        self._graph: LoadedGraph | None = None

    def unload(self) -> None:
        self._graph = None

    def __call__(self, feed: Feed) -> list[np.ndarray]:
        if self._graph is None:
            _, self._graph = engine_for(self._files).load_fastest(self._files, feed, self._allows_onednn)
        return self._graph(feed)
