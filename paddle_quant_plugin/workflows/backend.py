"""The interfaces through which `sequence.py` quantizes any kind of model: dynamic-graph, static-graph or pipeline.

To solve is to choose the weights' integers and scales. The result is the quantized model's folder. To promote a layer
is to give it more bits, or to leave it in float, so as to meet the budget: the user's limit on loss or size. An answer
is a model's output for one sample, in the form that its task's metric compares.
"""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, NamedTuple

from ..evaluation.fidelity import Comparison, Reference
from ..evaluation.pages import PageView, page_example
from ..evaluation.report import Example, LayerReport, Report, Runtime, Size, Speed
from ..evaluation.tasks import Answer, Task
from ..manifest import BaseManifest, CalibrationFacts
from ..recipe import Recipe
from ..runtime.checksums import digest_json
from ..runtime.ranks import Ranks
from .advice import Invocation
from .data import DataSplits, Keyed, Purpose, Sample, SampleReader

_log = logging.getLogger(__name__)

Promoted = dict[str, str] | list[str]  # the promoted layers' names, perhaps each with its new precision


@dataclass(frozen=True)
class Job:
    """The settings of a quantization run that do not change the quantized model. Those that do are the `Recipe`.

    Attributes:
        verify: Whether to compare the result with the float model, and to time both.
        log: Returns the run's log: the command and then our messages, with nothing of the user's data in either.
        given: The recipe's options that the user chose. The others are defaults.
        announce: Reports a long step, where no progress is shown.
        invocation: How the run was asked for. Without it, the report suggests no next command.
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
        target: The final location, to which `output` is moved once the run has succeeded.
        output: The folder in which the result is written.
        resume: The folder of finished work, from which an interrupted run resumes.
        scratch: A folder for temporary files, on the work-dir's disk.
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
        """Writes all of the result's files but the report."""


class Step(NamedTuple):
    """A number of promotions, with the squared `error` that it should leave, and its `cost` in size or time."""

    error: float
    cost: float


class Promotable(Solution, Generic[Sample]):
    """A solution whose layers can be promoted to more bits or to float, in the order of a ranking by output error.

    Attributes:
        is_checked_by_default: Even without a budget, layers are promoted for a serious loss on the calibration data.
        is_strict: They are then promoted for any loss that is not negligible.
    """

    is_checked_by_default = False
    is_strict = False

    @property
    @abstractmethod
    def steps(self) -> Sequence[Step]:
        """Ranks the layers, and returns the steps from the plain model to the most promotions that are allowed."""

    @abstractmethod
    def promote(self, step: int) -> Promoted:
        """Makes the promotions of one of the `steps`, and undoes any others. Returns the layers, for the report."""

    @abstractmethod
    def describe(self) -> tuple[dict[str, int], int]:
        """Returns how many layers have each width, and the bytes of the weights, with the current promotions."""

    @abstractmethod
    def trial(self) -> Callable[[Sample], Answer]:
        """Returns a function that runs the model, with its current promotions, on a sample."""

    @abstractmethod
    def reference(self, samples: Sequence[Sample]) -> Reference[Sample]:
        """Returns the float model's answers, which trials are compared with."""


@dataclass
class Timing:
    """The measured speed, with notes on it. Any `examples` replace the report's examples from the evaluation."""

    speed: Speed
    notes: list[str] = field(default_factory=list)
    examples: list[Example] | None = None


class ReloadedModel(ABC, Generic[Sample]):
    """A written result, opened as its users will open it. Every figure of the report comes from it."""

    @abstractmethod
    def facts(self) -> Report:
        """Returns the part of the report that the files give, without loading the model."""

    @abstractmethod
    def load(self) -> Runtime | None:
        """Loads the model for `answer` and `time`.

        Returns the kernels and the code path that run it, or None if the report needs no such entry, as for a
        static-graph model.
        """

    @abstractmethod
    def answer(self, sample: Sample) -> Answer:
        """Runs the loaded model on a sample."""

    def time(self, samples: Sequence[Sample]) -> Timing:
        """Times the result against the float model. No other method is called afterwards, so it may free the model."""
        raise NotImplementedError

    def stages_beside(self, task: Task) -> Mapping[str, Report]:
        """Returns the reports of those models of a pipeline whose results the whole's `task` does not measure."""
        return {}

    def make_examples(self, comparisons: Sequence[Comparison[Sample]]) -> list[Example]:
        """Turns a few compared answers into the report's examples."""
        return [_make_example(each.sample.where, each.reference, each.quantized) for each in comparisons]


