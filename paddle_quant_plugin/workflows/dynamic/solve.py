"""Quantizes a dynamic model piece by piece: read, calibrate, solve, store."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from paddle.nn import Layer

from ... import plugins
from ...algorithms.gptq import GPTQ
from ...architectures.tables import BoundTable, inputs_of
from ...calibration import solving
from ...calibration.block_lists import blocks_of_table
from ...calibration.block_solver import BlockSolver, Calibration
from ...calibration.convolution_grids import measure_grids, static_convolutions
from ...calibration.head_solver import head_to_solve, solve_head
from ...calibration.moments import Moments
from ...calibration.parts import Part, Parts
from ...calibration.stream import Stream
from ...calibration.survey import OUTSIDE
from ...checkpoints import encoding
from ...datasets.samples import TokenSample
from ...kernels.memory import release_unused
from ...manifest import Manifest
from ...nn.convolution import weight_to_matrix
from ...nn.surgery import is_within, sublayer, tensor_aliases
from ...recipe import Recipe, algorithms
from ...runtime.progress import track
from ...runtime.ranks import Ranks
from .streams import Streams

_log = logging.getLogger(__name__)
_FEW_DISTINCT_TOKENS = 16
_PART_BYTES = 16 << 20


@dataclass
class Solver:
    """Fills `parts` with every tensor of the result, and `manifest` with what was found on the way.

    A draft is for a budget to choose from. Its layers are not aimed, so that each can be promoted by itself.
    """

    streams: Streams
    recipe: Recipe
    manifest: Manifest
    parts: Parts
    ranks: Ranks
    scratch: Path | None
    gradients: Mapping[str, Moments]
    is_draft: bool = False

    def run(self, samples: Sequence) -> None:
        if samples and isinstance(samples[0], TokenSample):
            samples = sorted(samples, key=lambda sample: sample.key)  # the result must not depend on their order
            self._note_monotony(samples)
        if samples:
            with contextlib.closing(self._open_stream(samples)) as stream:
                self._solve_blocks(stream, len(samples))
        if self.ranks.rank:
            return
        if static_convolutions(self.manifest):
            batches = [batch.forward for batch in self.streams.runner.batches(samples)]
            observer = plugins.lookup("observers", self.recipe.observer)
            self.parts.add("grids", measure_grids(self.streams.float_model, self.manifest, batches, observer))
        release_unused()
        self._store_the_rest()
        release_unused()
        self.manifest.errors = self.parts.errors
        self.manifest.notes += self.parts.notes

    def _note_monotony(self, samples: Sequence[TokenSample]) -> None:
        distinct = len(np.unique(np.concatenate([sample.ids for sample in samples])))
        if distinct < _FEW_DISTINCT_TOKENS:
            self.manifest.notes.append(
                f"The calibration data has only {distinct} distinct token(s), so expect no gain over round-to-nearest."
            )

    def _open_stream(self, samples: Sequence) -> Stream:
        own_samples = samples[self.ranks.rank :: self.ranks.size]
        if streams_fused(self.streams, self.manifest):
            return self.streams.fused_for_calibration(own_samples, self.scratch)
        layout = self.streams.survey(samples, self.scratch)
        self.manifest.notes += layout.notes
        if not any(input.producer for block in layout.blocks for input in block.inputs):
            self._note_skipped_search()
        return self.streams.through_host(layout, own_samples, self.scratch)

    def _note_skipped_search(self) -> None:
        skipped = [algorithm.name for algorithm in algorithms(self.recipe) if algorithm.rescale]
        if not skipped:
            return
        adapter = self.streams.adapter
        tables = adapter.tables()
        reason = _why_no_sources(adapter.model, tables[-1]) if tables else adapter.why_no_table()
        self.manifest.notes.append(f"The scale search of {' and '.join(skipped)} was skipped, because {reason}.")

    def _solve_blocks(self, stream: Stream, sample_count: int) -> None:
        calibration = Calibration(
            self.streams.float_model,
            self.recipe,
            self.manifest,
            stream,
            self.ranks,
            sample_count,
            keeps_float_copies=self.is_draft,
            finds_sensitivities=self.is_draft and not self.streams.is_language_model,
            gradients=self.gradients,
        )
        head = head_to_solve(calibration) if uses_asymmetric_calibration(self.recipe, self.manifest) else None
        solvers = [BlockSolver(calibration, block) for block in stream.blocks]
        if not head:
            solvers = _needed(solvers)
        is_aimed = uses_asymmetric_calibration(self.recipe, self.manifest) and not self.is_draft
        aiming = [place for place, solver in enumerate(solvers) if is_aimed and solver.can_aim]
        for place, solver in track(list(enumerate(solvers)), "Quantizing blocks"):
            key = f"block-{stream.blocks.index(solver.block)}"
            part = self._finished_part(solver, key)
            targets = None
            if aiming and place <= aiming[-1]:  # the float stream passes every block up to the last aimed one
                targets = solver.advance_float(aims=part is None and place in aiming)
            part = part or solver.solve(targets)
            if solver.has_work and self.ranks.rank == 0:
                self.parts.add(key, part)
            if head or solver is not solvers[-1]:
                solver.advance(part)
        if head:
            self._solve_head(calibration, head)

    def _solve_head(self, calibration: Calibration, head: str) -> None:
        key = f"head-{self.manifest.layers[head].format.bits}"  # a size limit narrows it, and changes no block
        finished = self.parts.finished(key)
        part = finished if self.ranks.broadcast(finished is not None) else solve_head(calibration, head)
        if part and self.ranks.rank == 0:
            self.parts.add(key, part)

    def _finished_part(self, solver: BlockSolver, key: str) -> Part | None:
        if not solver.has_work:
            return Part()
        part = self.ranks.broadcast(self.parts.finished(key))
        if part:
            _log.info("Resumed %s from an interrupted run.", solver.block.name)
        return part

    def _store_the_rest(self) -> None:
        """Rounds to nearest what calibration did not cover, and copies what stays in float."""
        float_model = self.streams.float_model
        missing = [
            names
            for names in tensor_aliases(float_model.model)
            if names[0] in float_model.tensors and self.parts.tensors.keys().isdisjoint(names)
        ]
        owners = {encoding.weight_name(name): name for name, spec in self.manifest.layers.items() if not spec.tied_to}
        part = Part()
        for number, names in track(list(enumerate(missing)), "Rounding weights"):
            layer = next((owners[name] for name in names if name in owners), None)
            if layer is None:
                part.tensors[names[0]] = encoding.encode_float(float_model.read(names[0]))
            else:
                self._round_to_nearest(part, layer)
            if names is missing[-1] or sum(tensor.nbytes for tensor in part.tensors.values()) > _PART_BYTES:
                self.parts.add(f"rest-{number}", part)
                part = Part()

    def _round_to_nearest(self, part: Part, layer: str) -> None:
        float_model = self.streams.float_model
        spec = self.manifest.layers[layer]
        weight = float_model.read(encoding.weight_name(layer))
        solved = solving.nearest(weight_to_matrix(sublayer(float_model.model, layer), spec, weight), spec)
        solving.record(part, layer, spec, solved, weight if self.is_draft else None)


def uses_asymmetric_calibration(recipe: Recipe, manifest: Manifest) -> bool:
    """Aiming takes half as long again, and 8-bit weights leave it little to make up for."""
    return GPTQ in algorithms(recipe) and any(spec.format.bits < 8 for spec in manifest.layers.values())


def _why_no_sources(model: Layer, bound: BoundTable) -> str:
    table = bound.table
    if not blocks_of_table(model, bound):
        return f"the {table.name} table has its blocks at {table.blocks!r}, where the model has none"
    if not inputs_of(table):
        return f"the {table.name} table names no inputs"
    return f"no input in the {table.name} table has a source that the model has and that takes a scale"


def streams_fused(streams: Streams, manifest: Manifest) -> bool:
    """The fused stream sees nothing outside the blocks, so no layer there may need a static scale."""
    transformer = streams.transformer
    if transformer is None:
        return False
    if "static" in manifest.kv_cache.values():
        return True
    static = [name for name, spec in manifest.layers.items() if spec.activations == "static"]
    in_blocks = all(any(is_within(name, block) for block in transformer.block_names) for name in static)
    return in_blocks and streams.can_calibrate_fused()


def _needed(solvers: list[BlockSolver]) -> list[BlockSolver]:
    """The samples need go no further than the last block with work. A head's outputs would be huge."""
    inside = [solver for solver in solvers if solver.block.name != OUTSIDE]
    while inside and not inside[-1].has_work:
        inside.pop()
    return inside + [solver for solver in solvers if solver.block.name == OUTSIDE and solver.has_work]
