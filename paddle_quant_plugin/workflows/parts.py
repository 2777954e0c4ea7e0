"""Finished pieces of a run: in memory, or on disk where they are resume points."""

import json
import os
import shutil
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from ..checkpoints.encoding import Tensors
from ..checkpoints.stored import Stored
from ..checkpoints.weights import open_weights


@dataclass
class Part:
    tensors: Tensors = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    sensitivities: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Parts:
    """With a `folder`, parts left by a run with the same `identity` are kept, and any others removed."""

    def __init__(self, folder: Path | None = None, identity: str = "") -> None:
        self.tensors: dict[str, Stored] = {}
        self.findings = Part()
        self._folder, self._resumed = folder, set[str]()
        if folder:
            stamp = folder / "identity"
            if not (stamp.exists() and stamp.read_text() == identity):
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                stamp.write_text(identity)

    def finished(self, key: str) -> Part | None:
        if not (self._folder and (path := self._folder / f"{key}.safetensors").exists()):
            return None
        try:
            with safe_open(path, "np") as file:
                part = Part(load_file(path), **json.loads(file.metadata()["findings"]))
        except SafetensorError:
            return None
        self._resumed.add(key)
        return part

    def add(self, key: str, part: Part) -> None:
        self.findings.errors |= part.errors
        self.findings.sensitivities |= part.sensitivities
        self.findings.notes += part.notes
        if not self._folder:
            self.tensors |= {
                name: Stored(tensor.shape, partial(part.tensors.__getitem__, name))
                for name, tensor in part.tensors.items()
            }
            return
        path = self._folder / f"{key}.safetensors"
        if key not in self._resumed:
            findings = json.dumps({name: value for name, value in vars(part).items() if name != "tensors"})
            save_file(part.tensors, unfinished := path.with_suffix(".tmp"), {"findings": findings})
            with unfinished.open("r+b") as file:
                os.fsync(file.fileno())
            unfinished.replace(path)
        self.tensors |= open_weights([path]).tensors
