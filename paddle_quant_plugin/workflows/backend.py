"""What the one sequence asks of each kind of model. Dynamic models, static ones and pipelines each implement it."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic

from ..evaluation.fidelity import Comparison, Reference
from ..evaluation.pages import PageView, page_example
from ..evaluation.report import Example, LayerReport, Report, Runtime, Size, Speed
from ..evaluation.tasks import Answer
from ..manifest import BaseManifest, CalibrationFacts
from ..recipe import Recipe
from ..runtime.checksums import digest_of
from ..runtime.ranks import Ranks
from .data import DataSplits, Keyed, Purpose, Sample, SampleReader

_log = logging.getLogger(__name__)

Promoted = dict[str, str] | list[str]


class Invocation(ABC):
    """How a run was asked for, and so how to spell the next one."""

    @abstractmethod
    def to_quantize(self, options: Mapping[str, Any], changes: Mapping[str, Any]) -> str:
        """The same model again. `options` are the last run's, as its report has them."""

    @abstractmethod
    def to_check(self, report: Report) -> str:
        """The result, on data that the user has yet to name."""


@dataclass(frozen=True)
class Job:
    """The choices that shape a run, and not its result.

    Attributes:
        log: Gives the command and then our messages, with nothing of the user's data in either.
        given: The recipe's options that the user chose. The others are defaults.
        announce: Tells of a long step, where no progress is shown.
        invocation: Without one, the report suggests no next command.
    """

    work_dir: Path
    overwrite: bool = False
    verify: bool = True
    device: str = "auto"
    log: Callable[[], str] = str
    given: Collection[str] = ()
    announce: Callable[[str], None] = _log.info
    invocation: Invocation | None = None
    ranks: Ranks = field(default_factory=Ranks)


@dataclass(frozen=True)
class Workspace:
    """The hidden folders of a run.

    Attributes:
        target: Where `output` will lie once it is published.
        resume: It outlives an interruption.
        scratch: It is on the work-dir's disk.
    """

    job: Job
    target: Path
    output: Path
    resume: Path
    scratch: Path


class NotComparable(Exception):
    """The two models cannot be compared on these samples. The message says so, for the report."""


class Solution(ABC):
    """A solved model, not yet written."""

    @abstractmethod
    def write(self, folder: Path) -> None:
        """Everything but the report."""


class Promotable(Solution, Generic[Sample]):
    """A solution whose layers can be promoted to more bits or to float, the most harmful first.

    Attributes:
        counts: From the fewest promotions that make sense to the most that are allowed.
        tolerance: The distance from float, in percent, that is searched for even without a budget.
        tries_none_first: The solution may stay as it is, which spares it the work of finding its `counts`.
    """

    counts: range
    tolerance: float | None = None
    tries_none_first = False

    @abstractmethod
    def promote(self, count: int) -> Promoted:
        """Makes the first `count` promotions, and undoes any others. Returns them as the report gives them."""

    def settle(self) -> None:
        """Its promotions are final. It may now be solved again for them."""

    @abstractmethod
    def trial(self) -> Callable[[Sample], Answer]:
        """The model as it stands."""

    @abstractmethod
    def reference(self, samples: Sequence[Sample]) -> Reference[Sample]:
        """What trials are compared with."""


@dataclass
class Timing:
    """`examples` replace those of the comparison, if timing produced better ones."""

    speed: Speed
    notes: list[str] = field(default_factory=list)
    examples: list[Example] | None = None


class ReloadedModel(ABC, Generic[Sample]):
    """A written result, opened as its users will open it. Every figure of the report comes from it."""

    @abstractmethod
    def facts(self) -> Report:
        """What the files say, without loading the model."""

    @abstractmethod
    def load(self) -> Runtime | None:
        """Comes before `answer` and `time`. Returns how the model runs, unless its engine says that."""

    @abstractmethod
    def answer(self, sample: Sample) -> Answer: ...

    def time(self, samples: Sequence[Sample]) -> Timing:
        """Times it against the float model. This is the last use of the result, which may free its model."""
        raise NotImplementedError

    def in_words(self, comparisons: Sequence[Comparison[Sample]]) -> list[Example]:
        return [_example(each.sample.where, each.exact, each.rounded) for each in comparisons]


