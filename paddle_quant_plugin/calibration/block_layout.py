"""Finds out how any model can be calibrated block by block.

The blocks are guessed from its tree of layers, and then one small batch is traced through them. The trace shows which
layers share an input, which of them feed the residual stream, whether AWQ or SmoothQuant scales fold exactly, how long
each block's output must be kept, and whether the blocks can be replayed at all.

To "replay" a block is to return its recorded output without running it. A "table" is an architecture table, which names
a model family's list of blocks and the layers in each.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import paddle
import xxhash
from paddle.nn import Layer, LayerDict, LayerList, Sequential

from ..architectures.tables import BoundTable, table_inputs
from ..checkpoints.float_model import FloatModel
from ..errors import ForwardError, QuantizationError
from ..nn.convolution import is_convolution, is_ungrouped
from ..nn.layers import is_plain
from ..nn.surgery import (
    is_within,
    join_path,
    replacing_forward,
    shared_names,
    sublayer,
    walk_layers,
    watching,
    weight_matrices,
)
from ..nn.tensors import flatten_outputs
from .folding import Producer, TensorShapes, find_producer, fold_scales, folded_tensor_names
from .host_stream import BlockCall, BlockLayout, Replay, first_tensor, to_rows
from .stream import (
    BLOCK_OUTPUT,
    OUTSIDE,
    CalibrationBlock,
    Forward,
    SharedInput,
    Spill,
    explaining_batch_failure,
    mean_relative_error,
)

_FOLD_TOLERANCE = 1e-8  # of the squared error. Float32 noise is far below it, and a wrong fold far above.
_RESIDUAL_TOLERANCE = 1e-3  # as a share of the norm of the layer's output


def _children_with_weights(layer: Layer) -> Iterator[tuple[str, Layer]]:
    for name, child in layer._sub_layers.items():
        if child is not None and any(map(weight_matrices, child.sublayers(include_self=True))):
            yield name, child


def find_table_blocks(model: Layer, bound: BoundTable) -> list[str]:
    """Returns the paths of the blocks in the list that a table names, or none if the model lacks that list."""
    path = join_path(bound.base_path, bound.table.blocks)
    try:
        return [join_path(path, name) for name, _ in _children_with_weights(sublayer(model, path))]
    except KeyError:
        return []


def find_listed_blocks(model: Layer, tables: Sequence[BoundTable]) -> list[str]:
    """Returns the blocks that tables name, and elsewhere the members of the outermost lists of same-class layers."""
    named = [path for bound in tables for path in find_table_blocks(model, bound)]
    return list(walk_blocks(model, named, only_in_lists=True))


def walk_blocks(layer: Layer, known: Collection[str], only_in_lists: bool, path: str = "") -> Iterator[str]:
    """Yields the `known` blocks, and the largest layers with weights beside them, such as an embedding or a head.

    If `only_in_lists` is set, such a layer counts only if it is in a list in which some layer class repeats.
    """
    children = dict(_children_with_weights(layer))
    has_like_children = len(set(map(type, children.values()))) < len(children)
    may_hold_blocks = not only_in_lists or (isinstance(layer, LayerList | Sequential) and has_like_children)
    for name, child in children.items():
        child_path = join_path(path, name)
        is_container = isinstance(child, LayerList | LayerDict) or any(is_within(each, child_path) for each in known)
        if child_path in known or (may_hold_blocks and not is_container):
            yield child_path
        else:
            yield from walk_blocks(child, known, only_in_lists, child_path)


def _digest(values: object) -> bytes:
    """Hashes every tensor or array in a nest of them."""
    hashed = xxhash.xxh3_128()
    for array in flatten_outputs(values):
        hashed.update(str(array.shape).encode())
        hashed.update(np.ascontiguousarray(array).data)
    return hashed.digest()


def _solvable_layers(block: Layer) -> Iterator[tuple[str, Layer]]:
    """Yields the layers that calibration can quantize: plain linear layers and ungrouped convolutions."""
    for name, layer in walk_layers(block):
        if is_plain(layer, paddle.nn.Linear) or (is_convolution(layer) and is_ungrouped(layer)):
            yield name, layer


class _InputLog:
    """Records a digest of each layer's input in each call, to find the layers that share an input."""

    def __init__(self, layers: Mapping[str, Layer]) -> None:
        self._layers = layers
        self._digests: dict[Layer, list[bytes]] = defaultdict(list)
        self._constant: set[Layer] = set()

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return watching({layer: partial(self._record, layer) for layer in self._layers.values()})

    def _record(self, layer: Layer, input: paddle.Tensor) -> None:
        values = input.numpy()
        self._digests[layer].append(_digest(values))
        if not values.size or values.min() == values.max():
            self._constant.add(layer)

    def digest(self) -> bytes:
        return b"".join(each for digests in self._digests.values() for each in digests)

    def find_inputs(self) -> list[SharedInput]:
        """Groups the linear layers that read the same values. Equal constants may be chance, and do not count."""
        groups: dict[object, list[str]] = defaultdict(list)
        for name, layer in self._layers.items():
            digests = self._digests.get(layer)
            may_share = digests and not is_convolution(layer) and layer not in self._constant
            groups[tuple(digests or ()) if may_share else layer].append(name)
        call_order = {layer: index for index, layer in enumerate(self._digests)}
        ordered = sorted(groups.values(), key=lambda readers: call_order.get(self._layers[readers[0]], len(call_order)))
        return [
            SharedInput(tuple(readers), is_read_once=len(self._digests.get(self._layers[readers[0]], ())) == 1)
            for readers in ordered
        ]


