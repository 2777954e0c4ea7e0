"""A float static model, opened once for everything that a run needs of it."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from ...checkpoints.float_model import already_quantized
from ...errors import QuantizationError
from ...graphs.files import GraphFiles, NotConvertible
from ...graphs.runtimes import Feed, Runtime, onnx_runtime, runtime_of
from ...graphs.storage import check_source, open_program, save_program
from ...runtime.extras import require_extra
from .engines import FastestRuntime
from .samples import DeclaredInputs
from .trials import Trials

if TYPE_CHECKING:
    import onnx

    from ...graphs.network import Network

_USE_WEIGHT_ONLY = "Use --scheme w8a16, which needs no conversion."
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


class FloatGraph:
    """ONNX is an extra, so what needs it is imported when it is asked for."""

    allows_onednn = True  # a host may know that it computes this model wrongly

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
        check_source(program.parameters, program.operators())
        return program.inputs()

    @functools.cached_property
    def converted(self) -> "onnx.ModelProto":
        require_extra("onnx")
        from ...graphs import conversion

        if self.files.weight_bytes > conversion.LARGEST_BYTES:
            raise _too_large(self.files)
        if not self.files.is_onnx:
            require_convertible()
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

    def metadata(self) -> dict[str, str]:
        if not self.files.is_onnx:
            return {}
        model = self.converted
        from ...graphs.network import metadata_of

        return metadata_of(model)

    def runtime(self) -> Runtime:
        """Returns the source as it was given, in the engine that its users get."""
        return FastestRuntime(self.runnable, self.allows_onednn)

    def trials(self, feed: Feed) -> Trials:
        return Trials(runtime_of(self.runnable), feed, self.inputs)

    def check_network(self, trials: Trials) -> None:
        """Converters get some operators wrong in silence."""
        from ...calibration.static.sensitivity import selects

        is_selecting = selects(self.network)
        fault = trials.fault_of(onnx_runtime(self.network.model()), is_selecting)
        if fault is None:
            return
        program = self.files.program
        remedy = "Export it again, with opset 13 or later." if self.files.is_onnx else _USE_WEIGHT_ONLY
        if trials.fault_of(onnx_runtime(self.converted), is_selecting) is None:
            remedy = "Give its Paddle program, with --scheme w8a16." if self.files.is_onnx else _USE_WEIGHT_ONLY
            raise NotConvertible(f"paddle-quant-plugin simplifies {program} wrongly: {fault}", remedy)
        step = "ONNX's upgrade of the opset" if self.files.is_onnx else "paddle2onnx"
        raise NotConvertible(f"{step} converts {program} wrongly: {fault}", remedy)

    @functools.cached_property
    def runnable(self) -> GraphFiles:
        """A legacy program may lack later attributes, or keep its parameters in separate files, as Paddle 3 cannot."""
        if self.files.is_onnx or (self.files.is_pir and self.files.parameters):
            return self.files
        return save_program(open_program(self.files), self.scratch)