def _example(where: str, exact: object, rounded: object) -> Example:
    if isinstance(exact, PageView) and isinstance(rounded, PageView):
        return page_example(where, exact, rounded)
    return Example(input=where, float=str(exact), quantized=str(rounded))


class Backend(ABC, Generic[Sample]):
    """One float model, opened for one recipe. The methods come in the order in which the sequence calls them."""

    recipe: Recipe
    writes_files = True

    @abstractmethod
    def source_files(self) -> Iterable[Path]:
        """No result may be written among these."""

    @abstractmethod
    def output_names(self) -> Iterable[str]:
        """The files that the result will have, besides weights, manifest and report."""

    def owns_its_folder(self) -> bool:
        """Whether the folder around those files is the model's, and not just where they lie."""
        return True

    def files_left_out(self) -> list[str]:
        """The names of what lies in the source's folder, and goes into no result."""
        return []

    def spare(self, names: Collection[str]) -> None:
        """The work-dir has the user's own files of these names, so the result does without any that it can."""

    @abstractmethod
    def plan(self) -> None:
        """Refuses what cannot be done, before the long work."""

    @abstractmethod
    def reader(self, result_folder: Path | None = None) -> SampleReader[Sample]:
        """To check an existing result, it reads data as that result does."""

    def select_inputs(self, inputs: list[Sample], purpose: Purpose) -> list[Sample]:
        """Returns the samples to use, of the inputs that reached this model in a pipeline."""
        return inputs

    @abstractmethod
    def solve(self, data: DataSplits[Sample], workspace: Workspace) -> Solution: ...

    def assist(self, data: DataSplits[Sample], job: Job) -> None:
        """What every rank but the first does in place of `solve`."""

    def store(self, solution: Solution, workspace: Workspace) -> ReloadedModel[Sample]:
        solution.write(workspace.output)
        return self.reload(workspace.output)

    @abstractmethod
    def reload(self, folder: Path) -> ReloadedModel[Sample]: ...

    @abstractmethod
    def reference(self, samples: Sequence[Sample], scratch: Path | None) -> Reference[Sample]:
        """May raise NotComparable."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Digests the float model, so that a result knows its source."""

    def source_identity(self) -> object:
        """Returns JSON values that change with any of the source's files, wherever those lie, for the cache's key."""
        return self.fingerprint()

    def annotate(self, report: Report) -> None:
        """Adds what the result's files do not say."""

    def path_to_load(self, workspace: Workspace) -> Path:
        """As the report names it."""
        return workspace.target


class StoredModel(ABC):
    """A model that a host has found, float or quantized."""

    name: str

    def own_recipe(self) -> Recipe | None:
        """The one that its files ask for."""
        return None

    @abstractmethod
    def open(self, recipe: Recipe, scratch: Path) -> Backend:
        """As a float model. `scratch` is an empty folder that lasts as long as the backend."""

    @abstractmethod
    def manifest_path(self) -> Path:
        """Refuses a model that is none of our results."""

    @abstractmethod
    def inspect(self) -> Report: ...


def facts_of(manifest: BaseManifest, size: Size, kinds: Mapping[str, str], bits: Mapping[str, int]) -> Report:
    """`kinds` describes each quantized layer in words."""
    notes = list(manifest.notes)
    if kinds and (size.ratio or 0) >= 1:
        notes.append("The result is no smaller than its source.")
    return Report(
        source=manifest.source.get("name"),
        recipe=manifest.recipe,
        calibration=dict(manifest.calibration) if manifest.calibration else None,
        layers=Counter(kinds.values()),
        per_layer={name: LayerReport(bits=count, error=manifest.errors.get(name)) for name, count in bits.items()},
        float_layers=manifest.float_layers,
        size=size,
        notes=notes,
    )


def describe_calibration(samples: Sequence[Keyed], settings: object = None) -> CalibrationFacts | None:
    if not samples:
        return None
    return {"samples": len(samples), "fingerprint": digest_of([[sample.key for sample in samples], settings])}
