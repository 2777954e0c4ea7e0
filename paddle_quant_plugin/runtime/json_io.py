"""Reads and writes the small JSON files of a model folder."""

import json
from pathlib import Path
from typing import Any

from ..errors import QuantizationError

MOST_BYTES = 64 << 20


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.exists() and not path.is_file():
            raise ValueError("it is no regular file")
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES >> 20} MB")
        document = json.loads(path.read_bytes())  # from bytes, json accepts a BOM and UTF-16
        if not isinstance(document, dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise QuantizationError(f"Cannot read {path}: {error}. Restore the file or download it again.") from None
    return document


def write_json(path: Path, document: object) -> None:
    text = json.dumps(document, indent=2, ensure_ascii=False)
    # A file name that is not UTF-8 holds surrogates, which this writes as JSON's own escapes.
    path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
