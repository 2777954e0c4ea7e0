"""A float static model, opened once for everything that a run needs of it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import QuantizationError
from ...graphs.files import PADDLEX_CONFIG, GraphFiles
from ...graphs.runtimes import Runtime, onnx_runtime
from ...graphs.storage import check_source, open_program, save_program
from ...recipe import Recipe
from ..extras import require_extra
from . import data
from .tasks import Inputs, PredictorTask, Task, open_predictor

if TYPE_CHECKING:
    import onnx

    from ...graphs.network import Network

SIMPLIFIED = "ONNX Runtime float32, simplified as the result is"


@dataclass
class Source:
    """`options` are those of its PaddleX predictor."""

    files: GraphFiles
    scratch: Path
    options: Mapping[str, Any] = field(default_factory=dict)
    is_stage: bool = False

    @functools.cached_property
    def inputs(self) -> Inputs:
        """Reading them also checks the whole model."""
        if self.files.is_quantized:
            raise QuantizationError(
                f"The model is already quantized: {self.files.folder} is an output of paddle-quant-plugin. "
                "Start from its float original."
            )
        if self.files.is_onnx:
            from ...graphs.network import declared_inputs

            return declared_inputs(self.converted)
        program = open_program(self.files)
        check_source(program.parameters)
        return program.inputs()

    @functools.cached_property
    def converted(self) -> "onnx.ModelProto":
        require_extra("onnx")
        from ...graphs import conversion

        return conversion.open_onnx(
            self.files.program if self.files.is_onnx else conversion.convert(self.files, self.scratch)
        )

    @functools.cached_property
    def network(self) -> "Network":
        model = self.converted
        from ...graphs.simplify import simplified

        network = simplified(model, self.scratch)
        check_source(network.constants)
        return network

    @functools.cached_property
    def runnable(self) -> GraphFiles:
        """Paddle 3 no longer runs a program whose parameters lie in separate files."""
        if self.files.is_onnx or (self.files.parameters and self.files.program.suffix):
            return self.files
        return save_program(open_program(self.files), self.scratch)

    def onnx_runtimes(self) -> dict[str, Runtime]:
        return {"ONNX Runtime float32": onnx_runtime(self.converted), SIMPLIFIED: onnx_runtime(self.network.model())}

    def takes_images(self, recipe: Recipe) -> bool:
        if not any(each is not None and not data.is_arrays(each) for each in (recipe.calib, recipe.eval)):
            return False
        if not (self.files.folder / PADDLEX_CONFIG).is_file():
            raise QuantizationError(
                f"{self.files.folder} has no {PADDLEX_CONFIG} that says how to preprocess images. "
                f"Give an .npz file with the inputs: {', '.join(self.inputs)}."
            )
        require_extra("paddlex")
        return True

    def task(self, recipe: Recipe) -> Task:
        return PredictorTask(open_predictor(self.files, self.options)) if self.takes_images(recipe) else Task()
