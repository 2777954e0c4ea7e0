"""The inputs of an exported graph, and batches to check it on."""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.static import InputSpec

from ...errors import QuantizationError
from ...nn.family import is_paddlenlp

_MOST_BATCHES = 32


class ByName(paddle.nn.Layer):
    """Passes its arguments to a PaddleNLP model by keyword, since the classes order theirs differently."""

    def __init__(self, model: paddle.nn.Layer, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, list(names)

    def forward(self, values: list[paddle.Tensor]) -> Any:
        return self.model(**{self.names[index]: values[index] for index in range(len(self.names))})


def _host_specs(model: paddle.nn.Layer) -> list[InputSpec]:
    if type(model).__name__.endswith(("CausalLM", "LMHeadModel")):
        raise QuantizationError(
            "A language model does not export as a graph. Use its folder, or the format compressed-tensors or awq."
        )
    taken = inspect.signature(type(model).forward).parameters
    names = [name for name in ("input_ids", "token_type_ids", "attention_mask") if name in taken]
    return [InputSpec([None, None], "int64", name) for name in names]


def _arrays(batch: Any, specs: Sequence[InputSpec]) -> list[np.ndarray]:
    if isinstance(batch, Mapping):
        if missing := [
            spec.name
            for spec in specs
            if spec.name not in batch and spec.name not in ("token_type_ids", "attention_mask")
        ]:
            raise QuantizationError(f"An example lacks the input {missing[0]!r}. Give every input.")
        first = np.asarray(next(iter(batch.values())))
        batch = [batch.get(spec.name, np.full_like(first, spec.name == "attention_mask")) for spec in specs]
    values = batch if isinstance(batch, list | tuple) else [batch]
    return [np.asarray(value).astype(_dtype(spec)) for value, spec in zip(values, specs, strict=False)]


def _dtype(spec: InputSpec) -> str:
    return paddle.base.data_feeder.convert_dtype(spec.dtype)


def _made_up(model: paddle.nn.Layer, specs: Sequence[InputSpec], rows: int, size: int) -> list[np.ndarray]:
    random, tokens = np.random.default_rng(rows), getattr(getattr(model, "config", None), "vocab_size", 2)

    def noise(spec: InputSpec) -> np.ndarray:
        shape = [given if given >= 0 else size if axis else rows for axis, given in enumerate(spec.shape)]
        if spec.name == "attention_mask" and len(shape) == 2:
            return np.arange(shape[1]) < shape[1] - np.arange(shape[0])[:, None] % shape[1]
        return (
            random.random(shape)
            if "float" in _dtype(spec)
            else random.integers(0, 1 if spec.name == "token_type_ids" else tokens, shape)
        )

    return [noise(spec).astype(_dtype(spec)) for spec in specs]


def specs_and_batches(
    model: paddle.nn.Layer, input_spec: Any, examples: Any
) -> tuple[list[InputSpec], list[list[np.ndarray]]]:
    """A tensor stands for its own shape, with a free batch axis. Without examples, noise of two sizes is used."""
    if examples is not None:
        lone = hasattr(examples, "dtype") or isinstance(examples, Mapping)
        examples = list(itertools.islice([examples] if lone else examples, _MOST_BATCHES))
    if input_spec is None and is_paddlenlp(model):
        input_spec = _host_specs(model)
    elif input_spec is None and examples and not isinstance(examples[0], Mapping):
        first = examples[0] if isinstance(examples[0], list | tuple) else examples[:1]
        input_spec = first[: len(inspect.signature(model.forward).parameters)]
    given = input_spec if isinstance(input_spec, list | tuple) else [input_spec]
    if not given or not all(hasattr(each, "shape") and hasattr(each, "dtype") for each in given):
        raise QuantizationError("Export needs input_spec, such as [paddle.static.InputSpec([None, 3, 224, 224])].")
    specs = [
        each if isinstance(each, InputSpec) else InputSpec([None, *each.shape[1:]], paddle.to_tensor(each).dtype)
        for each in given
    ]
    names = list(inspect.signature(model.forward).parameters)
    specs = [
        InputSpec(list(x.shape), x.dtype, x.name or (names[i] if is_paddlenlp(model) else f"x{i}" if i else "x"))
        for i, x in enumerate(specs)
    ]
    if not examples and not any(isinstance(each, InputSpec) for each in given):
        examples = [given]
    if examples:
        return specs, [_arrays(batch, specs) for batch in examples]
    return specs, [_made_up(model, specs, rows, size) for rows, size in ((3, 32), (5, 64))]
