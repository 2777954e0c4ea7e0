"""Traces a quantized model into the program that both graph formats start from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import paddle
from paddle.nn import Layer

from ..errors import QuantizationError
from ..exporter import Export
from ..graphs.files import STEM, GraphFiles
from ..graphs.pir import PirProgram
from ..nn.traceable import traceable
from ..workflows.dynamic.adapter import adapter_of
from .inputs import GraphInputs, graph_inputs


class ByName(Layer):
    """Passes a list of inputs on by keyword, since a host's classes order their arguments differently."""

    def __init__(self, model: Layer, names: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        self.names = list(names)

    def forward(self, values: list[paddle.Tensor]) -> Any:
        return self.model(**{self.names[index]: values[index] for index in range(len(self.names))})


@dataclass(frozen=True)
class Traced:
    """`model` is as it was traced. `names` are those of the program's inputs, in the order of the model's."""

    model: Layer
    files: GraphFiles
    inputs: GraphInputs
    names: list[str]


def trace(job: Export, folder: Path, for_onnx: bool) -> Traced:
    if not job.quantized.layers:
        raise QuantizationError("The model has no integer layer. Quantize it, or call convert, before exporting.")
    inputs = graph_inputs(job.model, job.input_spec, job.examples)
    adapter = adapter_of(job.model)
    model = adapter.for_export()
    files = _save_program(traceable(model, for_onnx), inputs, folder)
    program = PirProgram(files.program)
    program.name_outputs(adapter.output_names())
    if not for_onnx:
        program.interpolate_without_onednn()
    program.write(files.program)
    traced_names = list(program.inputs())
    names = [spec.name for spec in inputs.specs]
    if len(traced_names) != len(names):
        raise QuantizationError(
            f"The traced model takes {traced_names}, and input_spec has {len(names)}. Drop the unused."
        )
    return Traced(model, files, inputs, names if set(names) == set(traced_names) else traced_names)


def _save_program(plain: Layer, inputs: GraphInputs, folder: Path) -> GraphFiles:
    specs: list = inputs.specs
    if inputs.by_name:
        plain = ByName(plain, [spec.name for spec in specs])
        specs = [specs]
    try:
        paddle.jit.save(paddle.jit.to_static(plain, input_spec=specs, full_graph=True), str(folder / STEM))
    except Exception as error:  # whatever the user's forward pass makes the tracer raise
        raise QuantizationError(
            f"Paddle cannot trace the model: {' '.join(str(error).split())[-400:]} "
            "Check input_spec, and that paddle.jit.save takes the float model."
        ) from error
    for leftover in folder.glob("*.info"):
        leftover.unlink()
    return GraphFiles(folder / f"{STEM}.json", folder / f"{STEM}.pdiparams")
