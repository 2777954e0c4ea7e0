"""Streams a data set from the Hugging Face hub, through `datasets`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import QuantizationError
from .records import Row

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:.*)?")
_EVALUATION_SPLITS = ("validation", "dev", "test")
_MAX_CAUSE_LENGTH = 200


class _Dataset(NamedTuple):
    repository: str
    subset: str | None = None
    revision: str | None = None


# The short names that lmdeploy users know.
_SHORT_NAMES = {
    "wikitext2": _Dataset("Salesforce/wikitext", "wikitext-2-raw-v1"),
    "c4": _Dataset("allenai/c4", "en"),
    # Its main branch holds a script, and `datasets` runs none. The hub keeps a Parquet copy on this one.
    "ptb": _Dataset("ptb-text-only/ptb_text_only", revision="refs/convert/parquet"),
    "pileval": _Dataset("mit-han-lab/pile-val-backup"),
}


def is_dataset_name(name: str) -> bool:
    """Returns whether a name has the form NAME[:SUBSET[:SPLIT]]."""
    return _NAME.fullmatch(name) is not None


def read_hub_dataset(name: str, held_out: bool) -> Iterator[Row]:
    """Yields a data set's rows. If `name` gives no split, `held_out` prefers an evaluation split to `train`."""
    # Importing PaddleNLP replaces `datasets.load_dataset` with one that looks for scripts of its own.
    from datasets.load import load_dataset

    repository, _, rest = name.partition(":")
    subset, _, split = rest.partition(":")
    dataset = _SHORT_NAMES.get(repository, _Dataset(repository))
    preferred = _EVALUATION_SPLITS if held_out else ("train",)
    try:
        splits = load_dataset(dataset.repository, subset or dataset.subset, revision=dataset.revision, streaming=True)
        split = split or next(each for each in (*preferred, *splits) if each in splits)
        if split not in splits:
            raise ValueError(f"its splits are {', '.join(splits)}")
        for number, value in enumerate(splits[split], 1):
            yield Row(f"{name}, row {number}", value)
    except Exception as error:  # from the network, the hub or the dataset's own format
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
        raise QuantizationError(
            f"{name} is no file, and no dataset that loads ({cause}). Give a path, or NAME[:SUBSET[:SPLIT]]."
        ) from None
