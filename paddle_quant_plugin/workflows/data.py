"""Chooses the samples that calibrate a model, those that steer a search, and those that judge the result."""

import contextlib
import enum
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from ..errors import QuantizationError
from ..evaluation.report import Doubt
from ..recipe import Recipe
from ..result_files import YOUR_DATA

OVERLAP_NOTE = "evaluation samples also calibrated the model, so the figures may flatter it. Evaluate on other data."
_EVERY = 4  # where samples must be set aside, every fourth is


class Keyed(Protocol):
    @property
    def key(self) -> Hashable:
        """Equal for samples with the same content."""

    @property
    def where(self) -> str:
        """Its place in the user's data."""


Sample = TypeVar("Sample", bound=Keyed)


class Purpose(enum.Enum):
    CALIBRATION = "calibration"
    SEARCH = "search"
    EVALUATION = "evaluation"


@dataclass
class DataSplits(Generic[Sample]):
    """`source` names the evaluation data, and the two flags say if that is not the user's own.

    `wording` has a slot for that name, and says how the data was used. `doubts` say why the user's own is unfit to
    judge by. `private_notes` name the user's files.
    """

    calibration: list[Sample] = field(default_factory=list)
    search: list[Sample] = field(default_factory=list)
    evaluation: list[Sample] = field(default_factory=list)
    source: str = ""
    wording: str = "{}"
    is_noise: bool = False
    is_built_in: bool = False
    doubts: list[Doubt] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    private_notes: list[str] = field(default_factory=list)

    @property
    def judged_on(self) -> str:
        return self.wording.format(self.source)

    @property
    def stored_name(self) -> str | None:
        """`judged_on` without the path. None unless the data is the user's."""
        return None if self.is_noise or self.is_built_in else self.wording.format(YOUR_DATA)


class SampleReader(ABC, Generic[Sample]):
    """Turns a recipe's data into the samples of one model.

    Attributes:
        usual_counts: How many samples to take unless the recipe says. Without an entry, `take` decides.
        wording: How the report speaks of the evaluation data, with a slot for its name.
        holds_out: Without evaluation data, a share of the calibration data judges the result.
        searches_apart: A search gets samples of its own, and not the calibration's.
        noise_name: What the report calls the samples that `noise` makes.
    """

    usual_counts: Mapping[Purpose, int] = {}
    wording = "{}"
    holds_out = True
    searches_apart = True
    noise_name = "random input (no data was given)"

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.notes: list[str] = []
        self.private_notes: list[str] = []

    @abstractmethod
    def calibrates(self) -> bool:
        """Whether the run has a use for calibration data."""

    def data(self, purpose: Purpose) -> object:
        """What to read, or None."""
        return self.recipe.eval if purpose is Purpose.EVALUATION else self.recipe.calib

    def is_built_in(self, purpose: Purpose) -> bool:
        """Whether it reads data that comes with this package."""
        return False

    def name(self, purpose: Purpose) -> str:
        return data_name(self.data(purpose))

    @abstractmethod
    def read(self, purpose: Purpose, count: int | None) -> Generator[Sample, None, None]:
        """At least `count` samples if there are as many. It reads no further than it is asked to."""

    def take(self, samples: Iterator[Sample], purpose: Purpose, count: int | None) -> list[Sample]:
        return list(itertools.islice(samples, count))

    def seen_in(self, samples: Sequence[Sample]) -> Callable[[Sample], bool]:
        """Tells whether another sample shares content with any of these."""
        keys = {sample.key for sample in samples}
        return lambda sample: sample.key in keys

    def counts(self, purpose: Purpose) -> list[int]:
        """Returns how many samples may be asked for: without and with those that are held out."""
        asked = self.recipe.eval_samples if purpose is Purpose.EVALUATION else self.recipe.calib_samples
        count = asked or self.usual_counts[purpose]
        return [count] if purpose is Purpose.EVALUATION else [count, _with_held_out(count)]

    def identity(self, purpose: Purpose) -> list[object]:
        """Returns values that are equal only if the data would give the same samples, wherever it lies."""
        raise NotImplementedError

    def doubts(self, evaluation: Sequence[Sample]) -> list[Doubt]:
        """Why a check on these samples would prove little, however many they are."""
        return []

    def noise(self) -> list[Sample]:
        """For checking a model that came without data. There is none if its inputs are unknown."""
        return []


def data_name(data: object) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the data given"


