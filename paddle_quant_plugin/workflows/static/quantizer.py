"""What the two ways to quantize a static model have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from ...graphs.files import GraphFiles
from ...graphs.sessions import LoadedGraph
from ...manifest import GraphLayer


class Ranking(NamedTuple):
    """The layers from the least worth quantizing to the most. The first `harmful` ones are plainly not worth it."""

    layers: list[str]
    harmful: int = 0


class GraphQuantizer(ABC):
    """A solved graph, of which any `layers` can be written in integers. `is_much_faster` is by a count of its work."""

    layers: dict[str, GraphLayer]
    float_layers: dict[str, str]
    errors: dict[str, float]
    notes: list[str]
    is_much_faster = False
    selects = True  # the shapes of its outputs may follow the values

    def promoted_form(self, name: str) -> GraphLayer | None:
        """How a promoted layer is stored, unless in float."""
        return None

    @abstractmethod
    def ranking(self) -> Ranking: ...

    @abstractmethod
    def write(self, folder: Path, names: Collection[str]) -> GraphFiles: ...

    @abstractmethod
    def runtime(self, names: Collection[str]) -> LoadedGraph: ...

    def _ranked_by_error(self, worth: Mapping[str, float]) -> Ranking:
        """Without data, a layer's own error stands for its harm."""
        return Ranking(sorted(self.layers, key=lambda name: -self.errors[name] / worth[name] ** 0.5))
