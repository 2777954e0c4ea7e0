"""The models of a host that a plugin adds."""

import os
from pathlib import Path

from paddle.nn import Layer

from ...checkpoints.lazy_tensors import LazyTensor
from ...checkpoints.weight_files import Weights
from ...errors import QuantizationError
from ...host import Host
from ...importers.state_dicts import match_state_dict
from ...nn.tensors import release
from ...recipe import Recipe
from ...result_files import MANIFEST_NAME, has_manifest
from ...runtime.model_folders import licence_and_card, needed_files
from ..backend import Backend
from .backend import DynamicBackend, resolve_without_data
from .runner import BatchReader
from .source import Checkpoint


class _PluginBackend(DynamicBackend):
    def __init__(self, checkpoint: "PluginCheckpoint", recipe: Recipe, scratch: Path) -> None:
        super().__init__(checkpoint, resolve_without_data(recipe), scratch)
        self.streams.adapter.keeps_convolutions = True
        self._host = checkpoint.host

    def reader(self, result_folder: Path | None = None) -> BatchReader:
        return BatchReader(self.recipe, self._host.read_batches)


class PluginCheckpoint(Checkpoint):
    """A model's folder, which a plugin's `Host` knows how to build."""

    def __init__(self, host: Host, folder: Path) -> None:
        self.host = host
        self.name = os.path.abspath(folder.expanduser())
        folder = Path(self.name)
        weights = needed_files(folder, ["*.safetensors"]) or needed_files(folder, ["*.pdparams"])
        if not weights:
            raise QuantizationError(f"{folder} has no .safetensors or .pdparams file. Give the model's folder.")
        self.weights = list(weights.values())
        self.companions = needed_files(folder, host.companions) | licence_and_card(folder)
        self.manifest = folder / MANIFEST_NAME if has_manifest(folder) else None

    def at(self, folder: Path) -> "PluginCheckpoint":
        return PluginCheckpoint(self.host, folder)

    def open(self, recipe: Recipe, scratch: Path) -> Backend:
        return _PluginBackend(self, recipe, scratch)

    def build_skeleton(self, weights: Weights) -> Layer:
        model = self.host.build(Path(self.name))
        model.eval()
        for parameter in model.parameters():
            release(parameter)
        return model

    def match_tensors(self, model: Layer, weights: Weights) -> dict[str, LazyTensor]:
        return match_state_dict(model, weights.tensors, transposed=False, source=self.name)
