"""Weight-only quantization of a Paddle program."""

import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np

from ...algorithms.error import relative_error
from ...checkpoints.manifest import GraphLayer
from ...graphs.files import GraphFiles
from ...graphs.runtimes import Runtime, paddle_runtime
from ...graphs.storage import open_program, save_program
from ...graphs.weight_only import round_weight, weights_of
from ...recipe import Recipe
from ..patterns import select
from .attempts import Quantizer


class WeightQuantizer(Quantizer):
    def __init__(self, files: GraphFiles, recipe: Recipe, bits: int, scratch: Path) -> None:
        self._files, self._scratch, program = files, scratch, open_program(files)
        uses, self.float_layers = weights_of(program)
        self.float_layers |= select({name: (name, use.kind) for name, use in uses.items()}, recipe)
        uses = {name: use for name, use in uses.items() if name not in self.float_layers}
        exact = program.parameters
        self._rounded = {name: round_weight(name, exact[name], bits, use.axis) for name, use in uses.items()}
        self.layers = {name: GraphLayer(operator=use.kind, bits=bits) for name, use in uses.items()}
        self.errors = {name: relative_error(exact[name], each.values(), None) for name, each in self._rounded.items()}
        self.notes = []

    def ranking(self) -> tuple[list[str], int]:
        return sorted(self.layers, key=lambda name: -self.errors[name] / np.sqrt(self._rounded[name].codes.size)), 0

    def write(self, folder: Path, names: Collection[str]) -> GraphFiles:
        program = open_program(self._files)
        for name in sorted(names):
            program.store_integers(name, self._rounded[name].codes, self._rounded[name].scales)
        return save_program(program, folder)

    def runtime(self, names: Collection[str]) -> Runtime:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            return paddle_runtime(self.write(Path(folder), names))