def choose_data(reader: SampleReader[Sample], verify: bool, calibrate: bool = True) -> DataSplits[Sample]:
    """With `max_drop`, nothing that judges the result also shapes it."""
    data: DataSplits[Sample] = DataSplits(notes=reader.notes, private_notes=reader.private_notes)
    judges = verify or reader.recipe.max_drop is not None
    if judges and reader.data(Purpose.EVALUATION) is not None:
        data.evaluation = read_samples(reader, Purpose.EVALUATION, reader.recipe.eval_samples)
        data.source = reader.name(Purpose.EVALUATION)
        data.wording = reader.wording
        data.is_built_in = reader.is_built_in(Purpose.EVALUATION)
        data.doubts = reader.doubts(data.evaluation)
    if calibrate and reader.calibrates():
        _add_calibration(reader, data, holds_out=judges and reader.holds_out and not data.evaluation)
    if verify and not data.evaluation:
        data.evaluation = reader.noise()
        data.source = reader.noise_name
        data.is_noise = True
    return data


def read_samples(reader: SampleReader[Sample], purpose: Purpose, count: int | None) -> list[Sample]:
    count = count or reader.usual_counts.get(purpose)
    with contextlib.closing(reader.read(purpose, count)) as samples:
        return _required(reader.take(samples, purpose, count), reader, purpose)


def _required(samples: list[Sample], reader: SampleReader[Sample], purpose: Purpose) -> list[Sample]:
    if not samples:
        raise QuantizationError(
            f"There is no usable sample in {reader.name(purpose)} for {purpose.value}. Check that it is not empty."
        )
    return samples


def _with_held_out(count: int) -> int:
    return count + count // (_EVERY - 1)


def _add_calibration(reader: SampleReader[Sample], data: DataSplits[Sample], holds_out: bool) -> None:
    has_max_drop = reader.recipe.max_drop is not None
    count = reader.recipe.calib_samples or reader.usual_counts.get(Purpose.CALIBRATION)
    if holds_out and count:
        count = _with_held_out(count)
    judging = data.evaluation if has_max_drop else []

    with contextlib.closing(reader.read(Purpose.CALIBRATION, count)) as everything:
        unseen = itertools.filterfalse(reader.seen_in(judging), everything)
        samples = reader.take(unseen, Purpose.CALIBRATION, count)
        if not judging:
            _required(samples, reader, Purpose.CALIBRATION)
        if has_max_drop and reader.searches_apart:
            data.search = reader.take(unseen, Purpose.SEARCH, reader.usual_counts.get(Purpose.SEARCH))

    if holds_out:
        samples = _hold_out(reader, data, samples)
    else:
        _note_overlap(reader, data, samples)
    if not samples:
        raise QuantizationError(
            "The calibration data holds nothing but the evaluation data, and --max-drop needs them apart. "
            "Give two different sets."
        )
    data.calibration = samples
    if not reader.searches_apart:
        data.search = samples
    elif has_max_drop and len(data.search) < max(1, min(_EVERY, len(samples) // _EVERY)):
        data.calibration, borrowed = _set_aside(samples)
        data.search = [*data.search, *borrowed] or samples  # there may be too few to set any aside


def _hold_out(reader: SampleReader[Sample], data: DataSplits[Sample], samples: list[Sample]) -> list[Sample]:
    """Returns the samples that are left to calibrate on."""
    kept, held_out = _set_aside(samples)
    data.evaluation = held_out or samples
    data.source = reader.name(Purpose.CALIBRATION)
    data.wording = "{}, held out" if held_out else "{}, which also calibrated it"
    data.is_built_in = reader.is_built_in(Purpose.CALIBRATION)
    if reader.recipe.max_drop is None:
        return kept
    return list(itertools.filterfalse(reader.seen_in(data.evaluation), kept))


def _note_overlap(reader: SampleReader[Sample], data: DataSplits[Sample], calibration: list[Sample]) -> None:
    """A few repeated rows are in most data sets, and change no figure."""
    count = sum(map(reader.seen_in(calibration), data.evaluation))
    if count > len(data.evaluation) / _EVERY:
        data.notes.append(f"{count} of the {len(data.evaluation)} {OVERLAP_NOTE}")


def _set_aside(samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    kept = [sample for number, sample in enumerate(samples, 1) if number % _EVERY]
    return kept, samples[_EVERY - 1 :: _EVERY]