class _ResidualLog:
    """Finds a block's residual sums, by logging the last token's values in each layer's input and output."""

    def __init__(self) -> None:
        self._reads: list[tuple[str, np.ndarray]] = []
        self._outputs: dict[str, tuple[int, np.ndarray | None]] = {}  # each with the count of reads before it
        self._calls: Counter[str] = Counter()

    def run(self, block: Layer, call: BlockCall) -> object:
        """Calls the block while logging its layers, and returns the output."""
        self._record_read(BLOCK_OUTPUT, (*call.args, *call.kwargs.values()))
        forwards = {layer: partial(self._call, name, layer.forward) for name, layer in walk_layers(block) if name}
        with replacing_forward(forwards):
            output = call()
        self._record_read(BLOCK_OUTPUT, output)
        return output

    def _call(self, name: str, forward: Callable, /, *args: Any, **kwargs: Any) -> object:
        self._calls[name] += 1
        self._record_read(name, (*args, *kwargs.values()))
        output = forward(*args, **kwargs)
        self._outputs[name] = len(self._reads), _last_token(output)
        return output

    def _record_read(self, name: str, value: object) -> None:
        token = _last_token(value)
        if token is not None:
            self._reads.append((name, token))

    def find_sum_reader(self, input: SharedInput) -> str | None:
        """Returns the layer that reads a residual sum: the output of `input`'s only reader plus an earlier tensor.

        It returns `BLOCK_OUTPUT` if that sum is the block's output, and None if there is no such sum.
        """
        reads_before, output = self._outputs.get(input.readers[0], (0, None))
        if len(input.readers) > 1 or output is None or not input.is_read_once:
            return None
        earlier = [token for _, token in self._reads[:reads_before] if token.shape == output.shape]
        allowed = _RESIDUAL_TOLERANCE * np.linalg.norm(output)
        for name, token in self._reads[reads_before:]:
            if token.shape != output.shape or self._calls[name] > 1:
                continue
            rest = token - output
            if np.linalg.norm(rest) > allowed and any(np.linalg.norm(rest - each) < allowed for each in earlier):
                return name
        return None


def _last_token(output: object) -> np.ndarray | None:
    value = first_tensor(output)
    if not (isinstance(value, paddle.Tensor) and value.dtype == paddle.float32 and value.ndim and 0 not in value.shape):
        return None
    return value[(-1,) * (value.ndim - 1)].numpy()


def _is_unchanged(actual: np.ndarray, expected: np.ndarray) -> bool:
    if np.array_equal(actual, expected):
        return True
    is_comparable = actual.shape == expected.shape and expected.dtype.kind == "f"
    return is_comparable and mean_relative_error(to_rows(actual), to_rows(expected)) <= _FOLD_TOLERANCE


