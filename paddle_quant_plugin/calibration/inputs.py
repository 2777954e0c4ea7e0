"""Finds a block's inputs by watching it run, and tries each fold that its table declares."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import paddle
import xxhash
from paddle.nn import Layer

from ..architectures.tables import BlockInput, BoundTable, inputs_of
from ..checkpoints.float_model import FloatModel
from ..nn.convolution import is_convolution, is_ungrouped
from ..nn.layers import is_plain
from ..nn.surgery import join_path, shared_names, watching
from ..nn.tensors import flat_outputs
from .folding import Producer, fold, folded_names, producer_of
from .replay import BlockCall
from .stream import SharedInput, mean_relative_error

_FOLD_TOLERANCE = 1e-8  # of the squared error. Float32 noise is far below it, and a wrong fold far above.


def is_solvable(layer: Layer) -> bool:
    return is_plain(layer, paddle.nn.Linear) or (is_convolution(layer) and is_ungrouped(layer))


def digest(values: object) -> bytes:
    """Of every tensor or array in a nest of them."""
    hashed = xxhash.xxh3_128()
    for array in flat_outputs(values):
        hashed.update(str(array.shape).encode())
        hashed.update(np.ascontiguousarray(array).data)
    return hashed.digest()


class InputLog:
    """What each of some layers read, as a digest for each call."""

    def __init__(self, layers: Mapping[str, Layer]) -> None:
        self._layers = layers
        self._digests: dict[Layer, list[bytes]] = defaultdict(list)
        self._constant: set[Layer] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with watching({layer: partial(self._note, layer) for layer in self._layers.values()}):
            yield

    def _note(self, layer: Layer, input: paddle.Tensor) -> None:
        values = input.numpy()
        self._digests[layer].append(digest(values))
        if not values.size or values.min() == values.max():
            self._constant.add(layer)

    def signature(self) -> bytes:
        return b"".join(each for digests in self._digests.values() for each in digests)

    def inputs(self) -> list[SharedInput]:
        """Linear layers that read the same values share an input. Equal constants may be chance, and do not count."""
        groups: dict[object, list[str]] = defaultdict(list)
        for name, layer in self._layers.items():
            digests = self._digests.get(layer)
            may_share = digests and not is_convolution(layer) and layer not in self._constant
            groups[tuple(digests or ()) if may_share else layer].append(name)
        call_order = {layer: place for place, layer in enumerate(self._digests)}
        ordered = sorted(groups.values(), key=lambda readers: call_order.get(self._layers[readers[0]], len(call_order)))
        return [
            SharedInput(tuple(readers), is_read_once=len(self._digests.get(self._layers[readers[0]], ())) == 1)
            for readers in ordered
        ]


class FoldTrial:
    """One block, with its weights loaded, and a call of it whose `output` is known."""

    def __init__(self, float_model: FloatModel, path: str, bound: BoundTable, call: BlockCall, output: object) -> None:
        self._float_model = float_model
        self._path = path
        self._bound = bound
        self._call = call
        self._expected = flat_outputs(output)
        self._shapes = float_model.shapes_within(path)
        self._shared = shared_names(float_model.model)
        self.rejected: list[str] = []  # the table's names of the inputs whose scales do not fold

    def with_producer(self, input: SharedInput) -> SharedInput:
        """A reader that the table does not list is folded along with those that it does."""
        for name, described in inputs_of(self._bound.table).items():
            if not described.source or set(described.readers).isdisjoint(input.readers):
                continue
            producer = self._exact_producer(described, input)
            if producer:
                return replace(input, producer=producer)
            self.rejected.append(name)
        return input

    def _exact_producer(self, described: BlockInput, input: SharedInput) -> Producer | None:
        reader_shape = self._shapes[f"{input.readers[0]}.weight"]
        if len(reader_shape) != 2:
            return None
        producer = producer_of(described, reader_shape[0], self._shapes, self._bound.heads, self._bound.table)
        if producer is None:
            return None
        names = {name: join_path(self._path, name) for name in folded_names(input.readers, producer)}
        if not self._shared.isdisjoint(names.values()):
            return None

        arrays = {name: self._float_model.read(full) for name, full in names.items() if name in self._shapes}
        scales = np.random.default_rng(0).uniform(0.5, 2, len(producer.columns)).astype(np.float32)
        fold(arrays, input.readers, producer, scales[producer.sources])
        with self._float_model.holding({names[name]: array for name, array in arrays.items()}):
            outputs = flat_outputs(self._call.copy()())
        # A block may also return its values for the cache, and those are meant to change.
        compared = 1 if described.through_attention else len(outputs)
        return producer if all(map(_is_unchanged, outputs[:compared], self._expected)) else None


def as_rows(values: np.ndarray) -> np.ndarray:
    """A row for each token, or for each image."""
    if values.ndim > 3:
        return values.reshape(len(values), -1)
    return np.atleast_2d(values).reshape(-1, values.shape[-1] if values.ndim else 1)


def _is_unchanged(actual: np.ndarray, expected: np.ndarray) -> bool:
    if np.array_equal(actual, expected):
        return True
    is_comparable = actual.shape == expected.shape and expected.dtype.kind == "f"
    return is_comparable and mean_relative_error(as_rows(actual), as_rows(expected)) <= _FOLD_TOLERANCE
