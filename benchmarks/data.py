"""Finds the data, splits it into a development set and a published set, and fetches the models."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from PIL import Image

from .processes import BenchmarkError

SETS = ("development", "published")
LARGEST_PAGE_PIXELS = 5e6
_OCR_FOLDERS = {"PP-OCRv6_small": "v6", "PP-OCRv6_tiny": "v6-tiny", "PP-OCRv5_mobile": "v5"}

_LABELS = Path(__file__).with_name("labels")

Item = TypeVar("Item")


def split_alternately(items: Sequence[Item], set_name: str) -> Sequence[Item]:
    """Deals the items out in turns, so that each set gets its share of a list that is sorted by source or class."""
    return items[SETS.index(set_name) :: 2]


def split_in_halves(items: Sequence[Item], set_name: str) -> Sequence[Item]:
    """Keeps neighbours together, as running text needs."""
    middle = len(items) // 2
    return (items[:middle], items[middle:])[SETS.index(set_name)]


def fetch_model(name: str, with_pooling: bool = False) -> Path:
    """Downloads a Hugging Face model's weights, config and tokenizer, unless they are cached."""
    from huggingface_hub import snapshot_download

    if with_pooling:
        snapshot_download(name, allow_patterns="1_Pooling/*")
    wanted = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))


class Sentence(NamedTuple):
    text: str
    label: int


class Question(NamedTuple):
    question: str
    context: str
    answers: list[str]


class TaggedWords(NamedTuple):
    tokens: list[str]
    ner_tags: list[str]


class Photo(NamedTuple):
    path: Path
    label: int


class Page(NamedTuple):
    path: Path
    lines: list[str]


@dataclass(frozen=True)
class Data:
    """One set of the data. What calibrates or trains is the same for both sets."""

    folder: Path | None
    ocr_folder: Path | None
    set_name: str

    def calibration_text(self) -> Path:
        return self._find("wikitext2-valid.txt")

    def training_sentences(self) -> Path:
        return self._find("sst2-train.tsv")

    def calibration_list(self) -> Path:
        return self._find("imagenet/calib.txt")

    def calibration_photos(self) -> list[Photo]:
        return _read_photos(self.calibration_list())

    def text(self) -> str:
        lines = self._find("wikitext2-test.txt").read_text("utf-8").splitlines(keepends=True)
        return "".join(split_in_halves(lines, self.set_name))

    def labelled_sentences(self) -> Sequence[Sentence]:
        return split_alternately(_read_sentences(self._find("sst2-dev.tsv")), self.set_name)

    def _labelled_paragraphs(self, name: str) -> Iterator[tuple[str, dict]]:
        """Yields this set's paragraphs of WikiText-2 that have model-made labels in a file of `labels/`."""
        lines = self._find("wikitext2-test.txt").read_text("utf-8").split("\n")
        own = split_in_halves(range(1, len(lines) + 1), self.set_name)
        for row in map(json.loads, (_LABELS / name).read_text("utf-8").splitlines()):
            if row["line"] in own:
                yield lines[row["line"] - 1].strip(), row

    def questions(self) -> list[Question]:
        rows = self._labelled_paragraphs("questions.jsonl")
        return [Question(row["question"], paragraph, row["answers"]) for paragraph, row in rows]

    def tagged_sentences(self) -> list[TaggedWords]:
        rows = self._labelled_paragraphs("entities.jsonl")
        return [
            _tag(text.split(), row["entities"]) for paragraph, row in rows for text in re.split(r"(?<= \.) ", paragraph)
        ]

    def labelled_pages(self) -> str:
        """Returns the rows of PaddleOCR's list file for this set's pages, with absolute paths."""
        names = {page.path.name for page in self.pages()}
        listing = self._find("pages/Label.txt")
        rows = listing.read_text("utf-8").splitlines(keepends=True)
        return "".join(f"{listing.parent}/{row}" for row in rows if Path(row.partition("\t")[0]).name in names)

    def plain_sentences(self) -> list[str]:
        """Returns training sentences of SST-2, which are new to any model but a classifier of that task."""
        sentences = split_alternately(_read_sentences(self.training_sentences()), self.set_name)
        return [sentence.text for sentence in sentences]

    def photos(self) -> Sequence[Photo]:
        return split_alternately(_read_photos(self._find("imagenet/eval.txt")), self.set_name)

    def pages(self) -> list[Page]:
        images = sorted(self._find("pages/images").iterdir())
        small_images = [path for path in images if _count_pixels(path) <= LARGEST_PAGE_PIXELS]
        pages = []
        for path in split_alternately(small_images, self.set_name):
            text = self._find(f"pages/text/{path.stem}.txt").read_text("utf-8")
            pages.append(Page(path, text.splitlines()))
        return pages

    def peer_calibration_pages(self) -> list[Path]:
        """Returns every other page of the other set. A peer calibrates on them, while ours gets no real page."""
        return [page.path for page in self.other_set().pages()[::2]]

    def other_set(self) -> "Data":
        (other,) = set(SETS) - {self.set_name}
        return replace(self, set_name=other)

    def ocr_models(self, name: str) -> Path:
        return _find(self.ocr_folder, _OCR_FOLDERS[name], "--ocr-models")

    def _find(self, name: str) -> Path:
        return _find(self.folder, name, "--data")


def _tag(words: list[str], entities: dict[str, str]) -> TaggedWords:
    """Tags each occurrence of each entity's name, the longest names first."""
    tags = ["O"] * len(words)
    for name in sorted(entities, key=len, reverse=True):
        parts = name.split()
        for start in range(len(words)):
            end = start + len(parts)
            if words[start:end] == parts and set(tags[start:end]) == {"O"}:
                tags[start:end] = [f"{'I' if index else 'B'}-{entities[name]}" for index in range(len(parts))]
    return TaggedWords(words, tags)


def _find(folder: Path | None, name: str, option: str) -> Path:
    if folder is None or not (folder / name).exists():
        raise BenchmarkError(f"{option} must name a folder that holds {name}; see docs/benchmarks.md")
    return (folder / name).resolve()


def _read_sentences(table: Path) -> list[Sentence]:
    rows = [line.split("\t") for line in table.read_text("utf-8").splitlines()[1:]]
    return [Sentence(text, int(label)) for text, label in rows]


def _read_photos(listing: Path) -> list[Photo]:
    rows = [line.split() for line in listing.read_text("utf-8").splitlines()]
    return [Photo(listing.parent / name, int(label)) for name, label in rows]


def _count_pixels(path: Path) -> int:
    with Image.open(path) as image:
        return image.width * image.height
