"""A document model's folder, opened as a float model or as a quantized one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle.nn import Layer
from paddlex.inference.models.common.transformers.generation import GenerationConfig
from paddlex.inference.models.common.transformers.transformers import PretrainedModel

from ....checkpoints.float_model import FloatModel, already_quantized
from ....checkpoints.lazy_tensors import LazyTensor
from ....checkpoints.weight_files import Weights
from ....errors import QuantizationError
from ....graphs.files import PADDLEX_CONFIG
from ....importers.paddlex_config import require_data_folder
from ....importers.state_dicts import match_state_dict
from ....nn.surgery import sublayer
from ....recipe import Recipe
from ....result_files import CONFIG_NAME, MANIFEST_NAME, has_manifest
from ....runtime.extras import require_extra
from ....runtime.json_io import read_json, write_json
from ....runtime.model_folders import licence_and_card, needed_files, own_file
from ....workflows.backend import Backend
from ....workflows.dynamic.source import Checkpoint
from ...skeleton import build_skeleton
from .models import series_of
from .processor import PaddleXProcessor

_GENERATION_CONFIG = "generation_config.json"
# PaddleX reads no quantization_config, and would take the integers for floats. It does fail on a class that is no
# number, and prints it.
_MARKS = {"quantization_config": {"quant_method": "paddle-quant-plugin"}, "id2label": {"needs-paddle-quant-plugin": ""}}
_COMPANIONS = (
    PADDLEX_CONFIG,
    CONFIG_NAME,
    _GENERATION_CONFIG,
    "preprocessor_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "qwen.tiktoken",
)
# PaddleOCR-VL interpolates its other table of positions, and pools nothing.
_UNUSED_LAYERS = ("visual.vision_model.embeddings.packing_position_embedding", "visual.vision_model.head")


class DocumentCheckpoint(Checkpoint):
    """The files of the model that PaddleX calls `model_name`. The other arguments come from `from_pretrained`."""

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
        self.weights = _find_weights(self.folder)
        self.companions = needed_files(self.folder, _COMPANIONS) | licence_and_card(self.folder)
        self.manifest = self.folder / MANIFEST_NAME if has_manifest(self.folder) else None
        self._model_name = model_name
        self._series = series
        self._model_class = model_class or series.model_class()
        self._overrides = overrides or {}

    def at(self, folder: Path) -> "DocumentCheckpoint":
        return DocumentCheckpoint(folder, self._model_name, self._model_class, self._overrides)

    def open(self, recipe: Recipe, scratch: Path) -> Backend:
        from ....workflows.documents.backend import DocumentBackend  # only loading a result needs no solver

        return DocumentBackend(self, recipe, scratch)

    def has_tokenizer(self) -> bool:
        return True

    def tokenizer(self) -> PaddleXProcessor:
        return PaddleXProcessor(self._model_name, self._series, self.folder)

    def require_text_model(self) -> None:
        raise QuantizationError(
            f"{self._model_name} reads pictures. Try it with `eval`, or give its folder to PaddleX as model_dir."
        )

    def open_float(self) -> FloatModel:
        if not self.manifest and read_json(self.folder / CONFIG_NAME).get("quantization_config"):
            raise already_quantized("its config has a quantization_config")
        return super().open_float()

    def build_skeleton(self, weights: Weights) -> Layer:
        model = build_skeleton(self._model_class, _read_settings(self.folder), self._overrides, self._model_class)
        if _GENERATION_CONFIG in self.companions:
            settings = read_json(self.companions[_GENERATION_CONFIG])
            model.generation_config = GenerationConfig.from_dict(settings, **self._overrides)
        for path in dict(model.named_sublayers()).keys() & _UNUSED_LAYERS:
            parent, _, name = path.rpartition(".")
            delattr(sublayer(model, parent), name)
        return model

    def match_tensors(self, model: Layer, weights: Weights) -> dict[str, LazyTensor]:
        transposed = self._series.in_hugging_face_layout and self.weights[0].suffix == ".safetensors"
        used = {name: stored for name, stored in weights.tensors.items() if not name.startswith(_UNUSED_LAYERS)}
        return match_state_dict(model, used, transposed, self.name)


def _find_weights(folder: Path) -> list[Path]:
    """Returns the files that the host would load."""
    try:
        lone_file, shards, _, is_sharded = PretrainedModel._resolve_model_file_path(str(folder))
    except Exception as error:  # whatever a damaged index makes the host raise
        raise QuantizationError(
            f"PaddleX finds no weights in {folder} ({error!r}). Download or copy the model again."
        ) from None
    return [own_file(Path(path), folder) for path in (shards if is_sharded else [lone_file])]


def _read_settings(folder: Path) -> dict[str, Any]:
    return {name: value for name, value in read_json(folder / CONFIG_NAME).items() if name not in _MARKS}


def mark_config(folder: Path) -> dict[str, Any]:
    """Marks the copy of the source's config as a quantized model's. Returns the source's settings."""
    settings = _read_settings(folder)
    write_json(folder / CONFIG_NAME, settings | _MARKS)
    return settings
