"""Traces a quantized model into a static-graph program, from which the exports paddle and onnx both start.

It also makes the batches on which the export is checked.
"""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.base.data_feeder import convert_dtype
from paddle.nn import Layer
from paddle.static import InputSpec

from ..errors import QuantizationError
from ..graphs.files import STEM, GraphFiles
from ..graphs.pir import PirProgram
from ..graphs.sessions import Feed
from ..nn.traceable import make_traceable
from ..plugin_api import Export
from ..workflows.dynamic.adapter import get_adapter

_MAX_BATCHES = 32
_NOISE_SIZES = ((3, 32), (5, 64))  # rows, and the length of any other free axis
_MASK = "attention_mask"
_SEGMENTS = "token_type_ids"

InputArrays = list[np.ndarray]


class KeywordCaller(Layer):
    """A wrapper that passes a list of inputs by keyword, since model classes order their arguments differently."""

    def __init__(self, model: Layer, names: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        self.names = list(names)

    def forward(self, values: list[paddle.Tensor]) -> Any:
        return self.model(**{self.names[index]: values[index] for index in range(len(self.names))})


@dataclass(frozen=True)
class TracedModel:
    """A dynamic-graph (eager) `model`, and the `files` of the program that it was traced into.

    Attributes:
        names: The program's inputs, in the order in which the model takes them.
        batches: Inputs to check the program on, each with an array for each of the `names`.
        by_name: The model takes its inputs by keyword.
    """

    model: Layer
    files: GraphFiles
    names: list[str]
    batches: list[InputArrays]
    by_name: bool

    @property
    def feeds(self) -> list[Feed]:
        """Returns the batches with their inputs sorted by name, as a loaded graph takes them."""
        return [[batch[self.names.index(name)] for name in sorted(self.names)] for batch in self.batches]


def trace(job: Export, folder: Path, for_onnx: bool) -> TracedModel:
    """Writes the job's model into `folder`, as a program in which quantization is plain operators.

    If `for_onnx` is set, the program is written for conversion to ONNX, and otherwise for Paddle Inference.
    """
    if not job.quantized.layers:
        raise QuantizationError("The model has no integer layer. Quantize it, or call convert, before exporting.")
    specs, batches = _choose_inputs(job)
    names = [spec.name for spec in specs]
    adapter = get_adapter(job.model)
    model = adapter.for_export()
    if adapter.takes_inputs_by_name:
        files = _save_program(KeywordCaller(make_traceable(model, for_onnx), names), [specs], folder)
    else:
        files = _save_program(make_traceable(model, for_onnx), specs, folder)
    program = PirProgram(files.program)
    program.name_outputs(adapter.output_names())
    if not for_onnx:
        program.interpolate_without_onednn()
    program.write(files.program)
    traced_names = list(program.inputs())
    if len(traced_names) != len(names):
        raise QuantizationError(
            f"The traced model takes {traced_names}, and input_spec has {len(names)}. Drop the unused."
        )
    names = names if set(names) == set(traced_names) else traced_names
    return TracedModel(model, files, names, batches, adapter.takes_inputs_by_name)


def _save_program(model: Layer, specs: list, folder: Path) -> GraphFiles:
    try:
        paddle.jit.save(paddle.jit.to_static(model, input_spec=specs, full_graph=True), str(folder / STEM))
    except Exception as error:  # whatever the user's forward pass makes the tracer raise
        raise QuantizationError(
            f"Paddle cannot trace the model: {' '.join(str(error).split())[-400:]} "
            "Check input_spec, and that paddle.jit.save takes the float model."
        ) from error
    for leftover in folder.glob("*.info"):
        leftover.unlink()
    return GraphFiles(folder / f"{STEM}.json", folder / f"{STEM}.pdiparams")


def _choose_inputs(job: Export) -> tuple[list[InputSpec], list[InputArrays]]:
    """Returns a named spec for each input, and batches of them: the job's examples, or else noise of two sizes.

    A tensor in place of a spec stands for its own shape, with a free batch axis.
    """
    adapter = get_adapter(job.model)
    batches = _list_batches(job.examples)
    parameters = list(inspect.signature(job.model.forward).parameters)
    input_spec = job.input_spec
    if input_spec is None:
        has_positional_batch = batches and not isinstance(batches[0], Mapping)
        input_spec = adapter.input_specs() or (_as_list(batches[0])[: len(parameters)] if has_positional_batch else [])
    given = _as_list(input_spec)
    if not given or not all(hasattr(each, "shape") and hasattr(each, "dtype") for each in given):
        raise QuantizationError("Export needs input_spec, such as [paddle.static.InputSpec([None, 3, 224, 224])].")

    names = parameters if adapter.takes_inputs_by_name else ["x", *(f"x{index}" for index in range(1, len(given)))]
    specs = [_name_spec(each, names, index) for index, each in enumerate(given)]
    if not batches and not any(isinstance(each, InputSpec) for each in given):
        batches = [given]
    vocabulary = getattr(getattr(job.model, "config", None), "vocab_size", 2)
    batches = batches or [_make_noise(specs, rows, length, vocabulary) for rows, length in _NOISE_SIZES]
    return specs, [_to_arrays(batch, specs) for batch in batches]


def _as_list(inputs: Any) -> list:
    return list(inputs) if isinstance(inputs, list | tuple) else [inputs]


def _list_batches(examples: Any) -> list:
    if hasattr(examples, "dtype") or isinstance(examples, Mapping):
        return [examples]
    return [] if examples is None else list(itertools.islice(examples, _MAX_BATCHES))


def _name_spec(given: Any, default_names: Sequence[str], index: int) -> InputSpec:
    """Returns a spec or an example tensor as a named `InputSpec`."""
    if isinstance(given, InputSpec):
        return InputSpec(list(given.shape), given.dtype, given.name or default_names[index])
    return InputSpec([None, *given.shape[1:]], paddle.to_tensor(given).dtype, default_names[index])


def _to_arrays(batch: Any, specs: Sequence[InputSpec]) -> InputArrays:
    values = [_look_up_input(batch, spec.name) for spec in specs] if isinstance(batch, Mapping) else _as_list(batch)
    return [np.asarray(value).astype(convert_dtype(spec.dtype)) for value, spec in zip(values, specs, strict=False)]


def _look_up_input(batch: Mapping[str, Any], name: str) -> Any:
    """Returns a batch's input of this name. A missing attention mask is all ones, and missing segment ids are zeros."""
    if name in batch:
        return batch[name]
    if name not in (_MASK, _SEGMENTS):
        raise QuantizationError(f"An example lacks the input {name!r}. Give every input.")
    tokens = np.asarray(next(iter(batch.values())))
    return np.ones_like(tokens) if name == _MASK else np.zeros_like(tokens)


def _make_noise(specs: Sequence[InputSpec], rows: int, length: int, vocabulary: int) -> InputArrays:
    """Returns one random batch. A free first axis gets the size `rows`, and any other free axis `length`."""
    random = np.random.default_rng(rows)

    def draw(spec: InputSpec) -> np.ndarray:
        free_sizes = [rows] + [length] * len(spec.shape)
        shape = [size if size >= 0 else free for size, free in zip(spec.shape, free_sizes, strict=False)]
        if spec.name == _MASK and len(shape) == 2:
            batch, tokens = shape
            lengths = tokens - np.arange(batch) % tokens
            return np.arange(tokens) < lengths[:, None]
        if "float" in convert_dtype(spec.dtype):
            return random.random(shape)
        return random.integers(0, 1 if spec.name == _SEGMENTS else vocabulary, shape)

    return list(map(draw, specs))
