"""XXH3-128 digests of files and data. They detect damage, but not tampering: anyone can compute a new digest."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import xxhash

from ..result_files import MANIFEST_NAME, REPORT_FILES

_CHUNK_BYTES = 1 << 18  # small enough to stay in the CPU's cache between reading and hashing
_MEANING_KEYS = ("layers", "kv_cache", "settings")  # the other keys only tell how the model was made


def _add_file(digest: xxhash.xxh3_128, path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)


def checksum(path: Path) -> str:
    """Returns a file's digest, as `xxhsum -H2` prints it."""
    digest = xxhash.xxh3_128()
    _add_file(digest, path)
    return digest.hexdigest()


def fingerprint(paths: Iterable[Path]) -> str:
    """Returns one digest of the files' contents, in this order."""
    digest = xxhash.xxh3_128()
    for path in paths:
        _add_file(digest, path)
        digest.update(b"\0")
    return digest.hexdigest()


def manifest_checksum(document: Mapping[str, object]) -> str:
    """Returns a digest of those entries of quantization.json that say how to interpret the weights."""
    return digest_json({key: document[key] for key in _MEANING_KEYS if key in document})


def folder_checksums(folder: Path) -> dict[str, str]:
    """Returns the checksum of each file in a quantized folder, except the manifest and the reports.

    Those are left out so that two runs that give the same model also give the same checksums.
    """
    names = sorted([*(path.name for path in folder.iterdir() if path.is_file()), *nested_files(folder)])
    return {name: checksum(folder / name) for name in names if name not in (MANIFEST_NAME, *REPORT_FILES)}


def nested_files(folder: Path) -> list[str]:
    """Returns the files in the direct subfolders of a quantized folder.

    It skips a subfolder that has its own manifest, as each model of a pipeline does.
    """
    paths = [path for path in folder.glob("*/*") if path.is_file() and not path.with_name(MANIFEST_NAME).exists()]
    return [path.relative_to(folder).as_posix() for path in paths]


def digest_json(values: object) -> str:
    """Digests JSON values. Any other object counts by its `repr`."""
    return xxhash.xxh3_128(json.dumps(values, sort_keys=True, default=repr).encode()).hexdigest()


def digest_arrays(*arrays: np.ndarray) -> str:
    return xxhash.xxh3_128(b"".join(str(array.shape).encode() + array.tobytes() for array in arrays)).hexdigest()
