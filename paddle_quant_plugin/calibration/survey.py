"""Runs one small batch through a model, to learn how it can be streamed through the host's own layers."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from paddle.nn import Layer

from ..architectures.tables import BoundTable
from ..checkpoints.float_model import FloatModel
from ..errors import ForwardError, QuantizationError
from ..nn.surgery import is_within, sublayer, walk_layers
from .batches import Forward, blaming_the_batch
from .block_lists import blocks_of_table, listed_blocks, with_the_rest
from .inputs import FoldTrial, InputLog, digest, is_solvable
from .replay import BlockCall, Replay
from .residuals import ResidualLog
from .spill import Spill
from .stream import BLOCK_OUTPUT, CalibrationBlock

OUTSIDE = ""  # the name of the block that is all the rest of the model

Signatures = dict[str, bytes]  # what each block was given, as a digest


@dataclass
class BlockLayout:
    """How a model streams.

    Attributes:
        blocks: In the order of their calls. The last is OUTSIDE.
        listed: Those of them that are members of a list of blocks.
        last_readers: For each block, the last one whose input depends on its output.
    """

    blocks: list[CalibrationBlock]
    listed: list[str]
    last_readers: dict[str, str]
    notes: list[str] = field(default_factory=list)

    @property
    def paths(self) -> list[str]:
        return [block.name for block in self.blocks if block.name != OUTSIDE]


@dataclass(frozen=True)
class Probes:
    """Two quick runs of the model, on different samples.

    Attributes:
        studied: The one that is recorded and replayed.
        other: Overwrites what the first left on the blocks, which would else pass for a true replay. There is none
            if all samples are alike.
    """

    studied: Forward
    other: Forward | None


class _NotReplayable(Exception):
    """The model computes something else when its blocks only answer."""


def survey(
    float_model: FloatModel, tables: Sequence[BoundTable], probes: Probes, memory_budget: int, scratch: Path | None
) -> BlockLayout:
    """The finest layout that works. A model may read a layer's weight without calling it, which rules that one out."""
    model = float_model.model
    listed = listed_blocks(model, tables)

    def layout_with(paths: list[str]) -> BlockLayout:
        with contextlib.closing(Spill(memory_budget, scratch)) as spill:
            surveyor = _Surveyor(float_model, tables, probes, paths, spill)
            called_once = surveyor.first_run()
            if len(called_once) == len(paths):
                return surveyor.layout(called_once, listed)
        return layout_with(called_once)

    for paths in (list(with_the_rest(model, listed)), listed):
        try:
            return layout_with(_distinct(model, paths))
        except ForwardError:
            continue
        except (QuantizationError, OSError, MemoryError):
            raise
        except Exception:  # whatever the model makes of a block that only answers
            continue
    with blaming_the_batch(1):
        layout = layout_with([])
    layout.notes.append("The model's blocks do not run apart from each other, so it was calibrated whole.")
    return layout


def _distinct(model: Layer, paths: Sequence[str]) -> list[str]:
    """A layer that stands in several places goes by the first."""
    first_paths: dict[Layer, str] = {}
    for path in paths:
        first_paths.setdefault(sublayer(model, path), path)
    return list(first_paths.values())


class _Surveyor:
    def __init__(
        self, float_model: FloatModel, tables: Sequence[BoundTable], probes: Probes, paths: list[str], spill: Spill
    ) -> None:
        model = float_model.model
        self._float_model = float_model
        self._probe = probes.studied
        self._other_probe = probes.other
        self._paths = paths
        self._replay = Replay(float_model, paths, spill)
        self._tables = {path: bound for bound in tables for path in blocks_of_table(model, bound)}
        self._loose_layers = {
            name: layer
            for name, layer in walk_layers(model)
            if is_solvable(layer) and not any(is_within(name, path) for path in paths)
        }
        self._blocks: dict[str, CalibrationBlock] = {}
        self._signatures: Signatures = {}
        self._notes: dict[str, None] = {}
        self._called_by_others: set[str] = set()

    def _resident(self) -> contextlib.AbstractContextManager[None]:
        return self._float_model.loaded(self._float_model.names_outside(*self._paths))

    def first_run(self) -> list[str]:
        """Returns the blocks that the model itself calls exactly once, in that order."""
        log = InputLog(self._loose_layers)
        with self._resident(), log.watching():
            outputs = self._replay.run(0, self._probe, {path: partial(self._study, path) for path in self._paths})
        self._blocks[OUTSIDE] = CalibrationBlock(OUTSIDE, tuple(log.inputs()))
        self._signatures[OUTSIDE] = log.signature() + digest(outputs)
        calls = self._replay.calls
        return [path for path in calls if calls[path] == 1 and path not in self._called_by_others]

    def _study(self, path: str, call: BlockCall) -> object:
        block = sublayer(self._float_model.model, path)
        log = InputLog({name: layer for name, layer in walk_layers(block) if is_solvable(layer)})
        self._signatures[path] = digest([call.args, call.kwargs])
        unchanged_call = call.copy()
        calls_before = self._replay.calls.copy()
        with self._float_model.loaded(self._float_model.names_within(path)):
            residuals = ResidualLog(block, (*call.args, *call.kwargs.values()))
            with log.watching(), residuals.watching():
                output = call()
            residuals.note_read(BLOCK_OUTPUT, output)
            self._called_by_others.update(self._replay.calls - calls_before)
            self._replay.record(path, 0, output)
            inputs = list(map(residuals.with_sum, log.inputs()))
            if path in self._tables:
                trial = FoldTrial(self._float_model, path, self._tables[path], unchanged_call, output)
                inputs = list(map(trial.with_producer, inputs))
                self._note_rejected(self._tables[path], trial.rejected)
        self._blocks[path] = CalibrationBlock(path, tuple(inputs))
        return output

    def _note_rejected(self, bound: BoundTable, names: list[str]) -> None:
        """Only of inputs that the table declares. One that a fused description implies need not fold."""
        for name in names:
            if name in bound.table.inputs:
                input = f"The input {name!r} of the {bound.table.name} table"
                self._notes[f"{input} got no scales, because they do not fold into its source."] = None

    def layout(self, order: list[str], listed: list[str]) -> BlockLayout:
        names = [*order, OUTSIDE]
        with self._resident():
            if order and self._other_probe is not None:
                self._replay.run(1, self._other_probe)
            if order and self._replayed() != self._signatures:
                raise _NotReplayable
            last_readers = {path: self._last_reader(path, names) for path in order}
        blocks = [self._blocks[name] for name in names]
        return BlockLayout(blocks, [path for path in order if path in listed], last_readers, list(self._notes))

    def _last_reader(self, path: str, names: list[str]) -> str:
        """Found by giving the block's output other values, and seeing whose input changes."""
        try:
            signatures = self._replayed(spoiled=path)
        except Exception:  # the model cannot do without the true values
            return OUTSIDE
        readers = [name for name in names if signatures.get(name) != self._signatures[name]]
        return readers[-1] if readers else path

    def _replayed(self, spoiled: str | None = None) -> Signatures:
        signatures: Signatures = {}

        def visit(path: str, call: BlockCall) -> object:
            signatures[path] = digest([call.args, call.kwargs])
            return self._replay.answer(path, 0, ones={} if path == spoiled else None)

        log = InputLog(self._loose_layers)
        with log.watching():
            outputs = self._replay.run(0, self._probe, {path: partial(visit, path) for path in self._paths})
        return signatures | {OUTSIDE: log.signature() + digest(outputs)}
