"""Weight-only quantization of a Paddle program."""

import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ...algorithms.error import relative_error
from ...engines.paddle_inference import load_program
from ...graphs.files import STEM, GraphFiles
from ...graphs.program import OPERATORS
from ...graphs.sessions import LoadedGraph
from ...graphs.storage import open_program, save_program
from ...graphs.weight_only import round_weight, weights_of
from ...manifest import GraphLayer
from ...recipe import Recipe
from ..patterns import select
from .graph import FloatGraph
from .quantizer import GraphQuantizer, Ranking


@dataclass(frozen=True)
class WeightOptions:
    """How weights are rounded and stored.

    Attributes:
        operators: Those whose weights are rounded.
        clipped_share: The share of each tensor's largest weights to clip.
        as_floats: Stores the rounded values, and not their codes.
        stem: The name of the program's files.
    """

    bits: int
    operators: Collection[str] = OPERATORS
    per_channel: bool = True
    clipped_share: float = 0.0
    as_floats: bool = False
    stem: str = STEM


class WeightQuantizer(GraphQuantizer):
    def __init__(self, graph: FloatGraph, recipe: Recipe, options: WeightOptions) -> None:
        self._graph = graph
        self._options = options
        program = open_program(graph.files)
        uses, self.float_layers = weights_of(program, options.operators)
        self.float_layers |= select({name: (name, use.kind) for name, use in uses.items()}, recipe)
        self.layers = {}
        self.errors = {}
        self.notes = []
        self._rounded = {}
        for name, use in uses.items():
            if name in self.float_layers:
                continue
            exact = program.parameters[name]
            axis = use.axis if options.per_channel else None
            self._rounded[name] = round_weight(name, exact, options.bits, axis, options.clipped_share)
            self.layers[name] = GraphLayer(operator=use.kind, bits=options.bits)
            self.errors[name] = relative_error(exact, self._rounded[name].values(), None)

    def ranking(self) -> Ranking:
        return self._ranked_by_error({name: rounded.codes.size for name, rounded in self._rounded.items()})

    def write(self, folder: Path, names: Collection[str]) -> GraphFiles:
        program = open_program(self._graph.files)
        for name in sorted(names):
            rounded = self._rounded[name]
            if self._options.as_floats:
                program.parameters[name] = rounded.values()
            else:
                program.store_integers(name, rounded.codes, rounded.scales)
        return save_program(program, folder, self._options.stem)

    def runtime(self, names: Collection[str]) -> LoadedGraph:
        with tempfile.TemporaryDirectory(dir=self._graph.scratch) as folder:
            return load_program(self.write(Path(folder), names))