def _make_example(where: str, reference: object, quantized: object) -> Example:
    if isinstance(reference, PageView) and isinstance(quantized, PageView):
        return page_example(where, reference, quantized)
    return Example(input=where, float=str(reference), quantized=str(quantized))


class Backend(ABC, Generic[Sample]):
    """The steps that quantize one float model by one recipe. The methods are in the order in which they are called."""

    recipe: Recipe
    writes_files = True

    @abstractmethod
    def source_files(self) -> Iterable[Path]:
        """Returns the float model's files, among which no result may be written."""

    @abstractmethod
    def output_names(self) -> Iterable[str]:
        """Returns the names of the result's files, besides weights, manifest and report."""

    def owns_its_folder(self) -> bool:
        """Returns whether the folder of the source files belongs to the model, and does not merely contain them."""
        return True

    def files_left_out(self) -> list[str]:
        """Returns the names of the files in the source's folder that are not copied into the result."""
        return []

    def avoid_files(self, names: Collection[str]) -> None:
        """Leaves any optional file with one of these names out of the result, so that no user's file is replaced."""

    @abstractmethod
    def plan(self) -> None:
        """Chooses each layer's format, and refuses what cannot be done before the long work starts."""

    @abstractmethod
    def reader(self, result_folder: Path | None = None) -> SampleReader[Sample]:
        """Returns the reader of this model's data. Given `result_folder`, any tokenizer comes from that folder."""

    def select_inputs(self, inputs: list[Sample], purpose: Purpose) -> list[Sample]:
        """Chooses the samples to use from the inputs that reached this model in a pipeline."""
        return inputs

    @abstractmethod
    def solve(self, data: DataSplits[Sample], workspace: Workspace) -> Solution:
        """Chooses the integers and scales of all planned layers."""

    def solve_on_other_rank(self, data: DataSplits[Sample], job: Job) -> None:
        """Takes part in `solve` on a distributed rank other than the first. Such a rank writes no result."""

    def store(self, solution: Solution, workspace: Workspace) -> ReloadedModel[Sample]:
        """Writes the solution, and opens it again."""
        solution.write(workspace.output)
        return self.reload(workspace.output)

    @abstractmethod
    def reload(self, folder: Path) -> ReloadedModel[Sample]:
        """Opens a written result for evaluation."""

    def reopen(self, folder: Path, data: DataSplits[Sample]) -> ReloadedModel[Sample]:
        """Opens the result of an earlier run, to evaluate it on `data`."""
        return self.reload(folder)

    @abstractmethod
    def reference(self, samples: Sequence[Sample], scratch: Path | None) -> Reference[Sample]:
        """Returns the float model's answers to the samples, or raises NotComparable."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Returns a digest of the float model, by which a result records what it was made from."""

    def source_identity(self) -> object:
        """Returns JSON values for the cache's key, which depend on the source files' content, not their location."""
        return self.fingerprint()

    def annotate(self, report: Report) -> None:
        """Adds to the report what the result's files do not say."""

    def path_to_load(self, workspace: Workspace) -> Path:
        """Returns the path from which the report tells the user to load the result."""
        return workspace.target


class StoredModel(ABC):
    """A float or quantized model on disk, as found by its host: the library that it belongs to, such as PaddleNLP."""

    name: str

    def own_recipe(self) -> Recipe | None:
        """Returns the recipe that the model's files ask for, if any."""
        return None

    @abstractmethod
    def open(self, recipe: Recipe, scratch: Path) -> Backend:
        """Opens it as a float model. `scratch` is an empty folder that lasts as long as the backend."""

    @abstractmethod
    def manifest_path(self) -> Path:
        """Returns the path of its manifest, and refuses a model that we did not quantize."""

    def inspect(self) -> Report:
        """Verifies a quantized model's files, and describes it for the `inspect` command."""
        raise NotImplementedError

    def time_alone(self, recipe: Recipe) -> Speed:
        """Times a quantized model without its float model, on the recipe's evaluation data or on our own."""
        raise NotImplementedError

    def open_source(self, float_model: str | None, recipe: Recipe, scratch: Path) -> Backend | None:
        """Opens what a quantized model was made from, unless its manifest's `source` is the way to find that."""
        return None


def report_from_manifest(
    manifest: BaseManifest, size: Size, kinds: Mapping[str, str], bits: Mapping[str, int]
) -> Report:
    """Returns the part of a report that a manifest gives. `kinds` describes each quantized layer's format."""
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
    """Returns the manifest's record of the calibration samples, or None if there are none."""
    if not samples:
        return None
    return {"samples": len(samples), "fingerprint": digest_json([[sample.key for sample in samples], settings])}
