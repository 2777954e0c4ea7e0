"""A document model's folder, opened as a float model or as a quantized one."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from paddle.nn import Layer

from ....checkpoints.contents import Contents
from ....checkpoints.float_model import FloatModel, already_quantized, refuse_quantized_tensors
from ....checkpoints.integrity import require_same_settings, verify
from ....checkpoints.manifest import Manifest, read_manifest
from ....checkpoints.weights import open_weights
from ....errors import QuantizationError
from ....marks import MANIFEST_NAME, has_manifest
from ....recipe import Recipe
from ....runtime.checksums import checksum
from ....runtime.documents import read_json
from ....runtime.extras import require_extra
from ....runtime.model_folders import names_left_out
from ....workflows.backend import Backend
from ....workflows.dynamic.building import build
from ....workflows.dynamic.checkpoint import Checkpoint, Request
from ....workflows.hosts import check_tensors
from ..model_config import require_data_folder
from .files import CONFIG_NAME, companions_in, is_marked, weights_in
from .layouts import matched_tensors
from .models import series_of
from .runner import Processor
from .skeleton import build_skeleton


class DocumentCheckpoint(Checkpoint):
    """Of the model that PaddleX calls `model_name`. The other arguments are what `from_pretrained` was called with."""

    def __init__(
        self,
        folder: Path,
        model_name: str,
        model_class: type[Layer] | None = None,
        overrides: Mapping[str, object] | None = None,
    ) -> None:
        require_extra("documents")
        series = series_of(model_name)
        assert series
        self.folder = folder.expanduser().absolute()
        self.name = str(self.folder)
        require_data_folder(self.folder)
        self.weights = weights_in(self.folder)
        self.companions = companions_in(self.folder)
        self._model_name = model_name
        self._series = series
        self._model_class = model_class or series.model_class()
        self._overrides = overrides or {}

    def at(self, folder: Path) -> "DocumentCheckpoint":
        return DocumentCheckpoint(folder, self._model_name, self._model_class, self._overrides)

    def open(self, recipe: Recipe, scratch: Path) -> Backend:
        from .backend import DocumentBackend  # a process that only loads a result needs no solver

        return DocumentBackend(self, recipe, scratch)

    def provenance(self) -> dict[str, Any]:
        return {"name": self.name}

    def files_left_out(self) -> list[str]:
        return names_left_out(
            self.folder, [*self.weights, *self.companions.values(), *self.folder.glob("*.index.json")]
        )

    def identity(self) -> str:
        """Of every file that the model reads."""
        return " ".join(f"{path.name} {checksum(path)}" for path in (*self.weights, *self.companions.values()))

    def has_tokenizer(self) -> bool:
        return True

    def tokenizer(self) -> Processor:
        return Processor(self._model_name, self._series, self.folder)

    def _skeleton(self) -> Layer:
        return build_skeleton(self._model_class, self.folder, self._overrides)

    def open_float(self) -> FloatModel:
        if has_manifest(self.folder):
            raise already_quantized(f"{self.name} is an output of paddle-quant-plugin")
        if is_marked(read_json(self.folder / CONFIG_NAME)):
            raise already_quantized("its config has a quantization_config")
        stored = open_weights(self.weights).tensors
        refuse_quantized_tensors(stored)
        check_tensors(stored)
        model = self._skeleton()
        transposed = self._series.in_hugging_face_layout and self.weights[0].suffix == ".safetensors"
        return FloatModel(model, matched_tensors(model, stored, transposed, self.name))

    def manifest_path(self) -> Path:
        if not has_manifest(self.folder):
            raise QuantizationError(
                f"{self.name} has no {MANIFEST_NAME}, so it is no complete quantized model. "
                "Give the work-dir of `quantize`."
            )
        return self.folder / MANIFEST_NAME

    def load(self) -> Layer:
        manifest = read_manifest(self.manifest_path(), Manifest)
        config_path = self.folder / CONFIG_NAME
        require_same_settings(config_path, read_json(config_path), manifest)
        verify(self.folder, manifest, self.weights, self.companions.values())
        return build(self._skeleton(), Contents(manifest, open_weights(self.weights).tensors), self.companions)

    def generate(self, request: Request, write: Callable[[str], object]) -> NoReturn:
        raise QuantizationError(
            f"{self._model_name} reads pictures. Try it with `eval`, or give its folder to PaddleX as model_dir."
        )
