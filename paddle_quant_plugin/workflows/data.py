"""Splits a run's data into samples for calibration and for evaluation."""

import contextlib
import enum
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from ..errors import QuantizationError
from ..evaluation.report import Caveat
from ..evaluation.tasks import ENOUGH_ANSWERS
from ..recipe import Recipe, has_loss_limit
from ..result_files import YOUR_DATA

OVERLAP_NOTE = "evaluation samples also calibrated the model, so the figures may flatter it. Evaluate on other data."
MAX_GRAPH_SAMPLES = 2000  # that a static graph is evaluated on by default
_HOLD_OUT_EVERY = 4  # where samples must be set aside, at least every fourth is


class Keyed(Protocol):
    """What every kind of sample has."""

    @property
    def key(self) -> Hashable:
        """Returns a value that is equal for samples with the same content."""

    @property
    def where(self) -> str:
        """Returns the sample's position in the user's data, for messages."""


Sample = TypeVar("Sample", bound=Keyed)


class Purpose(enum.Enum):
    """What a set of samples is used for."""

    CALIBRATION = "calibration"
    EVALUATION = "evaluation"


@dataclass
class DataSplits(Generic[Sample]):
    """The samples of a run, and what the report says about them.

    Attributes:
        source: The name of the evaluation data.
        name_template: Says how that data was used, with a slot for its name.
        is_noise: The evaluation samples are random, because there was no data.
        is_built_in: The evaluation data comes with this package.
        doubts: Why the user's own data is unfit to evaluate on.
        private_notes: The notes that name the user's files, and so are not stored with the quantized model.
    """

    calibration: list[Sample] = field(default_factory=list)
    evaluation: list[Sample] = field(default_factory=list)
    source: str = ""
    name_template: str = "{}"
    is_noise: bool = False
    is_built_in: bool = False
    doubts: list[Caveat] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    private_notes: list[str] = field(default_factory=list)

    @property
    def evaluation_name(self) -> str:
        return self.name_template.format(self.source)

    @property
    def redacted_name(self) -> str | None:
        """Returns `evaluation_name` without the path, or None unless the data is the user's."""
        return None if self.is_noise or self.is_built_in else self.name_template.format(YOUR_DATA)


