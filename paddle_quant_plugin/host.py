"""The interface through which a plugin adds a library of models."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import QuantizationError

if TYPE_CHECKING:
    from paddle.nn import Layer


@dataclass(frozen=True)
class Location:
    """A model as the user names it.

    Attributes:
        model: A path, a host's own name for the model, or its id on a hub.
        subfolder: The value of `--subfolder`.
        hub: The value of `--source`.
        adapter: The folder of a LoRA adapter to merge into the model.
    """

    model: str
    subfolder: str = ""
    hub: str = "auto"
    adapter: str | None = None


class Host:
    """A library whose models the commands take. A plugin subclasses it, and gives it `name`, `claims` and `build`.

    A model is a folder with .safetensors or .pdparams files, whose tensors have the names of its state dict.

    Attributes:
        name: The name of the library's distribution. Each result records its version.
        priority: Of the hosts that claim a model, the highest gets it. The built-in ones have 10 to 30.
        companions: Globs for the files that `build` reads. They are copied into each result.
    """

    name: str
    priority = 100
    companions: Sequence[str] = ("config.json",)

    def claims(self, location: Location) -> bool:
        """Returns whether this is one of its models, float or quantized. It is asked about every model."""
        raise NotImplementedError

    def find_folder(self, location: Location) -> Path:
        """Returns the folder of a model that it claims. It may download the model first."""
        return Path(location.model, location.subfolder)

    def build(self, folder: Path) -> Layer:
        """Constructs the float model from the folder's companion files, and loads no weights into it."""
        raise NotImplementedError

    def read_batches(self, path: str) -> Iterable[Any]:
        """Turns the value of `--calib` or `--eval` into the model's input batches, as `quantize` takes them."""
        raise QuantizationError(f"The host {self.name} reads no data. Leave --calib and --eval out.")

    # The built-in hosts also have static models, pipelines and fused paths. Only they override these two methods.

    def _find(self, location: Location) -> Any:
        """Returns a `StoredModel`, or None if the public methods describe the model."""

    def _adapt(self, model: Layer) -> Any:
        """Returns an `Adapter`, or None if it knows nothing more about the layer."""
