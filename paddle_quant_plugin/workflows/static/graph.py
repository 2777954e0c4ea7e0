"""A float static model, opened once for everything that a run needs of it."""

import functools
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING

from ...checkpoints.float_model import already_quantized
from ...engines.engine import Engine, FastestGraph, IntegerEngine, engine_for
from ...engines.onnx_runtime import load_onnx
from ...errors import QuantizationError
from ...graphs.files import ONNX_SUFFIX, STEM, GraphFiles, NotConvertible
from ...graphs.sessions import Feed, LoadedGraph
from ...graphs.storage import check_source, open_program, save_program
from ...runtime.extras import require_extra
from .samples import DeclaredInputs
from .trials import Trials

if TYPE_CHECKING:
    import onnx

    from ...graphs.network import Network
_WITHOUT_CONVERTER = (
    "Give the model in ONNX, or use the scheme w8a16. Or quantize it on Linux with Python 3.12, and copy the result."
)


def _too_large(files: GraphFiles) -> QuantizationError:
    return QuantizationError(
        f"{files.program} has over 2 GB of weights, and paddle-quant-plugin handles ONNX graphs only up to that size. "
        "Use --scheme w8a16 on its Paddle program, or quantize its dynamic model."
    )


def require_convertible() -> None:
    require_extra("onnx")
    from ...graphs.conversion import require_converter

    require_converter(_WITHOUT_CONVERTER)


class FloatGraph(ABC):
    """The float model. ONNX is an extra, so the modules that need it are imported on first use.

    Attributes:
        allows_onednn: A host clears it for a model that oneDNN computes wrongly.
    """

    allows_onednn = True
    _converter: str
    _remedy_for_converter: str
    _remedy_for_simplifier: str

    def __init__(self, files: GraphFiles, scratch: Path) -> None:
        self.files = files
        self.scratch = scratch
        self.engine = engine_for(files)

    @functools.cached_property
    def inputs(self) -> DeclaredInputs:
        """Reading the inputs also checks the whole model."""
        if self.files.is_quantized:
            raise already_quantized(f"{self.files.folder} is an output of paddle-quant-plugin")
        return self._read_inputs()

    @abstractmethod
    def _read_inputs(self) -> DeclaredInputs: ...

    @abstractmethod
    def _onnx_path(self) -> Path: ...

    @functools.cached_property
    def runnable(self) -> GraphFiles:
        """The files in a form that its engine loads."""
        return self.files

    def metadata(self) -> dict[str, str]:
        return {}

    @abstractmethod
    def save(self, folder: Path) -> GraphFiles:
        """Writes the model under the usual file names."""

    @functools.cached_property
    def converted(self) -> "onnx.ModelProto":
        require_extra("onnx")
        from ...graphs import conversion

        if self.files.weight_bytes > conversion.LARGEST_BYTES:
            raise _too_large(self.files)
        model = conversion.open_onnx(self._onnx_path())
        if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > conversion.LARGEST_BYTES:
            raise _too_large(self.files)  # its weights lay in files under other names
        return model

    @functools.cached_property
    def network(self) -> "Network":
        """The ONNX form, simplified."""
        network = self._simplify(self.converted)
        check_source(network.constants)
        return network

    def _simplify(self, model: "onnx.ModelProto") -> "Network":
        from ...graphs.simplify import simplified

        return simplified(model, self.scratch)

    def load(self) -> LoadedGraph:
        """Loads the model as it was given, in the engine that its users get."""
        return FastestGraph(self.runnable, self.allows_onednn)

    def baselines(self, engine: Engine, feed: Feed) -> dict[str, LoadedGraph]:
        """Returns the float graphs to time on an engine, by their titles."""
        graphs = {}
        if engine is self.engine:
            title, graph = engine.load_fastest(self.runnable, feed, self.allows_onednn)
            graphs[title] = graph
        if isinstance(engine, IntegerEngine):
            graphs = graphs or {f"{engine.title} float32": engine.load_model(self.converted)}
            graphs[simplified_title(engine)] = engine.load_model(self.network.model())
        return graphs

    def trials(self, feed: Feed) -> Trials:
        return Trials(self.engine.load(self.runnable), feed, self.inputs)

    def check_network(self, trials: Trials) -> None:
        """Compares the simplified ONNX form with the source, since converters get some operators wrong in silence."""
        from ...calibration.static.sensitivity import selects

        is_selecting = selects(self.network)
        fault = trials.fault_of(load_onnx(self.network.model()), is_selecting)
        if fault is None:
            return
        program = self.files.program
        if trials.fault_of(load_onnx(self.converted), is_selecting) is None:
            cause = f"paddle-quant-plugin simplifies {program} wrongly: {fault}"
            raise NotConvertible(cause, self._remedy_for_simplifier)
        raise NotConvertible(f"{self._converter} converts {program} wrongly: {fault}", self._remedy_for_converter)


class _OnnxGraph(FloatGraph):
    _converter = "ONNX's upgrade of the opset"
    _remedy_for_converter = "Export it again, with opset 13 or later."
    _remedy_for_simplifier = "Give its Paddle program, with --scheme w8a16."

    def _read_inputs(self) -> DeclaredInputs:
        model = self.converted
        from ...graphs.network import declared_inputs

        return declared_inputs(model)

    def _onnx_path(self) -> Path:
        return self.files.program

    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self.converted.metadata_props}

    def save(self, folder: Path) -> GraphFiles:
        path = folder / f"{STEM}{ONNX_SUFFIX}"
        path.write_bytes(self.converted.SerializeToString())
        return GraphFiles(path)


class _PaddleProgram(FloatGraph):
    _converter = "paddle2onnx"
    _remedy_for_converter = _remedy_for_simplifier = "Use --scheme w8a16, which needs no conversion."

    def _read_inputs(self) -> DeclaredInputs:
        program = open_program(self.files)
        check_source(program.parameters, program.operators())
        return program.inputs()

    def _onnx_path(self) -> Path:
        from ...graphs.conversion import convert

        require_convertible()
        return convert(self.files, self.scratch)

    def _simplify(self, model: "onnx.ModelProto") -> "Network":
        try:
            return super()._simplify(model)
        except QuantizationError as error:
            cause = f"paddle2onnx converts {self.files.program} to a graph that does not load"
            raise NotConvertible(cause, str(error)) from None

    @functools.cached_property
    def runnable(self) -> GraphFiles:
        """A legacy program may lack later attributes, or keep its parameters in separate files, as Paddle 3 cannot."""
        return self.files if self.files.format == "pir" and self.files.parameters else self.save(self.scratch)

    def save(self, folder: Path) -> GraphFiles:
        return save_program(open_program(self.files), folder)


def open_float_graph(files: GraphFiles, scratch: Path) -> FloatGraph:
    return (_OnnxGraph if files.format == "onnx" else _PaddleProgram)(files, scratch)


def simplified_title(engine: Engine) -> str:
    return f"{engine.title} float32, simplified as the result is"