class SampleReader(ABC, Generic[Sample]):
    """Turns a recipe's data into the samples of one model.

    Attributes:
        default_counts: How many samples to take unless the recipe says. Without an entry, `take` decides.
        name_template: How the report speaks of the evaluation data, with a slot for its name.
        holds_out: Without evaluation data, a share of the calibration data is held out for evaluation.
        enough_samples: How many are held out, if the data has them to spare.
        noise_name: What the report calls the samples that `noise` makes.
    """

    default_counts: Mapping[Purpose, int] = {}
    name_template = "{}"
    holds_out = True
    enough_samples = ENOUGH_ANSWERS
    noise_name = "random input (no data was given)"

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.notes: list[str] = []
        self.private_notes: list[str] = []

    @abstractmethod
    def calibrates(self) -> bool:
        """Returns whether the run has a use for calibration data."""

    def data(self, purpose: Purpose) -> object:
        """Returns the data to read for a purpose, or None."""
        return self.recipe.eval if purpose is Purpose.EVALUATION else self.recipe.calib

    def is_built_in(self, purpose: Purpose) -> bool:
        """Returns whether it reads data that comes with this package."""
        return False

    def name(self, purpose: Purpose) -> str:
        """Returns what messages and the report call a purpose's data."""
        return data_name(self.data(purpose))

    @abstractmethod
    def read(self, purpose: Purpose, count: int | None) -> Generator[Sample, None, None]:
        """Lazily yields at least `count` samples, if there are as many."""

    def take(self, samples: Iterator[Sample], purpose: Purpose, count: int | None) -> list[Sample]:
        """Takes from `samples` as many as one purpose needs."""
        return list(itertools.islice(samples, count))

    def take_spare(self, samples: Iterator[Sample]) -> list[Sample]:
        """Takes what calibration has left over, if it is enough to evaluate on in place of built-in data."""
        return []

    def seen_in(self, samples: Sequence[Sample]) -> Callable[[Sample], bool]:
        """Returns a function that tells whether a sample shares content with any of these."""
        keys = {sample.key for sample in samples}
        return lambda sample: sample.key in keys

    def counts(self, purpose: Purpose) -> list[int]:
        """Returns each `count` that `read` may be given: without and, for calibration, with the held-out samples."""
        asked = self.recipe.eval_samples if purpose is Purpose.EVALUATION else self.recipe.calib_samples
        count = asked or self.default_counts[purpose]
        return [count] if purpose is Purpose.EVALUATION else [count, self.count_with_held_out(count)]

    def count_with_held_out(self, count: int) -> int:
        """Returns how many samples to read so that `count` remain once some are held out."""
        return count + max(self.enough_samples, count // (_HOLD_OUT_EVERY - 1))

    def identity(self, purpose: Purpose) -> list[object]:
        """Returns values for a cache's key, equal only if the data would give the same samples, whatever its path."""
        raise NotImplementedError

    def doubts(self, evaluation: Sequence[Sample]) -> list[Caveat]:
        """Returns why an evaluation on these samples would be weak, however many they are."""
        return []

    def noise(self) -> list[Sample]:
        """Returns random samples to check a model that came without data, or none if its inputs are unknown."""
        return []


def data_name(data: object) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the data given"


def choose_data(reader: SampleReader[Sample], verify: bool, calibrate: bool = True) -> DataSplits[Sample]:
    """Reads and splits a run's samples. With a limit on the loss, evaluation samples are kept out of calibration.

    Evaluation samples are read only if there is such a limit, or if `verify` is set.
    """
    data: DataSplits[Sample] = DataSplits(notes=reader.notes, private_notes=reader.private_notes)
    evaluates = verify or has_loss_limit(reader.recipe)
    if evaluates and reader.data(Purpose.EVALUATION) is not None:
        data.evaluation = read_samples(reader, Purpose.EVALUATION, reader.recipe.eval_samples)
        data.source = reader.name(Purpose.EVALUATION)
        data.name_template = reader.name_template
        data.is_built_in = reader.is_built_in(Purpose.EVALUATION)
        data.doubts = reader.doubts(data.evaluation)
    if calibrate and reader.calibrates():
        _add_calibration(reader, data, holds_out=evaluates and reader.holds_out and not data.evaluation)
    if verify and not data.evaluation:
        data.evaluation = reader.noise()
        data.source = reader.noise_name
        data.is_noise = True
    return data


def read_samples(reader: SampleReader[Sample], purpose: Purpose, count: int | None) -> list[Sample]:
    count = count or reader.default_counts.get(purpose)
    with contextlib.closing(reader.read(purpose, count)) as samples:
        return _require_samples(reader.take(samples, purpose, count), reader, purpose)


def _require_samples(samples: list[Sample], reader: SampleReader[Sample], purpose: Purpose) -> list[Sample]:
    if not samples:
        raise QuantizationError(
            f"There is no usable sample in {reader.name(purpose)} for {purpose.value}. Check that it is not empty."
        )
    return samples


def _add_calibration(reader: SampleReader[Sample], data: DataSplits[Sample], holds_out: bool) -> None:
    """Fills in the calibration samples of `data`. If `holds_out` is set, some go to evaluation instead."""
    count = reader.recipe.calib_samples or reader.default_counts.get(Purpose.CALIBRATION)
    to_read = reader.count_with_held_out(count) if holds_out and count else count
    reserved = data.evaluation if has_loss_limit(reader.recipe) else []

    with contextlib.closing(reader.read(Purpose.CALIBRATION, to_read)) as everything:
        unseen = itertools.filterfalse(reader.seen_in(reserved), everything)
        samples = reader.take(unseen, Purpose.CALIBRATION, to_read)
        if not reserved:
            _require_samples(samples, reader, Purpose.CALIBRATION)
        held_out = []
        if data.is_built_in and not reader.is_built_in(Purpose.CALIBRATION):
            held_out = reader.take_spare(itertools.filterfalse(reader.seen_in(samples), unseen))

    if holds_out:
        samples, held_out = _set_aside(samples, _count_held_out(len(samples), count or 0, reader.enough_samples))
    if holds_out or held_out:
        data.evaluation = held_out or samples
        data.source = reader.name(Purpose.CALIBRATION)
        data.name_template = "{}, held out" if held_out else "{}, which also calibrated it"
        data.is_built_in = reader.is_built_in(Purpose.CALIBRATION)
        data.doubts = reader.doubts(data.evaluation)
        if reader.recipe.max_drop is not None:
            reserved = data.evaluation
    else:
        _note_overlap(reader, data, samples)
    data.calibration = keep_apart(reader, samples, reserved)


def keep_apart(reader: SampleReader[Sample], samples: list[Sample], evaluation: list[Sample]) -> list[Sample]:
    """Returns the calibration samples that share no content with the evaluation, and refuses to return none."""
    unseen = list(itertools.filterfalse(reader.seen_in(evaluation), samples))
    if not unseen:
        raise QuantizationError(
            "The calibration data holds nothing but the evaluation data, and a limit on the loss needs them apart. "
            "Give two different sets."
        )
    return unseen


def _count_held_out(available: int, wanted: int, enough: int) -> int:
    """Returns `enough` samples for a sound evaluation, unless calibration would then be too short of those `wanted`."""
    can_spare = available - enough >= min(enough, wanted / 2)
    return max(available // _HOLD_OUT_EVERY, enough if can_spare else available - wanted)


def _note_overlap(reader: SampleReader[Sample], data: DataSplits[Sample], calibration: list[Sample]) -> None:
    """Notes if many evaluation samples also calibrate. A few repeats are in most data sets, and change no figure."""
    count = sum(map(reader.seen_in(calibration), data.evaluation))
    if count > len(data.evaluation) / _HOLD_OUT_EVERY:
        data.notes.append(f"{count} of the {len(data.evaluation)} {OVERLAP_NOTE}")


def _set_aside(samples: list[Sample], count: int) -> tuple[list[Sample], list[Sample]]:
    """Returns the samples that are kept, and `count` others that are set aside at regular intervals."""
    aside = {number * len(samples) // count - 1 for number in range(1, count + 1)}
    kept = [sample for index, sample in enumerate(samples) if index not in aside]
    return kept, [samples[index] for index in sorted(aside)]
