"""The inputs of an exported graph, and batches to check it on."""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer
from paddle.static import InputSpec

from ..errors import QuantizationError
from ..workflows.dynamic.adapter import adapter_of

_MOST_BATCHES = 32
_NOISE_SIZES = ((3, 32), (5, 64))  # rows, and the length of any other free axis
_MASK = "attention_mask"
_SEGMENTS = "token_type_ids"

InputArrays = list[np.ndarray]


@dataclass(frozen=True)
class GraphInputs:
    """Each batch has an array for each of the `specs`. They are passed `by_name`, or else in order."""

    specs: list[InputSpec]
    batches: list[InputArrays]
    by_name: bool


def graph_inputs(model: Layer, input_spec: Any, examples: Any) -> GraphInputs:
    """A tensor stands for its own shape, with a free batch axis. Without examples, noise of two sizes is used."""
    adapter = adapter_of(model)
    batches = _listed(examples)
    parameters = list(inspect.signature(model.forward).parameters)
    if input_spec is None:
        input_spec = adapter.input_specs() or _first_arrays(batches)[: len(parameters)]
    given = list(input_spec) if isinstance(input_spec, list | tuple) else [input_spec]
    if not given or not all(hasattr(each, "shape") and hasattr(each, "dtype") for each in given):
        raise QuantizationError("Export needs input_spec, such as [paddle.static.InputSpec([None, 3, 224, 224])].")

    by_name = adapter.takes_inputs_by_name
    usual_names = parameters if by_name else ["x", *(f"x{number}" for number in range(1, len(given)))]
    specs = [_named_spec(each, usual_names, number) for number, each in enumerate(given)]
    if not batches and not any(isinstance(each, InputSpec) for each in given):
        batches = [given]
    if batches:
        return GraphInputs(specs, [_arrays(batch, specs) for batch in batches], by_name)
    vocabulary = getattr(getattr(model, "config", None), "vocab_size", 2)
    return GraphInputs(specs, [_noise(specs, rows, length, vocabulary) for rows, length in _NOISE_SIZES], by_name)


def _listed(examples: Any) -> list:
    if examples is None:
        return []
    if hasattr(examples, "dtype") or isinstance(examples, Mapping):
        return [examples]
    return list(itertools.islice(examples, _MOST_BATCHES))


def _first_arrays(batches: list) -> list:
    if not batches or isinstance(batches[0], Mapping):
        return []
    return list(batches[0]) if isinstance(batches[0], list | tuple) else batches[:1]


def _named_spec(given: Any, usual_names: Sequence[str], number: int) -> InputSpec:
    if isinstance(given, InputSpec):
        return InputSpec(list(given.shape), given.dtype, given.name or usual_names[number])
    return InputSpec([None, *given.shape[1:]], paddle.to_tensor(given).dtype, usual_names[number])


def _dtype(spec: InputSpec) -> str:
    return paddle.base.data_feeder.convert_dtype(spec.dtype)


def _arrays(batch: Any, specs: Sequence[InputSpec]) -> InputArrays:
    if isinstance(batch, Mapping):
        batch = [_named_input(batch, spec.name) for spec in specs]
    values = batch if isinstance(batch, list | tuple) else [batch]
    return [np.asarray(value).astype(_dtype(spec)) for value, spec in zip(values, specs, strict=False)]


def _named_input(batch: Mapping[str, Any], name: str) -> Any:
    if name in batch:
        return batch[name]
    if name not in (_MASK, _SEGMENTS):
        raise QuantizationError(f"An example lacks the input {name!r}. Give every input.")
    tokens = np.asarray(next(iter(batch.values())))
    return np.ones_like(tokens) if name == _MASK else np.zeros_like(tokens)


def _noise(specs: Sequence[InputSpec], rows: int, length: int, vocabulary: int) -> InputArrays:
    random = np.random.default_rng(rows)

    def values(spec: InputSpec) -> np.ndarray:
        free_sizes = [rows] + [length] * len(spec.shape)
        shape = [size if size >= 0 else free for size, free in zip(spec.shape, free_sizes, strict=False)]
        if spec.name == _MASK and len(shape) == 2:
            batch, tokens = shape
            lengths = tokens - np.arange(batch) % tokens
            return np.arange(tokens) < lengths[:, None]
        if "float" in _dtype(spec):
            return random.random(shape)
        return random.integers(0, 1 if spec.name == _SEGMENTS else vocabulary, shape)

    return [values(spec).astype(_dtype(spec)) for spec in specs]
