"""Quantizes a dynamic-graph (eager) model in parts: its blocks, its head, and then all that calibration does not reach.

A stream holds all samples' activations between two transformer blocks. The fused stream computes the blocks on our
kernels, and the host stream on the model's own layers. In asymmetric calibration, each layer is solved to match the
float model's outputs, and so makes up for the errors before it.
"""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from ... import plugins
from ...algorithms.gptq import GPTQ
from ...architectures.tables import table_inputs
from ...calibration.block_layout import find_table_blocks
from ...calibration.block_solver import BlockSolver, SolveContext
from ...calibration.fused_stream import FusedStream
from ...calibration.moments import Moments
from ...calibration.ranges import measure_convolution_grids, static_convolutions
from ...calibration.solved_tensors import (
    SolvedPart,
    SolvedPartStore,
    SolvedWeight,
    solve_layers,
    solve_without_data,
)
from ...calibration.stream import OUTSIDE, Stream
from ...checkpoints import encoding
from ...checkpoints.lazy_tensors import QuantizedState
from ...datasets.samples import TokenSample
from ...kernels.memory import release_unused
from ...manifest import Manifest
from ...nn.convolution import weight_to_matrix
from ...nn.surgery import is_within, sublayer, tensor_aliases
from ...numerics.schemes import LayerSpec
from ...numerics.weight import Grid, QuantizedWeight
from ...recipe import Recipe, algorithms, run_key
from ...runtime.progress import track
from ...runtime.ranks import Ranks
from .adapter import Adapter
from .streams import StreamFactory
from .text_runner import CALIBRATION_TOKENS

_log = logging.getLogger(__name__)
_FEW_DISTINCT_TOKENS = 16
_PART_BYTES = 16 << 20
_HEAD_CHUNK_WEIGHTS = 1 << 22

# These options change what is read, checked or chosen afterwards. They change no finished block.
_EVALUATION_OPTIONS = ("eval_samples", "eval_seqlen", "label_column")
_NOT_IN_RESUME_KEY = (*_EVALUATION_OPTIONS, "encoding", "max_drop", "max_size", "memory_budget")


def uses_asymmetric_calibration(recipe: Recipe, manifest: Manifest) -> bool:
    """Returns whether the model gets asymmetric calibration, which GPTQ takes for any coarsely rounded layer.

    With 8-bit weights and dynamic activation scales, the lower error is not worth 50% more time.
    """
    layers = manifest.layers.values()
    return GPTQ in algorithms(recipe) and any(spec.format.bits < 8 or spec.activations == "static" for spec in layers)


