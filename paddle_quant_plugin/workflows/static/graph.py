"""A float static-graph model in each form that quantization needs, and the check of a rewritten graph against it."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...checkpoints.float_model import already_quantized_error
from ...engines.engine import load_onnx, stock_engine
from ...errors import QuantizationError
from ...evaluation.outputs import squared_error
from ...graphs.files import ONNX_SUFFIX, STEM, ConversionError, DeclaredInputs, GraphFiles
from ...graphs.sessions import Feed, LoadedGraph
from ...graphs.storage import check_float_source, open_program, save_program
from ...runtime.extras import explain_missing_converter, require_extra

if TYPE_CHECKING:
    import onnx

    from ...graphs.network import Network

_WITHOUT_CONVERTER = (
    "Give the model in ONNX, or use the scheme w8a16. Or quantize it on Linux with Python 3.12, and copy the result."
)
_GROWTH = 32  # added to each free axis, which keeps a size a multiple of a detector's stride
MAX_FLOAT_ERROR = 0.01
# A graph with a selection, such as NMS, may break near ties differently, so this share of its values may differ.
_MAX_DIFFERING = 0.25
_SPARE_ROWS = 2  # such a graph may also find this many more or fewer rows, such as boxes


def require_converter(remedy: str = _WITHOUT_CONVERTER) -> None:
    """Refuses to go on without the packages that convert a Paddle program to ONNX."""
    require_extra("onnx")
    if absent := explain_missing_converter():
        raise QuantizationError(f"Converting a Paddle model to ONNX needs {absent}. {remedy}")


def _vary_feed(feed: Feed, inputs: DeclaredInputs) -> Iterator[tuple[str, Feed]]:
    """Yields a sample as it is, in a larger batch, and at a larger size, as far as the graph's inputs allow."""
    yield "on a sample", feed
    shapes = [shape for _, (shape, _) in sorted(inputs.items())]
    if any(shape and shape[0] < 0 for shape in shapes):
        yield "in a larger batch", list(map(_double_batch, feed, shapes))
    if any(size < 0 for shape in shapes for size in shape[1:]):
        yield "on a larger input", list(map(_grow_free_axes, feed, shapes))


