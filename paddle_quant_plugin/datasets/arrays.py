"""Reads the inputs of a static-graph model from an .npz or .npy file, whose arrays have one row for each sample."""

import math
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ..errors import QuantizationError

_MAX_BYTES = 4 << 30
_NUMBER_KINDS = "biuf"  # booleans, signed and unsigned integers, floats
_HEADER_READERS = {
    (1, 0): npy.read_array_header_1_0,
    (2, 0): npy.read_array_header_2_0,
    (3, 0): npy.read_array_header_2_0,  # 3.0 differs from 2.0 only in the field names of structured types
}
# NumPy parses a header as Python source, and zipfile has an error for each way that an archive can be damaged.
_ERRORS = (OSError, ValueError, EOFError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)


def read_arrays(path: Path, count: int) -> dict[str, np.ndarray]:
    """Returns the first `count` rows of each array of an .npz or .npy file, by the array's name."""
    try:
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return {path.stem: _read_first_rows(file, path.name, count)}
        arrays = {}
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                with archive.open(name) as member:
                    arrays[name.removesuffix(".npy")] = _read_first_rows(member, name, count)
        return arrays
    except _ERRORS as error:
        raise QuantizationError(f"Cannot read {path}: {error}. Save the inputs with numpy.savez.") from None


def _read_first_rows(file: IO[bytes], name: str, count: int) -> np.ndarray:
    """Returns an array's first rows. `numpy.load` would read them all, since it cannot map an archive's members."""
    version = npy.read_magic(file)
    if version not in _HEADER_READERS:
        raise ValueError(f"{name} has the unknown format version {version}")
    shape, is_column_major, dtype = _HEADER_READERS[version](file)
    if dtype.kind not in _NUMBER_KINDS or min(shape, default=0) < 0:
        raise ValueError(f"{name} is no array of numbers with a row for each sample")
    if shape and not is_column_major:  # in column-major order, the first rows are spread over all of the data
        shape = (min(count, shape[0]), *shape[1:])

    size = math.prod(shape) * dtype.itemsize
    if size > _MAX_BYTES:
        raise ValueError(f"the samples of {name} take more than {_MAX_BYTES >> 30} GB")
    data = file.read(size)
    if len(data) < size:
        raise ValueError(f"{name} is cut short")
    rows = np.frombuffer(data, dtype).reshape(shape, order="F" if is_column_major else "C")
    rows = rows[:count] if shape else rows
    if rows.size and not (np.isfinite(rows.min()) and np.isfinite(rows.max())):
        raise ValueError(f"{name} holds NaN or infinity")
    return rows
