"""Finished pieces of a run: in memory, or on disk where they are resume points."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from ..checkpoints.encoding import Tensors
from ..checkpoints.lazy_tensors import LazyTensor
from ..checkpoints.weight_files import open_weights, save_atomically


@dataclass
class Part:
    """Some tensors of the result, and what was found about their layers.

    Attributes:
        errors: Each layer's relative error.
        sensitivities: How far each layer, quantized alone, moves its block's output.
    """

    tensors: Tensors = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    sensitivities: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def in_memory(tensors: Tensors) -> dict[str, LazyTensor]:
    return {name: LazyTensor(array.shape, array.view) for name, array in tensors.items()}


class Parts:
    """With a `folder`, parts left by a run with the same `identity` are kept, and any others removed."""

    def __init__(self, folder: Path | None = None, identity: str = "") -> None:
        self.tensors: dict[str, LazyTensor] = {}
        self.errors: dict[str, float] = {}
        self.sensitivities: dict[str, float] = {}
        self.notes: list[str] = []
        self._folder = folder
        self._resumed: set[str] = set()
        if folder:
            _claim(folder, identity)

    def finished(self, key: str) -> Part | None:
        """The part that an interrupted run left under this key."""
        if self._folder is None:
            return None
        path = self._folder / f"{key}.safetensors"
        try:
            with safe_open(path, "np") as file:
                part = Part(load_file(path), **json.loads(file.metadata()["findings"]))
        except (FileNotFoundError, SafetensorError):
            return None
        self._resumed.add(key)
        return part

    def add(self, key: str, part: Part) -> None:
        self.errors |= part.errors
        self.sensitivities |= part.sensitivities
        self.notes += part.notes
        if self._folder is None:
            self.tensors |= in_memory(part.tensors)
            return
        path = self._folder / f"{key}.safetensors"
        if key not in self._resumed:
            findings = {"errors": part.errors, "sensitivities": part.sensitivities, "notes": part.notes}
            save_atomically(part.tensors, path, {"findings": json.dumps(findings)})
        self.tensors |= open_weights([path]).tensors


def _claim(folder: Path, identity: str) -> None:
    stamp = folder / "identity"
    if stamp.exists() and stamp.read_text() == identity:
        return
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    stamp.write_text(identity)
