"""Inputs for any graph: an .npz file, whose arrays have one row for each sample."""

import math
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from ..errors import QuantizationError

MOST_BYTES = 4 << 30


def _first_rows(file: IO[bytes], name: str, count: int) -> np.ndarray:
    format = np.lib.format
    header = format.read_array_header_1_0 if format.read_magic(file) == (1, 0) else format.read_array_header_2_0
    shape, by_column, dtype = header(file)
    if dtype.kind not in "biuf" or not shape or min(shape) < 0:
        raise ValueError(f"{name} is no array of numbers with a row for each sample")
    wanted = shape if by_column else (min(count, shape[0]), *shape[1:])
    if (size := math.prod(wanted) * dtype.itemsize) > MOST_BYTES:
        raise ValueError(f"the samples of {name} take more than {MOST_BYTES >> 30} GB")
    rows = np.frombuffer(file.read(size), dtype).reshape(wanted, order="F" if by_column else "C")[:count]
    if rows.size and not np.isfinite([rows.min(), rows.max()]).all():
        raise ValueError(f"{name} holds NaN or infinity")
    return rows


def read_arrays(path: Path, count: int) -> dict[str, np.ndarray]:
    """The first `count` rows of each array. A lone .npy file will do too."""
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
    except (
        OSError,
        ValueError,
        EOFError,
        RuntimeError,
        SyntaxError,
        TokenError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise QuantizationError(f"Cannot read {path}: {error}. Save the inputs with numpy.savez.") from None