@dataclass
class ModelSolver:
    """Computes every tensor of the quantized model, and adds the layers' errors and any notes to the `manifest`.

    Attributes:
        folder: Where finished parts are kept for a resumed run. Without a folder they stay in memory.
        gradients: The moments of the gradients at some layers' outputs, for two-sided GPTQ.
        keeps_float_copies: Some layers may yet get more bits, to meet the user's limit on loss or size.
        finds_sensitivities: The layers are ranked for that by their effects on their blocks' outputs.
        is_draft: It only serves to rank the layers, and so has no asymmetric calibration and no extra data.
    """

    streams: StreamFactory
    recipe: Recipe
    manifest: Manifest
    samples: Sequence
    ranks: Ranks
    scratch: Path
    folder: Path | None
    gradients: Mapping[str, Moments]
    keeps_float_copies: bool = False
    finds_sensitivities: bool = False
    is_draft: bool = False

    def __post_init__(self) -> None:
        self._notes_before = list(self.manifest.notes)

    def solve(self) -> SolvedPartStore:
        """Solves the model as planned. Every rank calls this, and only the first gets all the tensors."""
        resume_key = self._resume_key()
        self.ranks.require_same(resume_key)
        return self._solve_all_parts(resume_key)

    @property
    def needs_second_solve(self) -> bool:
        """Returns whether new formats take a new solve, since each layer makes up for the errors of those before it."""
        return self.keeps_float_copies and uses_asymmetric_calibration(self.recipe, self.manifest)

    def solve_again(self, promoted: Manifest | None) -> QuantizedState | None:
        """Solves the model again in new formats. Only the first rank is given those, and None once it is done."""
        chosen = self.ranks.broadcast(promoted)
        if chosen is None:
            return None
        manifest = chosen.model_copy(update={"notes": list(self._notes_before), "errors": {}})
        key = self._resume_key(manifest.layers)
        folder = self.folder and self.folder / f"final-{key}"
        final = ModelSolver(
            self.streams, self.recipe, manifest, self.samples, self.ranks, self.scratch, folder, self.gradients
        )
        return QuantizedState(manifest, final._solve_all_parts(key).tensors)

    def _resume_key(self, formats: object = None) -> str:
        """Returns a key that is equal for two runs only if their finished blocks are interchangeable."""
        manifest = self.manifest
        adapter = self.streams.adapter
        facts = [
            self.is_draft,
            self.keeps_float_copies,
            manifest.source["fingerprint"],
            manifest.calibration,
            adapter.settings(),
            formats,
            sorted(self.gradients),
        ]
        if self.samples and not self._uses_fused_stream():
            # In the host stream the head is a block too, and `max_size` lowers the head's bits.
            facts += [adapter.tables(), manifest.layers]
        return run_key(self.recipe, facts, _NOT_IN_RESUME_KEY)

    def _uses_fused_stream(self) -> bool:
        """Returns whether to calibrate on the fused stream, which cannot measure a static scale outside the blocks."""
        transformer = self.streams.transformer
        if transformer is None:
            return False
        if "static" in self.manifest.kv_cache.values():
            return True
        static = [name for name, spec in self.manifest.layers.items() if spec.activations == "static"]
        in_blocks = all(any(is_within(name, block) for block in transformer.block_names) for name in static)
        return in_blocks and self.streams.can_calibrate_fused()

    def _solve_all_parts(self, resume_key: str) -> SolvedPartStore:
        store = SolvedPartStore(self.folder, resume_key)
        samples = self.samples
        if samples and isinstance(samples[0], TokenSample):
            samples = sorted(samples, key=lambda sample: sample.key)  # the solution must not depend on their order
            self._note_few_tokens(samples)
            if self.is_draft and self.needs_second_solve:
                samples = samples[:: max(1, sum(len(sample.ids) for sample in samples) // CALIBRATION_TOKENS)]
        if samples:
            with contextlib.closing(self._open_stream(samples)) as stream:
                self._solve_blocks(stream, store)
        if self.ranks.rank:
            return store
        if static_convolutions(self.manifest):
            batches = [batch.forward for batch in self.streams.runner.batches(samples)]
            observer = plugins.lookup("observers", self.recipe.observer)
            store.add("grids", measure_convolution_grids(self.streams.float_model, self.manifest, batches, observer))
        release_unused()
        self._store_uncalibrated(store)
        release_unused()
        self.manifest.errors = store.errors
        self.manifest.notes += store.notes
        return store

    def _note_few_tokens(self, samples: Sequence[TokenSample]) -> None:
        distinct = len(np.unique(np.concatenate([sample.ids for sample in samples])))
        if distinct < _FEW_DISTINCT_TOKENS:
            self.manifest.notes.append(
                f"The calibration data has only {distinct} distinct token(s), so expect no gain over round-to-nearest."
            )

    def _open_stream(self, samples: Sequence) -> Stream:
        share = slice(self.ranks.rank, None, self.ranks.size)
        if self._uses_fused_stream():
            return self.streams.open_fused_stream(samples[share], self.scratch)
        stream = self.streams.open_host_stream(samples, self.scratch, share)
        self.manifest.notes += stream.layout.notes
        searches = " and ".join(algorithm.name for algorithm in algorithms(self.recipe) if algorithm.rescale)
        if searches and not any(input.producer for block in stream.blocks for input in block.inputs):
            reason = _why_no_producers(self.streams.adapter)
            self.manifest.notes.append(f"The scale search of {searches} was skipped, because {reason}.")
        return stream

    def _solve_blocks(self, stream: Stream, store: SolvedPartStore) -> None:
        """Solves or resumes each block in turn, and then the head."""
        context = SolveContext(
            self.streams.float_model,
            self.recipe,
            self.manifest,
            self.ranks,
            len(self.samples),
            self.gradients,
            keeps_float_copies=self.keeps_float_copies,
            finds_sensitivities=self.finds_sensitivities,
        )
        streams = [stream, stream.successor] if stream.successor else [stream]
        all_solvers = [BlockSolver(context, each, block) for each in streams for block in each.blocks]
        head = self._find_head(stream)
        solvers = all_solvers if head else _drop_trailing_idle_blocks(all_solvers)
        is_asymmetric = uses_asymmetric_calibration(self.recipe, self.manifest) and not self.is_draft
        asymmetric = [index for index, solver in enumerate(solvers) if is_asymmetric and solver.supports_asymmetric]
        for index, solver in track(list(enumerate(solvers)), "Quantizing blocks"):
            name = f"block-{all_solvers.index(solver)}"
            part = self.ranks.broadcast(store.resume(name)) if solver.has_work else SolvedPart()
            if part and solver.has_work:
                _log.info("Resumed %s from an interrupted run.", solver.block.name)
            if asymmetric and index <= asymmetric[-1]:  # float activations are needed up to the last asymmetric block
                solver.advance_float(part is None and index in asymmetric)
            part = part or solver.solve(index in asymmetric)
            if solver.has_work and self.ranks.rank == 0:
                store.add(name, part)
            if head or solver is not solvers[-1]:
                solver.advance(part)
        if head:
            name = f"head-{self.manifest.layers[head].format.bits}"  # `max_size` may change only the head's bits
            resumed = store.resume(name)
            part = resumed if self.ranks.broadcast(resumed is not None) else self._solve_head(stream, head)
            if part and self.ranks.rank == 0:
                store.add(name, part)

    def _find_head(self, stream: Stream) -> str | None:
        """Returns the name of the layer that owns the head's weight, if the head needs a solve of its own.

        In a host stream the head is solved as one of the blocks.
        """
        is_fused_decoder = isinstance(stream, FusedStream) and stream.transformer.table.causal
        if not (is_fused_decoder and uses_asymmetric_calibration(self.recipe, self.manifest)):
            return None
        return next((spec.tied_to or name for name, spec in self.manifest.layers.items() if spec.kind == "head"), None)

    def _solve_head(self, stream: Stream, name: str) -> SolvedPart | None:
        """Solves a language model's head, and with it a tied embedding. Returns None except on the first rank.

        The final hidden states span mostly a few directions, so GPTQ removes most of the error of rounding to nearest.
        """
        spec = self.manifest.layers[name]
        moments = Moments(name, spec.inputs)
        for states in cast(FusedStream, stream).final_states():
            moments.add(states)
        moments.finish(self.ranks)
        if self.ranks.rank:
            return None
        part = SolvedPart()
        self._add_layer(part, name, partial(_solve_in_chunks, moments))
        return part

    def _add_layer(self, part: SolvedPart, name: str, solve: Callable[[np.ndarray, LayerSpec], SolvedWeight]) -> None:
        """Reads a layer's float weight, solves it as a matrix, and adds it to `part`."""
        float_model = self.streams.float_model
        spec = self.manifest.layers[name]
        weight = float_model.read(encoding.weight_name(name))
        solved = solve(weight_to_matrix(sublayer(float_model.model, name), spec, weight), spec)
        part.add_layer(name, spec, solved, weight if self.keeps_float_copies else None)

    def _store_uncalibrated(self, store: SolvedPartStore) -> None:
        """Rounds to nearest what calibration did not cover, and copies what stays in float."""
        float_model = self.streams.float_model
        missing = [
            names
            for names in tensor_aliases(float_model.model)
            if names[0] in float_model.tensors and store.tensors.keys().isdisjoint(names)
        ]
        owners = {encoding.weight_name(name): name for name, spec in self.manifest.layers.items() if not spec.tied_to}
        part = SolvedPart()
        for index, names in track(list(enumerate(missing)), "Rounding weights"):
            layer = next((owners[name] for name in names if name in owners), None)
            if layer is None:
                part.tensors[names[0]] = encoding.encode_float(float_model.read(names[0]))
            else:
                self._add_layer(part, layer, solve_without_data)
            if names is missing[-1] or sum(tensor.nbytes for tensor in part.tensors.values()) > _PART_BYTES:
                store.add(f"rest-{index}", part)
                part = SolvedPart()


def _solve_in_chunks(moments: Moments, matrix: np.ndarray, spec: LayerSpec) -> SolvedWeight:
    """Runs GPTQ on a wide matrix a few columns at a time, which bounds its temporaries."""
    width = max(1, _HEAD_CHUNK_WEIGHTS // spec.inputs)
    chunks = (np.ascontiguousarray(matrix[:, start : start + width]) for start in range(0, spec.outputs, width))
    solved = [solve_layers([GPTQ], {moments.name: chunk}, spec, moments)[moments.name] for chunk in chunks]
    weights = [each.weight for each in solved]
    grid = Grid(np.hstack([each.grid.scales for each in weights]), np.hstack([each.grid.zeros for each in weights]))
    weight = QuantizedWeight(np.hstack([each.codes for each in weights]), grid, spec.format)
    return SolvedWeight(weight, float(np.mean([each.error for each in solved])), solved[0].notes)


def _why_no_producers(adapter: Adapter) -> str:
    """Explains why no linear layer has a preceding layer into which AWQ's or SmoothQuant's scales could be folded."""
    tables = adapter.tables()
    if not tables:
        return adapter.why_no_table()
    table = tables[-1].table
    if not find_table_blocks(adapter.model, tables[-1]):
        return f"the {table.name} table has its blocks at {table.blocks!r}, where the model has none"
    if not table_inputs(table):
        return f"the {table.name} table names no inputs"
    return f"no input in the {table.name} table has a source that the model has and that takes a scale"


def _drop_trailing_idle_blocks(solvers: list[BlockSolver]) -> list[BlockSolver]:
    """Leaves out the blocks after the last block with something to solve, since a head's outputs would be huge."""
    inside = [solver for solver in solvers if solver.block.name != OUTSIDE]
    while inside and not inside[-1].has_work:
        inside.pop()
    return inside + [solver for solver in solvers if solver.block.name == OUTSIDE and solver.has_work]
