"""Traces a quantized model into a static-graph program, and makes the batches on which that is checked."""

import contextlib
import inspect
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.base.data_feeder import convert_dtype
from paddle.nn import Layer
from paddle.static import InputSpec

from ..errors import QuantizationError
from ..evaluation.outputs import require_finite
from ..graphs.files import LEGACY_SUFFIX, PARAMETERS_SUFFIX, PIR_SUFFIX, STEM, GraphFiles
from ..graphs.sessions import Feed
from ..graphs.storage import parse_program
from ..nn.surgery import evaluating
from ..nn.tensors import flatten_outputs
from ..plugin_api import Export
from ..workflows.dynamic.adapter import get_adapter
from .check import Outputs
from .legacy_tracing import tracing_legacy_programs

_MAX_BATCHES = 32
_NOISE_SIZES = ((3, 32), (5, 64))  # rows, and the length of any other free axis
MASK = "attention_mask"
_EMBEDDING = "sentence_embedding"
_SEGMENTS = "token_type_ids"

InputArrays = list[np.ndarray]


class _KeywordCaller(Layer):
    """A wrapper that passes a list of inputs by keyword, since model classes order their arguments differently.

    With a `sentence_head`, the texts' embeddings follow the model's own outputs.
    """

    def __init__(self, model: Layer, names: Sequence[str], sentence_head: Layer | None) -> None:
        super().__init__()
        self.model = model
        self.names = list(names)
        self.sentence_head = sentence_head

    def forward(self, values: list[paddle.Tensor]) -> Any:
        inputs = {self.names[index]: values[index] for index in range(len(self.names))}
        outputs = self.model(**inputs)
        if self.sentence_head is None:
            return outputs
        tensors = [each for each in paddle.utils.flatten(outputs) if each is not None]
        return [*tensors, self.sentence_head(tensors[0], inputs[MASK])]


class GraphModel:
    """A job's model as a graph takes it. Its methods take that `model`, or a copy with other layers.

    Attributes:
        input_names: The graph's inputs, in the order in which the model takes them.
        warnings: What the graph lacks.
    """

    def __init__(self, job: Export) -> None:
        if not job.quantized.layers:
            raise QuantizationError("The model has no integer layer. Quantize it, or call convert, before exporting.")
        self._adapter = get_adapter(job.model)
        self._specs, self._batches = _choose_inputs(job)
        self.input_names = [spec.name for spec in self._specs]
        self.model = self._adapter.for_export()
        self.warnings: list[str] = []
        self._sentence_head = self._adapter.sentence_head(job.companions) if MASK in self.input_names else None
        if self._sentence_head is not None and (unknown := self._sentence_head.unknown_module):
            self.warnings.append(f"It has no output {_EMBEDDING}, since only sentence-transformers computes {unknown}.")
            self._sentence_head = None

    @property
    def is_embedder(self) -> bool:
        return self._sentence_head is not None

    @property
    def feeds(self) -> list[Feed]:
        """Returns the batches with their inputs sorted by name, as a loaded graph takes them."""
        names = self.input_names
        return [[batch[names.index(name)] for name in sorted(names)] for batch in self._batches]

    def _wrap(self, model: Layer) -> Layer:
        return _KeywordCaller(model, [spec.name for spec in self._specs], self._sentence_head)

    def run(self, model: Layer) -> Outputs:
        """Returns the outputs of a dynamic-graph (eager) model, which an export must match."""
        outputs = []
        for batch in self._batches:
            tensors = list(map(paddle.to_tensor, batch))
            with evaluating(model):
                output = self._wrap(model)(tensors) if self._adapter.takes_inputs_by_name else model(*tensors)
            outputs.append(flatten_outputs(paddle.utils.flatten(output)))  # the tracer too sorts a dict by its keys
            require_finite(outputs[-1])
        if not any(array.any() for arrays in outputs for array in arrays):
            raise QuantizationError(
                "The model gives only zeros on these inputs, so they cannot show that the export is right. "
                "Give real batches as examples=."
            )
        return outputs

    def trace(self, traceable: Layer, folder: Path, is_legacy: bool = False) -> GraphFiles:
        """Writes a model in plain Paddle operators into `folder` as a program, and names its outputs."""
        if self._adapter.takes_inputs_by_name:
            files = _save_program(self._wrap(traceable), [self._specs], folder, is_legacy)
        else:
            files = _save_program(traceable, self._specs, folder, is_legacy)
        program = parse_program(files)
        names = list(self._adapter.output_names())
        program.name_outputs([*names[: program.output_count() - 1], _EMBEDDING] if self.is_embedder else names)
        program.write(files.program)

        traced_names = list(program.inputs())
        if len(traced_names) != len(self._specs):
            raise QuantizationError(
                f"The traced model takes {traced_names}, and input_spec has {len(self._specs)}. Drop the unused."
            )
        if set(traced_names) != set(self.input_names):
            self.input_names = traced_names
        return files


def _save_program(model: Layer, specs: list, folder: Path, is_legacy: bool) -> GraphFiles:
    # PaddleNLP replaces this function, and the tracer then deadlocks on `paddle.to_tensor(...).reshape(...)`.
    paddle.jit.not_to_static(paddle.to_tensor)
    try:
        with tracing_legacy_programs() if is_legacy else contextlib.nullcontext():
            paddle.jit.save(paddle.jit.to_static(model, input_spec=specs, full_graph=True), str(folder / STEM))
    except Exception as error:  # whatever the user's forward pass makes the tracer raise
        remedy = "Check input_spec, and that paddle.jit.save takes the float model."
        if is_legacy:
            remedy += " If it does, the model has an operator that a legacy program lacks: export it as onnx."
        raise QuantizationError(
            f"Paddle cannot trace the model: {' '.join(str(error).split())[-400:]} {remedy}"
        ) from error
    for leftover in folder.glob("*.info"):
        leftover.unlink()
    suffix = LEGACY_SUFFIX if is_legacy else PIR_SUFFIX
    return GraphFiles(folder / f"{STEM}{suffix}", folder / f"{STEM}{PARAMETERS_SUFFIX}")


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
    if name not in (MASK, _SEGMENTS):
        raise QuantizationError(f"An example lacks the input {name!r}. Give every input.")
    tokens = np.asarray(next(iter(batch.values())))
    return np.ones_like(tokens) if name == MASK else np.zeros_like(tokens)


def _make_noise(specs: Sequence[InputSpec], rows: int, length: int, vocabulary: int) -> InputArrays:
    """Returns one random batch. A free first axis gets the size `rows`, and any other free axis `length`."""
    random = np.random.default_rng(rows)

    def draw(spec: InputSpec) -> np.ndarray:
        free_sizes = [rows] + [length] * len(spec.shape)
        shape = [size if size >= 0 else free for size, free in zip(spec.shape, free_sizes, strict=False)]
        if spec.name == MASK and len(shape) == 2:
            batch, tokens = shape
            lengths = tokens - np.arange(batch) % tokens
            return np.arange(tokens) < lengths[:, None]
        if "float" in convert_dtype(spec.dtype):
            return random.random(shape)
        return random.integers(0, 1 if spec.name == _SEGMENTS else vocabulary, shape)

    return list(map(draw, specs))
