"""Inputs for any graph: an .npz file, whose arrays have one row for each sample."""

import math
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ..errors import QuantizationError

MOST_BYTES = 4 << 30
_NUMBER_KINDS = "biuf"  # booleans, signed and unsigned integers, floats
_HEADER_READERS = {
    (1, 0): npy.read_array_header_1_0,
    (2, 0): npy.read_array_header_2_0,
    (3, 0): npy.read_array_header_2_0,  # it differs only in the names of structured types
}
# NumPy parses a header as Python source, and zipfile has an error for each way that an archive can be damaged.
_DAMAGE = (OSError, ValueError, EOFError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)


def read_arrays(path: Path, count: int) -> dict[str, np.ndarray]:
    """The first `count` rows of each array, by its name. A lone .npy file will do too."""
    try:
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return {path.stem: _first_rows(file, path.name, count)}
        arrays = {}
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                with archive.open(name) as member:
                    arrays[name.removesuffix(".npy")] = _first_rows(member, name, count)
        return arrays
    except _DAMAGE as error:
        raise QuantizationError(f"Cannot read {path}: {error}. Save the inputs with numpy.savez.") from None


def _first_rows(file: IO[bytes], name: str, count: int) -> np.ndarray:
    """`numpy.load` would read all rows, for it cannot map the members of an archive into memory."""
    version = npy.read_magic(file)
    if version not in _HEADER_READERS:
        raise ValueError(f"{name} has the unknown format version {version}")
    shape, is_column_major, dtype = _HEADER_READERS[version](file)
    if dtype.kind not in _NUMBER_KINDS or min(shape, default=0) < 0:
        raise ValueError(f"{name} is no array of numbers with a row for each sample")
    if shape and not is_column_major:  # or else the first rows are spread over all of the data
        shape = (min(count, shape[0]), *shape[1:])

    size = math.prod(shape) * dtype.itemsize
    if size > MOST_BYTES:
        raise ValueError(f"the samples of {name} take more than {MOST_BYTES >> 30} GB")
    data = file.read(size)
    if len(data) < size:
        raise ValueError(f"{name} is cut short")
    rows = np.frombuffer(data, dtype).reshape(shape, order="F" if is_column_major else "C")
    rows = rows[:count] if shape else rows
    if rows.size and not (np.isfinite(rows.min()) and np.isfinite(rows.max())):
        raise ValueError(f"{name} holds NaN or infinity")
    return rows
