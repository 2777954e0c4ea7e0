"""A dynamic model's files, as a host has found them."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from paddle.nn import Layer

from ...errors import QuantizationError
from ...evaluation.report import LayerReport, Report, Size
from ...nn.state import state_of
from ...recipe import Recipe
from ..backend import Backend, StoredModel
from ..hosts import Location, find_model
from .origin import Origin


@dataclass(frozen=True)
class Request:
    """For the verb `generate`. A `temperature` of 0 is greedy, and `chat` uses the model's chat template.

    The `prompts` are the turns of one conversation. Each is taken once the one before it has been answered.
    """

    prompts: Iterable[str]
    system: str | None
    max_new_tokens: int
    temperature: float
    top_p: float | None
    chat: bool
    seed: int


@dataclass
class Generated:
    text: str
    tokens: list[int]


class Checkpoint(StoredModel, Origin):
    @abstractmethod
    def load(self) -> Layer:
        """As a quantized model, on the CPU."""

    @abstractmethod
    def at(self, folder: Path) -> "Checkpoint":
        """Another folder of the same host."""

    @abstractmethod
    def generate(self, request: Request, write: Callable[[str], object]) -> Iterator[Generated]:
        """Runs it on the current device. `write` gets the text of each answer as it comes."""

    def is_in_training(self) -> bool:
        """Whether it was saved from a model that `prepare_qat` returned."""
        return False

    def open(self, recipe: Recipe, scratch: Path) -> Backend:
        from .backend import DynamicBackend  # a process that only loads a result needs no solver

        return DynamicBackend(self, recipe, scratch)

    def inspect(self) -> Report:
        from .result import dynamic_facts, runtime_of

        model = self.load()
        manifest = state_of(model).manifest
        report = dynamic_facts(manifest, Size(bytes=self.weight_bytes))
        for name, entry in manifest.model_dump(mode="json")["layers"].items():
            if not entry["rotated"]:
                del entry["rotated"]
            report.per_layer[name] = LayerReport(**entry, **report.per_layer[name].model_dump())
        report.format_version = manifest.format_version
        report.runtime = runtime_of(model)
        return report


def find_checkpoint(location: Location, refusal: str = ".") -> Checkpoint:
    """For the verbs that take no static model. `refusal` ends the message for one."""
    stored = find_model(location)
    if not isinstance(stored, Checkpoint):
        raise QuantizationError(f"{location.model} is a static model{refusal}")
    return stored
