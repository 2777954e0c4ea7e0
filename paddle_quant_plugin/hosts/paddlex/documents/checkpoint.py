"""Opens the folder of a PaddleX document model, float or quantized, with its preprocessing and tokenizer.

A document model is a vision-language model such as PaddleOCR-VL. Its *companions* are the tokenizer and config files
beside the weights, and its *skeleton* is the model without its weights.
"""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from paddle.nn import Layer

# PaddleX's `generation` and `transformers` import each other, which fails unless `transformers` comes first.
from paddlex.inference.models.common.transformers import transformers
from paddlex.inference.models.common.transformers.generation import GenerationConfig, GenerationMixin
from paddlex.inference.models.doc_vlm.predictor import DocVLMLocalPredictor

from ....checkpoints.float_model import FloatModel, already_quantized_error
from ....checkpoints.lazy_tensors import LazyTensor
from ....checkpoints.weight_files import Weights
from ....errors import QuantizationError
from ....evaluation.report import Speed
from ....graphs.files import PADDLEX_CONFIG
from ....importers.paddlex_config import read_model_name, require_data_folder
from ....importers.state_dicts import match_state_dict
from ....nn.fused.calls import Arguments
from ....nn.surgery import sublayer
from ....nn.tensors import to_tensor
from ....recipe import Recipe
from ....result_files import CONFIG_NAME, MANIFEST_NAME, has_manifest
from ....runtime.extras import require_extra
from ....runtime.model_folders import licence_and_card, needed_files, read_json, require_own_file, write_json
from ....runtime.staging import scratch_folder
from ....workflows.backend import Backend
from ....workflows.documents.crops import is_image_data
from ....workflows.dynamic.building import build_on_current_device
from ....workflows.dynamic.source import Checkpoint
from ....workflows.static.samples import GraphSample
from ...skeleton import build_skeleton
from ..catalog import PADDLEOCR_VL, DocumentSeries, explaining_errors, find_series

_GENERATION_CONFIG = "generation_config.json"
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
# These mark a quantized folder's config. PaddleX ignores quantization_config, and without this package would read the
# integers as floats. So `id2label` gets a class id that is no number: PaddleX fails on that id, and prints it.
_MARKS = {"quantization_config": {"quant_method": "paddle-quant-plugin"}, "id2label": {"needs-paddle-quant-plugin": ""}}
# PaddleOCR-VL never calls these: it interpolates another position embedding, and pools nothing.
_UNUSED_LAYERS = ("visual.vision_model.embeddings.packing_position_embedding", "visual.vision_model.head")
_DOWNLOAD_AGAIN = "Download or copy the model again."

# Any option of `from_pretrained` besides these overrides a setting of the config.
_LOADER_OPTIONS = ("dtype", "convert_from_hf", "use_safetensors", "low_cpu_mem_usage")
_FLOAT_ONLY_OPTIONS = ("config", "state_dict", "variant", "subfolder", "ignore_mismatched_sizes")
_PREDICTOR_OPTIONS = {*_LOADER_OPTIONS, "pad_token_id"}  # all that PaddleX's predictor passes


class PaddleXProcessor:
    """The preprocessing, the tokenizer and the `generate` of PaddleX's predictor. They load on first use."""

    def __init__(self, name: str, series: DocumentSeries, folder: Path) -> None:
        self.query = series.query
        self.reads_whole_images = series.reads_whole_images
        self._option_names = ("min_pixels", "max_pixels") if series is PADDLEOCR_VL else ()
        self._predictor = SimpleNamespace(model_name=name, model_dir=folder, dtype="float32")

    @functools.cached_property
    def _processor(self) -> Any:
        failure = f"PaddleX cannot load the tokenizer and the preprocessing of {self._predictor.model_dir}"
        with explaining_errors(lambda error: f"{failure} ({error!r}). {_DOWNLOAD_AGAIN}"):
            return DocVLMLocalPredictor.build_processor(self._predictor)

    def load(self) -> object:
        """Loads PaddleX's processor now, which otherwise waits for its first use."""
        return self._processor

    def preprocess(self, crop: GraphSample) -> Arguments:
        """Returns the arguments of the model's `generate` for one crop of a page."""
        options = {name: crop.options.get(name) for name in self._option_names}
        with explaining_errors(lambda error: f"PaddleX cannot preprocess {crop.where}: {error!r}. Leave it out."):
            return dict(self._processor.preprocess([crop.load()], **options))

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.postprocess([to_tensor(np.array([ids], np.int64))])[0]

    def generate(self, model: Layer, inputs: Arguments, streamer: object, **settings: object) -> list[int]:
        """Returns the token ids that PaddleX's `generate` gives with only these `settings` in its generation config."""
        config = GenerationConfig(pad_token_id=0, use_cache=True, **settings)
        ids, _ = GenerationMixin.generate(model, **inputs, generation_config=config, streamer=streamer)
        return ids[0].tolist()