class _NotReplayable(Exception):
    """The model computes something else when its blocks only return their recorded outputs."""


class _LayoutTracer:
    """Traces a model with the layers at `paths` as its blocks. `probes` are as in `trace_layout`."""

    def __init__(
        self,
        float_model: FloatModel,
        tables: Sequence[BoundTable],
        probes: Sequence[Forward],
        paths: list[str],
        spill: Spill,
    ) -> None:
        self._float_model = float_model
        self._probes = probes
        self._paths = paths
        self._replay = Replay(float_model, paths, spill)
        self._tables = {path: bound for bound in tables for path in find_table_blocks(float_model.model, bound)}
        layers = _solvable_layers(float_model.model)
        self._outside_layers = {
            name: layer for name, layer in layers if not any(is_within(name, path) for path in paths)
        }
        self._shared_tensors = shared_names(float_model.model)
        self._blocks: dict[str, CalibrationBlock] = {}
        self._notes: dict[str, None] = {}
        self._called_by_others: set[str] = set()

    def _loading_outside(self) -> contextlib.AbstractContextManager[None]:
        return self._float_model.loaded(self._float_model.names_outside(*self._paths))

    def record(self) -> list[str]:
        """Runs the first probe in float. Returns the blocks that the model itself calls exactly once, in that order."""
        with self._loading_outside():
            self._digests, outside = self._run_probe(self._trace_block)
        self._blocks[OUTSIDE] = CalibrationBlock(OUTSIDE, tuple(outside.find_inputs()))
        calls = self._replay.calls
        return [path for path in calls if calls[path] == 1 and path not in self._called_by_others]

    def make_layout(self, order: Sequence[str], listed: Collection[str]) -> BlockLayout:
        """Checks that replaying the recorded blocks changes nothing, and finds out which block depends on which.

        `order` is what `record` returned, and `listed` are the blocks that are members of a list.
        """
        with self._loading_outside():
            if order and len(self._probes) > 1:
                self._replay.run(1, self._probes[1])
            if order and self._replay_probe() != self._digests:
                raise _NotReplayable
            last_readers = {path: self._find_last_reader(path, order) for path in order}
        blocks = [self._blocks[name] for name in (*order, OUTSIDE)]
        return BlockLayout(blocks, [path for path in order if path in listed], last_readers, list(self._notes))

    def _run_probe(self, run_block: Callable[[str, BlockCall], object]) -> tuple[dict[str, bytes], _InputLog]:
        """Runs the first probe. Returns a digest of what each block was given, and the log of the layers outside."""
        digests = {}

        def visit(path: str, call: BlockCall) -> object:
            digests[path] = _digest([call.args, call.kwargs])
            return run_block(path, call)

        log = _InputLog(self._outside_layers)
        with log.watching():
            outputs = self._replay.run(0, self._probes[0], {path: partial(visit, path) for path in self._paths})
        return digests | {OUTSIDE: log.digest() + _digest(outputs)}, log

    def _replay_probe(self, spoiled: str | None = None) -> dict[str, bytes]:
        """Returns the digests of a replay of every block, in which the block `spoiled` returns all ones instead."""
        digests, _ = self._run_probe(lambda path, _: self._replay.restore(path, 0, {} if path == spoiled else None))
        return digests

    def _find_last_reader(self, path: str, order: Sequence[str]) -> str:
        """Returns the last block whose input changes when this block's output is given other values."""
        try:
            changed = self._replay_probe(spoiled=path)
        except Exception:  # the model cannot do without the true values
            return OUTSIDE
        readers = [name for name in (*order, OUTSIDE) if changed.get(name) != self._digests[name]]
        return readers[-1] if readers else path

    def _trace_block(self, path: str, call: BlockCall) -> object:
        """Runs one block in float, records its output, and describes its inputs."""
        block = sublayer(self._float_model.model, path)
        log = _InputLog(dict(_solvable_layers(block)))
        residuals = _ResidualLog()
        unchanged_call = call.copy()
        calls_before = self._replay.calls.copy()
        with self._float_model.loaded(self._float_model.names_within(path)):
            with log.watching():
                output = residuals.run(block, call)
            self._called_by_others.update(self._replay.calls - calls_before)
            self._replay.record(path, 0, output)
            inputs = [replace(input, sum_reader=residuals.find_sum_reader(input)) for input in log.find_inputs()]
            if path in self._tables:
                shapes = self._float_model.shapes_within(path)
                trial = partial(self._find_producer, path, shapes, unchanged_call, flatten_outputs(output))
                inputs = [replace(input, producer=trial(input)) for input in inputs]
        self._blocks[path] = CalibrationBlock(path, tuple(inputs))
        return output

    def _find_producer(
        self, path: str, shapes: TensorShapes, call: BlockCall, outputs: list[np.ndarray], input: SharedInput
    ) -> Producer | None:
        """Returns the layer that can absorb an input's scales: the one in the table, if random scales fold exactly.

        A reader that the table does not list is folded along with the listed readers.
        """
        bound = self._tables[path]
        shape = shapes[f"{input.readers[0]}.weight"]
        for name, described in table_inputs(bound.table).items():
            if not described.source or set(described.readers).isdisjoint(input.readers):
                continue
            producer = find_producer(described, shape[0], shapes, bound.heads, bound.table) if len(shape) == 2 else None
            # A block may also return its values for the cache, and those are meant to change.
            expected = outputs[:1] if described.through_attention else outputs
            if producer and self._folds_exactly(path, input.readers, producer, call, expected):
                return producer
            if name in bound.table.inputs:  # warn only of inputs that the table lists explicitly
                subject = f"The input {name!r} of the {bound.table.name} table"
                self._notes[f"{subject} got no scales, because they do not fold into its source."] = None
        return None

    def _folds_exactly(
        self, path: str, readers: Sequence[str], producer: Producer, call: BlockCall, expected: list[np.ndarray]
    ) -> bool:
        """Returns whether the block still gives the `expected` outputs with random scales folded in."""
        float_model = self._float_model
        names = {name: join_path(path, name) for name in folded_tensor_names(readers, producer)}
        if not self._shared_tensors.isdisjoint(names.values()):
            return False
        arrays = {name: float_model.read(full) for name, full in names.items() if full in float_model.tensors}
        scales = np.random.default_rng(0).uniform(0.5, 2, len(producer.columns)).astype(np.float32)
        fold_scales(arrays, readers, producer, scales[producer.sources])
        with float_model.substituting({names[name]: array for name, array in arrays.items()}):
            return all(map(_is_unchanged, flatten_outputs(call.copy()()), expected))


