"""All that a quantized dynamic model is built from."""

from dataclasses import dataclass

from ..manifest import Manifest
from .stored import Stored

_HEADER_BYTES = 80  # of a tensor's entry in a file, besides its name


@dataclass
class Contents:
    manifest: Manifest
    tensors: dict[str, Stored]

    def file_bytes(self) -> int:
        """Never less than its files will take."""
        return sum(stored.read().nbytes + len(name) + _HEADER_BYTES for name, stored in self.tensors.items())
