"""A float static model, opened once for everything that a run needs of it."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...checkpoints.float_model import already_quantized
from ...errors import QuantizationError
from ...evaluation.metrics import squared_error
from ...graphs.files import GraphFiles, NotConvertible
from ...graphs.runtimes import Feed, onnx_runtime, paddle_runtime
from ...graphs.storage import check_source, open_program, save_program
from ...runtime.extras import require_extra
from .samples import DeclaredInputs

if TYPE_CHECKING:
    import onnx

    from ...graphs.network import Network

_MOST_CONVERSION_ERROR = 0.01
_WITHOUT_CONVERTER = (
    "Give the model in ONNX, or use the scheme w8a16. Or quantize it on Linux with Python 3.12, and copy the result."
)


def _too_large(files: GraphFiles) -> QuantizationError:
    return QuantizationError(
        f"{files.program} has over 2 GB of weights, and paddle-quant-plugin handles ONNX graphs only up to that size. "
        "Use --scheme w8a16 on its Paddle program, or quantize its dynamic model."
    )


class FloatGraph:
    """ONNX is an extra, so what needs it is imported when it is asked for."""

    def __init__(self, files: GraphFiles, scratch: Path) -> None:
        self.files = files
        self.scratch = scratch

    @functools.cached_property
    def inputs(self) -> DeclaredInputs:
        """Reading them also checks the whole model."""
        if self.files.is_quantized:
            raise already_quantized(f"{self.files.folder} is an output of paddle-quant-plugin")
        if self.files.is_onnx:
            model = self.converted
            from ...graphs.network import declared_inputs

            return declared_inputs(model)
        program = open_program(self.files)
        check_source(program.parameters)
        return program.inputs()

    @functools.cached_property
    def converted(self) -> "onnx.ModelProto":
        require_extra("onnx")
        from ...graphs import conversion

        if self.files.weight_bytes > conversion.LARGEST_BYTES:
            raise _too_large(self.files)
        if not self.files.is_onnx:
            conversion.require_converter(_WITHOUT_CONVERTER)
        path = self.files.program if self.files.is_onnx else conversion.convert(self.files, self.scratch)
        model = conversion.open_onnx(path)
        if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > conversion.LARGEST_BYTES:
            raise _too_large(self.files)  # its weights lay in files under other names
        return model

    @functools.cached_property
    def network(self) -> "Network":
        """Converted and simplified."""
        model = self.converted
        from ...graphs.simplify import simplified

        try:
            network = simplified(model, self.scratch)
        except QuantizationError as error:
            if self.files.is_onnx:
                raise
            cause = f"paddle2onnx converts {self.files.program} to a graph that does not load"
            raise NotConvertible(cause, str(error)) from None
        check_source(network.constants)
        return network

    def check_conversion(self, feed: Feed) -> None:
        """paddle2onnx gets some operators wrong in silence. A graph that selects is left to the proof."""
        from ...calibration.static.sensitivity import selects

        if self.files.is_onnx or selects(self.network):
            return
        expected = paddle_runtime(self.runnable)(feed)
        if not all(np.isfinite(output).all() for output in expected):
            return  # calibration names the tensor
        error = squared_error(expected, onnx_runtime(self.network.model())(feed)).value ** 0.5
        if error > _MOST_CONVERSION_ERROR:
            cause = f"paddle2onnx converts {self.files.program} wrongly: even in float, it is {error:.0%} off"
            raise NotConvertible(cause, "Use --scheme w8a16, which needs no conversion.")

    @functools.cached_property
    def runnable(self) -> GraphFiles:
        """Paddle 3 no longer runs a program whose parameters lie in separate files."""
        if self.files.is_onnx or (self.files.parameters and self.files.program.suffix):
            return self.files
        return save_program(open_program(self.files), self.scratch)