def trace_layout(
    float_model: FloatModel, tables: Sequence[BoundTable], probes: Sequence[Forward], new_spill: Callable[[], Spill]
) -> BlockLayout:
    """Returns the finest division into blocks that can be replayed, or else treats the whole model as one block.

    A division fails if, for example, the model reads a block's weight without calling that block.

    Args:
        probes: Quick forward passes. The first is recorded and replayed. The second, on another sample if there is
            one, overwrites any state that the first left on the blocks, which could otherwise hide a faulty replay.
    """
    model = float_model.model
    listed = find_listed_blocks(model, tables)

    def trace(paths: list[str]) -> BlockLayout:
        with contextlib.closing(new_spill()) as spill:
            tracer = _LayoutTracer(float_model, tables, probes, paths, spill)
            called_once = tracer.record()
            if len(called_once) == len(paths):
                return tracer.make_layout(called_once, listed)
        return trace(called_once)

    for paths in (list(walk_blocks(model, listed, only_in_lists=False)), listed):
        try:
            first_paths: dict[Layer, str] = {}  # a layer that is in several places keeps its first path
            for path in paths:
                first_paths.setdefault(sublayer(model, path), path)
            return trace(list(first_paths.values()))
        except ForwardError:
            continue
        except (QuantizationError, OSError, MemoryError):
            raise
        except Exception:  # the model may raise anything when a block only returns its recorded output
            continue
    with explaining_batch_failure(1):
        layout = trace([])
    layout.notes.append("The model's blocks do not run apart from each other, so it was calibrated whole.")
    return layout