class DocumentCheckpoint(Checkpoint):
    """The files of the document model that PaddleX calls `model_name`.

    `model_class` and the config's `overrides` come from a call of `from_pretrained`.
    """

    def __init__(
        self,
        folder: Path,
        model_name: str,
        model_class: type[Layer] | None = None,
        overrides: Mapping[str, object] | None = None,
    ) -> None:
        require_extra("documents")
        series = find_series(model_name)
        assert series
        self.folder = folder.expanduser().absolute()
        self.name = str(self.folder)
        require_data_folder(self.folder)
        self.weights = _find_weights(self.folder)
        self.companions = needed_files(self.folder, _COMPANIONS) | licence_and_card(self.folder)
        self.manifest = self.folder / MANIFEST_NAME if has_manifest(self.folder) else None
        self._model_name = model_name
        self._series = series
        self._model_class = model_class or series.import_class()
        self._overrides = overrides or {}

    def at(self, folder: Path) -> "DocumentCheckpoint":
        """Returns the checkpoint of the same model in another folder."""
        return DocumentCheckpoint(folder, self._model_name, self._model_class, self._overrides)

    def open(self, recipe: Recipe, scratch: Path) -> Backend:
        """Returns the backend that quantizes and evaluates this model."""
        from ....workflows.documents.backend import DocumentBackend  # loading a quantized model needs no solver

        return DocumentBackend(self, recipe, scratch)

    def time_alone(self, recipe: Recipe) -> Speed:
        from ....workflows.documents.backend import time_documents_alone

        return time_documents_alone(self, recipe)

    def has_tokenizer(self) -> bool:
        return True

    def tokenizer(self) -> PaddleXProcessor:
        return PaddleXProcessor(self._model_name, self._series, self.folder)

    def require_text_model(self) -> None:
        """Always raises, since a document model cannot run on a text prompt alone."""
        raise QuantizationError(
            f"{self._model_name} reads pictures. Try it with `eval`, or give its folder to PaddleX as model_dir."
        )

    def open_float(self) -> FloatModel:
        """Returns the float model, whose weights are read on demand. Raises if any tool has quantized it already."""
        if not self.manifest and read_json(self.folder / CONFIG_NAME).get("quantization_config"):
            raise already_quantized_error("its config has a quantization_config")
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
        """Returns the float tensors under the skeleton's names, and in its layout."""
        transposed = self._series.is_transposed and self.weights[0].suffix == ".safetensors"
        used = {name: stored for name, stored in weights.tensors.items() if not name.startswith(_UNUSED_LAYERS)}
        return match_state_dict(model, used, transposed, self.name)


def _find_weights(folder: Path) -> list[Path]:
    """Returns the weight files that PaddleX would load."""
    with explaining_errors(lambda error: f"PaddleX finds no weights in {folder} ({error!r}). {_DOWNLOAD_AGAIN}"):
        lone_file, shards, _, is_sharded = transformers.PretrainedModel._resolve_model_file_path(str(folder))
    return [require_own_file(Path(path), folder) for path in (shards if is_sharded else [lone_file])]


def _read_settings(folder: Path) -> dict[str, Any]:
    """Returns the folder's config, without the `_MARKS` of a quantized folder."""
    return {name: value for name, value in read_json(folder / CONFIG_NAME).items() if name not in _MARKS}


def mark_config(folder: Path) -> dict[str, Any]:
    """Marks the folder's copy of the source's config as a quantized model's. Returns the source's settings."""
    settings = _read_settings(folder)
    write_json(folder / CONFIG_NAME, settings | _MARKS)
    return settings


def load_quantized(model_class: type[Layer], folder: Path, options: Arguments, recipe: Recipe | None) -> Layer | None:
    """Serves a call of `from_pretrained` with a quantized model.

    Without a `recipe`, the folder is quantized already. With one, the float folder is quantized once, into the cache.
    Returns None if the cache cannot serve the call: if the call reads the folder otherwise than PaddleX's predictor
    does, or the recipe's data is not images.
    """
    if recipe and has_manifest(folder):
        raise already_quantized_error(f"{folder} is an output of paddle-quant-plugin")
    name = read_model_name(folder) or ""
    series = find_series(name)
    overrides = {key: value for key, value in options.items() if key not in (*_LOADER_OPTIONS, *_FLOAT_ONLY_OPTIONS)}
    if recipe is None:
        _check_class_and_options(model_class, folder, name, options)
        return build_on_current_device(DocumentCheckpoint(folder, name, model_class, overrides).load)

    if not (series and model_class is series.import_class()):
        return None
    has_predictor_options = options.keys() <= _PREDICTOR_OPTIONS and options.get("use_safetensors") is not False
    if not (has_predictor_options and is_image_data(recipe.calib) and is_image_data(recipe.eval)):
        return None
    checkpoint = DocumentCheckpoint(folder, name, model_class, overrides)
    asks_for_other_layout = bool(options.get("convert_from_hf")) != series.is_transposed
    if asks_for_other_layout and checkpoint.weights[0].suffix == ".safetensors":
        return None
    return build_on_current_device(lambda: _load_cached(checkpoint, recipe))


def _check_class_and_options(model_class: type[Layer], folder: Path, name: str, options: Arguments) -> None:
    """Refuses a call of `from_pretrained` whose class or options do not suit the quantized model in the folder."""
    series = find_series(name)
    if series is None:
        raise QuantizationError(
            f"{folder} is no quantized document model, or its {PADDLEX_CONFIG} is missing or damaged. Copy it again."
        )
    if not issubclass(model_class, series.import_class()):
        raise QuantizationError(f"{folder} holds {name}, whose class is {series.class_name}. Load it with that.")
    for option in _FLOAT_ONLY_OPTIONS:
        if options.get(option):
            raise QuantizationError(f"A quantized model cannot be loaded with {option}. Leave it out.")


def _load_cached(checkpoint: DocumentCheckpoint, recipe: Recipe) -> Layer:
    from ....workflows.cache import cached_result

    with scratch_folder() as scratch:
        folder = cached_result(checkpoint.open(recipe, scratch))
    return checkpoint.at(folder).load()
