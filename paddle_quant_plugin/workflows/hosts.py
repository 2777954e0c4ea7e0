"""How the workflows reach a host. Hosts are offered by a hook, and this module imports nothing heavy."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING

from .. import __version__, plugins
from ..errors import QuantizationError

if TYPE_CHECKING:
    from paddle.nn import Layer

    from .backend import StoredModel
    from .dynamic.adapter import Adapter


@dataclass(frozen=True)
class Location:
    """A model as the user names it: a path, a host's own name for it, or its id on a `hub`.

    `adapter` is the folder of a LoRA adapter to merge into it.
    """

    model: str
    subfolder: str = ""
    hub: str = "auto"
    adapter: str | None = None


@dataclass(frozen=True)
class LayerTraits:
    """What a host knows about one of its layers, which its class does not show.

    Attributes:
        is_head: It is a bare matmul with its `weight`, onto a vocabulary.
        transposed: That weight is [outputs, inputs].
        float_reason: Why it must stay in float.
    """

    is_head: bool = False
    transposed: bool = False
    float_reason: str | None = None


class Host:
    """A library whose models we quantize. Of those that claim a model, the one with the highest `priority` gets it.

    No method but `find`, `default_device` and, for its own models, `adapt` may import the library.
    """

    name: str
    priority: int
    merges_adapters = False

    def claims(self, location: Location) -> bool:
        return False

    def find(self, location: Location) -> StoredModel:
        """Resolves, and if need be downloads, the files of a model that it claims."""
        raise NotImplementedError

    def default_device(self) -> str:
        """What `auto` stands for on a Paddle that is built for an accelerator."""
        raise NotImplementedError

    def adapt(self, model: Layer) -> Adapter | None:
        """None unless the dynamic model is one of its own."""
        return None

    def layer_traits(self, name: str, layer: Layer) -> LayerTraits | None:
        """Asked about every layer of every model, since a user's own class may hold one of the host's."""
        return None

    def check_tensors(self, names: Collection[str]) -> None:
        """Refuses a state dict that it knows to be unfit."""

    def version(self) -> str | None:
        return next((each.version for each in metadata.distributions(name=self.name)), None)


def _hosts() -> list[Host]:
    return sorted(plugins.provided("hosts").values(), key=lambda host: -host.priority)


def host_of(location: Location) -> Host:
    host = next(host for host in _hosts() if host.claims(location))
    if location.adapter and not host.merges_adapters:
        raise QuantizationError(f"{location.model} is no PaddleNLP model, so it takes no --adapter.")
    return host


def find_model(location: Location) -> StoredModel:
    return host_of(location).find(location)


def adapter_of(model: Layer) -> Adapter:
    return next(filter(None, (host.adapt(model) for host in _hosts())))


def traits_of(name: str, layer: Layer) -> LayerTraits:
    return next(filter(None, (host.layer_traits(name, layer) for host in _hosts())), LayerTraits())


def check_tensors(names: Collection[str]) -> None:
    for host in _hosts():
        host.check_tensors(names)


def installed_versions() -> dict[str, str]:
    """For a result's manifest."""
    versions = {host.name: host.version() for host in reversed(_hosts())}
    return {"paddle-quant-plugin": __version__} | {name: version for name, version in versions.items() if version}
