"""A solved static-graph model, and weight-only quantization of a Paddle program.

A solved model can be tried and written with any number of its layers promoted, which means left in float or given more
bits.
"""

import functools
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...algorithms.problem import relative_error
from ...engines.engine import NATIVE, PADDLE_INFERENCE, Engine, load_graph
from ...errors import QuantizationError
from ...evaluation.fidelity import Reference
from ...evaluation.report import count_widths
from ...evaluation.tasks import Answer
from ...graphs.files import STEM, ConversionError, GraphFiles
from ...graphs.program import OPERATORS, WeightUse
from ...graphs.sessions import LoadedGraph
from ...graphs.storage import open_program, save_program
from ...manifest import BaseManifest, GraphLayer, GraphManifest
from ...numerics.weight import quantize_symmetric
from ...recipe import Recipe, find_excluded_layers
from ...runtime.model_folders import copy_files
from ..backend import Promotable, Step
from .graph import FloatGraph, SourceOutputs
from .samples import GraphRunner, GraphSample

PROMOTED_TO_FLOAT = "quantizing it moves the output too far"
_FLOAT_COST = 4  # how many times the size and time of the plain result a graph takes in float


class LayerRanking(NamedTuple):
    """The layers in the order in which to promote them. The first `harmful` layers are plainly not worth quantizing.

    A layer's `harm` is the squared error that it causes, and its `worth` what quantizing it saves.
    """

    layers: list[str]
    harm: Mapping[str, float]
    worth: Mapping[str, float]
    harmful: int = 0


class GraphQuantizer(ABC):
    """A solved graph, which can be written with any of its `layers` in integers and the others promoted.

    Attributes:
        float_layers: The reason for each weight that stays in float.
        errors: The relative error of each layer's weight.
        stored: The integer codes and scales of the weights that are stored as integers, for a float kernel.
        promoted_bits: The bits of a promoted layer's weight, unless it goes to float.
        makes_discrete_choices: The shapes of the graph's outputs may depend on their values, as after NMS.
    """

    engine: Engine = PADDLE_INFERENCE
    promoted_bits: int | None = None
    makes_discrete_choices = True

    def __init__(self) -> None:
        self.layers: dict[str, GraphLayer] = {}
        self.float_layers: dict[str, str] = {}
        self.errors: dict[str, float] = {}
        self.notes: list[str] = []
        self.stored: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    @abstractmethod
    def rank_layers(self) -> LayerRanking:
        """Orders the layers for promotion, by their error against the time or size that quantizing them saves."""

    @abstractmethod
    def write(self, folder: Path, names: Collection[str]) -> GraphFiles:
        """Writes the graph with the named layers quantized, and the others promoted."""

    @abstractmethod
    def load(self, names: Collection[str]) -> LoadedGraph:
        """Loads the graph that `write` would write."""

    def _store(
        self, name: str, layer: GraphLayer, weight: np.ndarray, axis: int | None, clipped_share: float = 0.0
    ) -> None:
        """Rounds a weight to nearest, with a scale for each index along `axis`, or one for all if that is None.

        The `clipped_share` of the values that are largest in magnitude is clipped first.
        """
        if not np.isfinite(weight).all():
            raise QuantizationError(f"The tensor {name} holds NaN or infinity. Export a checkpoint from before that.")
        limit = np.quantile(np.abs(weight), 1 - clipped_share, method="inverted_cdf") if clipped_share else 0
        clipped = weight.clip(-limit, limit) if limit > 0 else weight  # or a sparse weight would lose all its values
        codes, scales = quantize_symmetric(clipped, layer.bits, axis)
        self.stored[name] = codes, scales
        self.layers[name] = layer
        self.errors[name] = relative_error(weight, codes * scales, None)

    def _rank_by_error(self, worth: Mapping[str, float]) -> LayerRanking:
        """Ranks the layers without data, by their weights' errors against `worth`: what quantizing each one saves."""
        harm = {name: self.errors[name] ** 2 for name in self.layers}
        return LayerRanking(sorted(harm, key=lambda name: -harm[name] / worth[name]), harm, worth)


@dataclass(frozen=True)
class WeightOptions:
    """How the weights of a Paddle program are quantized and stored.

    Attributes:
        operators: The kinds of operator whose weights are quantized.
        clipped_share: The share of each tensor's largest weights to clip.
        as_floats: Stores the dequantized values, and not their integer codes.
        stem: The name of the program's files.
    """

    bits: int
    operators: Collection[str] = OPERATORS
    per_channel: bool = True
    clipped_share: float = 0.0
    as_floats: bool = False
    stem: str = STEM


