"""What an exporter is given, and what it provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Export:
    """A quantized model, and the empty folder to fill. `companions` are its tokenizer's and generation files."""

    model: Any
    folder: Path
    companions: Mapping[str, Path]
    input_spec: Any = None
    examples: Any = None


@dataclass(frozen=True)
class Exporter:
    """`write` fills the folder, checks what it wrote, and returns what the report should say."""

    name: str
    write: Callable[[Export], dict[str, Any]]