def _double_batch(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    second = array[..., ::-1] if array.ndim > 2 else array  # images are mirrored, while ids and sizes must stay valid
    return np.concatenate([array, second]) if shape and shape[0] < 0 else array


def _grow_free_axes(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    if len(shape) != array.ndim or array.ndim < 2 or not array.size:
        return array
    return np.pad(array, [(0, _GROWTH if axis and size < 0 else 0) for axis, size in enumerate(shape)], "wrap")


def _selections_differ(expected: np.ndarray, actual: np.ndarray) -> bool:
    """Returns whether two outputs of a selection, such as NMS's boxes, differ by more than near ties explain."""
    if expected.shape != actual.shape:
        allowed = _MAX_DIFFERING * expected.size + _SPARE_ROWS * max(actual.shape, default=1)
        return abs(expected.size - actual.size) > allowed
    if expected.dtype.kind == "f" and expected.ndim > 1:
        expected, actual = (np.sort(values, axis=-2) for values in (expected, actual))
    is_close = np.isclose(actual, expected, rtol=MAX_FLOAT_ERROR, atol=MAX_FLOAT_ERROR)
    if expected.dtype.kind == "i" and expected.ndim == 1:  # such as each image's count of boxes
        is_close = np.isclose(actual, expected, rtol=_MAX_DIFFERING, atol=_SPARE_ROWS)
    return bool(expected.size) and is_close.mean() < 1 - _MAX_DIFFERING


def read_inputs(files: GraphFiles) -> DeclaredInputs:
    """Returns the inputs of any graph, float or quantized."""
    if files.format != "onnx":
        return open_program(files).inputs()
    import onnx

    from ...graphs.conversion import read_onnx_inputs

    return read_onnx_inputs(onnx.load(files.program))


class SourceOutputs:
    """The outputs of the original model, at two batch sizes and in two shapes, to compare a rewritten graph with.

    An input on which the source itself fails shows nothing, and is left out.
    """

    def __init__(self, graph: "FloatGraph", feed: Feed) -> None:
        source = graph.engine.load(graph.runnable)
        self._cases = []
        for setting, variant in _vary_feed(feed, graph.inputs):
            try:
                expected = source(variant)
            except QuantizationError:
                continue
            if all(np.isfinite(output).all() for output in expected):
                self._cases.append((setting, variant, expected))

    def find_mismatch(self, graph: LoadedGraph, makes_discrete_choices: bool, is_float: bool = True) -> str | None:
        """Describes how a graph departs from the source, if it does.

        The values are compared only if `is_float` is set. If `makes_discrete_choices` is set, the graph picks among
        values, as NMS does, so its outputs' shapes may differ.
        """
        for setting, feed, expected in self._cases:
            try:
                actual = graph(feed)
            except QuantizationError as error:
                return f"{setting} it fails, where the source does not ({str(error).partition(': ')[2][:200]})"
            has_same_shapes = [each.shape for each in expected] == [each.shape for each in actual]
            if len(actual) != len(expected) or not (makes_discrete_choices or has_same_shapes):
                return f"{setting} its outputs have other shapes"
            if not is_float:
                continue
            if makes_discrete_choices and any(map(_selections_differ, expected, actual)):
                return f"{setting} it selects other values, even in float"
            distance = 0 if makes_discrete_choices else squared_error(expected, actual).value ** 0.5
            if not distance <= MAX_FLOAT_ERROR:
                return f"{setting} it is {distance:.0%} off, even in float"
        return None


class FloatGraph:
    """A float Paddle program or ONNX graph. ONNX is optional, so the modules that need it are imported on first use.

    Attributes:
        allows_onednn: A library's backend, such as PaddleX's, clears it for a model that oneDNN computes wrongly.
    """

    allows_onednn = True

    def __init__(self, files: GraphFiles, scratch: Path) -> None:
        self.files = files
        self.scratch = scratch
        self.engine = stock_engine(files)
        self._is_program = files.format != "onnx"

    @functools.cached_property
    def inputs(self) -> DeclaredInputs:
        """Returns the model's inputs. Reading them also checks that the model is whole, and not yet quantized."""
        if self.files.is_quantized:
            raise already_quantized_error(f"{self.files.folder} is an output of paddle-quant-plugin")
        if self._is_program:
            program = open_program(self.files)
            check_float_source(program.parameters, sorted(program.operators()))
            return program.inputs()
        model = self.converted
        from ...graphs.conversion import read_onnx_inputs

        return read_onnx_inputs(model)

    def metadata(self) -> dict[str, str]:
        return {} if self._is_program else {entry.key: entry.value for entry in self.converted.metadata_props}

    def save(self, folder: Path) -> GraphFiles:
        """Writes the model under the standard file names."""
        if self._is_program:
            return save_program(open_program(self.files), folder)
        path = folder / f"{STEM}{ONNX_SUFFIX}"
        path.write_bytes(self.converted.SerializeToString())
        return GraphFiles(path)

    @functools.cached_property
    def runnable(self) -> GraphFiles:
        """Returns the files in a form that the engine loads.

        A legacy program may lack later attributes, or keep its parameters in separate files, so it is saved anew.
        """
        is_loadable = not self._is_program or (self.files.format == "pir" and self.files.parameters)
        return self.files if is_loadable else self.save(self.scratch)

    @functools.cached_property
    def converted(self) -> "onnx.ModelProto":
        """Returns the model in ONNX."""
        require_extra("onnx")
        from ...graphs import conversion

        too_large = QuantizationError(
            f"{self.files.program} has over 2 GB of weights, and paddle-quant-plugin handles ONNX graphs only up to "
            "that size. Use --scheme w8a16 on its Paddle program, or quantize its dynamic model."
        )
        if self.files.weight_bytes > conversion.MAX_WEIGHT_BYTES:
            raise too_large
        path = self.files.program
        if self._is_program:
            require_converter()
            path = conversion.convert_to_onnx(self.files, self.scratch)
        model = conversion.open_onnx(path)
        if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > conversion.MAX_WEIGHT_BYTES:
            raise too_large  # its weights were in external files that `weight_bytes` does not count
        return model

    @functools.cached_property
    def network(self) -> "Network":
        """Returns the model in ONNX, simplified."""
        model = self.converted
        from ...graphs.simplify import simplify_graph

        try:
            network = simplify_graph(model, self.scratch)
        except QuantizationError as error:
            if not self._is_program:
                raise
            cause = f"paddle2onnx converts {self.files.program} to a graph that does not load"
            raise ConversionError(cause, str(error)) from None
        check_float_source(network.constants)
        return network

    def check_network(self, source: SourceOutputs) -> None:
        """Compares the simplified ONNX graph with the source, since converters silently get some operators wrong."""
        makes_discrete_choices = self.network.makes_discrete_choices
        mismatch = source.find_mismatch(load_onnx(self.network.model()), makes_discrete_choices)
        if mismatch is None:
            return
        path = self.files.program
        remedy = "Use --scheme w8a16, which needs no conversion."
        if source.find_mismatch(load_onnx(self.converted), makes_discrete_choices) is None:
            remedy = remedy if self._is_program else "Give its Paddle program, with --scheme w8a16."
            raise ConversionError(f"paddle-quant-plugin simplifies {path} wrongly: {mismatch}", remedy)
        if self._is_program:
            raise ConversionError(f"paddle2onnx converts {path} wrongly: {mismatch}", remedy)
        cause = f"ONNX's upgrade of the opset converts {path} wrongly: {mismatch}"
        raise ConversionError(cause, "Export it again, with opset 13 or later.")