class ProgramWeightQuantizer(GraphQuantizer):
    """Weight-only quantization of a Paddle program."""

    def __init__(self, graph: FloatGraph, recipe: Recipe, options: WeightOptions) -> None:
        super().__init__()
        self._graph = graph
        self._options = options
        program = open_program(graph.files)
        uses: dict[str, WeightUse] = {}  # the first of each weight
        for use in program.weight_uses():
            if use.kind in options.operators:
                uses.setdefault(use.parameter, use)
        for name, tensor in program.parameters.items():
            if tensor.ndim < 2 or tensor.size == 0:
                uses.pop(name, None)
            elif name not in uses:
                self.float_layers[name] = "no chosen operator reads it as its weight"
            elif tensor.dtype != np.float32:
                del uses[name]
                self.float_layers[name] = f"it is {tensor.dtype}, not float32"
        self.float_layers |= find_excluded_layers({name: (name, use.kind) for name, use in uses.items()}, recipe)
        for name, use in uses.items():
            if name not in self.float_layers:
                layer = GraphLayer(operator=use.kind, bits=options.bits)
                axis = use.axis if options.per_channel else None
                self._store(name, layer, program.parameters[name], axis, options.clipped_share)

    def rank_layers(self) -> LayerRanking:
        return self._rank_by_error({name: codes.size for name, (codes, _) in self.stored.items()})

    def write(self, folder: Path, names: Collection[str]) -> GraphFiles:
        program = open_program(self._graph.files)
        for name in sorted(names):
            codes, scales = self.stored[name]
            if self._options.as_floats:
                program.parameters[name] = codes * scales
            else:
                program.store_integers(name, codes, scales)
        return save_program(program, folder, self._options.stem)

    def load(self, names: Collection[str]) -> LoadedGraph:
        with tempfile.TemporaryDirectory(dir=self._graph.scratch) as folder:
            return load_graph(self.write(Path(folder), names))


@dataclass
class StaticSolution(Promotable[GraphSample]):
    """A solved static-graph model and its promotions. At least one layer always stays quantized.

    Attributes:
        record: The manifest's account of how the model was made.
        companions: The config and other files that are copied beside the graph.
        is_stage: Whether the model is part of a pipeline.
        scratch: A folder in which a candidate is written, to learn its size.
        source: The float model's outputs, against which the written graph is checked.
    """

    quantizer: GraphQuantizer
    runner: GraphRunner
    record: BaseManifest
    companions: Mapping[str, Path]
    is_stage: bool
    source: SourceOutputs | None
    scratch: Path

    is_checked_by_default = True

    def __post_init__(self) -> None:
        self._promoted: list[str] = []
        self.is_strict = self.is_stage  # the errors of a pipeline's models compound
        # Static ranges lose more on inputs unlike the samples, so harmful layers never get them.
        self._tries_none_first = self.quantizer.engine is NATIVE or not self.record.calibration

    @functools.cached_property
    def _ranking(self) -> LayerRanking:
        return self.quantizer.rank_layers()

    @functools.cached_property
    def _counts(self) -> list[int]:
        """Returns how many layers each step promotes."""
        return [0] * self._tries_none_first + list(range(self._ranking.harmful, len(self._ranking.layers)))

    @functools.cached_property
    def steps(self) -> list[Step]:
        layers, harm, worth, _ = self._ranking
        all_worth = sum(worth.values())
        return [
            Step(
                error=sum(harm[name] for name in layers[count:]),
                cost=1 + (_FLOAT_COST - 1) * sum(worth[name] for name in layers[:count]) / all_worth,
            )
            for count in self._counts
        ]

    def promote(self, step: int) -> list[str]:
        self._promoted = [] if step == 0 and self._tries_none_first else self._ranking.layers[: self._counts[step]]
        return self._promoted

    def describe(self) -> tuple[dict[str, int], int]:
        quantizer = self.quantizer
        bits = [quantizer.layers[name].bits for name in self._quantized_layers()]
        bits += [quantizer.promoted_bits] * len(self._promoted) if quantizer.promoted_bits else []
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            size = quantizer.write(Path(folder), self._quantized_layers()).weight_bytes
        return count_widths(bits, len(quantizer.layers) - len(bits)), size

    def _quantized_layers(self) -> list[str]:
        return [name for name in self.quantizer.layers if name not in self._promoted]

    def trial(self) -> Callable[[GraphSample], Answer]:
        return functools.partial(self.runner.answer, self.quantizer.load(self._quantized_layers()))

    def reference(self, samples: Sequence[GraphSample]) -> Reference[GraphSample]:
        """Returns the answers of the graph with every layer promoted, which runs on the same engine as a trial."""
        return Reference(samples, functools.partial(self.runner.answer, self.quantizer.load(())))

    def write(self, folder: Path) -> None:
        """Writes the graph, checks that it runs on the inputs that its source does, and writes the manifest."""
        quantizer = self.quantizer
        files = quantizer.write(folder, self._quantized_layers())
        fault = self.source and self.source.find_mismatch(
            quantizer.engine.load(files), quantizer.makes_discrete_choices, is_float=False
        )
        if fault:
            raise ConversionError(f"{self.record.source['name']} is quantized wrongly: {fault}", "Try another scheme.")
        copy_files(self.companions, folder)

        manifest = GraphManifest(
            **self.record.model_dump(),
            engine=quantizer.engine.name,
            native=quantizer.engine is NATIVE,
            layers=quantizer.layers,
            fingerprint=files.fingerprint(),
        )
        manifest.float_layers = dict(quantizer.float_layers)
        manifest.errors = {name: float(f"{quantizer.errors[name]:.4g}") for name in self._quantized_layers()}
        manifest.notes += quantizer.notes
        for name in self._promoted:
            if bits := quantizer.promoted_bits:
                manifest.layers[name] = GraphLayer(operator=quantizer.layers[name].operator, bits=bits)
            else:
                del manifest.layers[name]
                manifest.float_layers[name] = PROMOTED_TO_FLOAT
        manifest.write(folder)
