"""A PaddleNLP or Hugging Face model's files, opened as a float model or as a quantized one."""

import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import paddle
from paddle.nn import Layer
from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils import env

from ...checkpoints.aliases import aliases
from ...checkpoints.contents import Contents
from ...checkpoints.float_model import FloatModel, already_quantized, refuse_quantized_tensors
from ...checkpoints.manifest import Manifest, read_manifest
from ...checkpoints.stored import Stored
from ...checkpoints.weights import Weights, open_weights
from ...errors import QuantizationError
from ...marks import MANIFEST_NAME, TRAINING_PLAN_NAME
from ...nn.tensors import move
from ...nn.trainable import is_training_state
from ...recipe import Recipe
from ...runtime.devices import placed
from ...runtime.model_folders import names_left_out, own_file
from ...workflows.backend import Backend
from ...workflows.dynamic.building import build
from ...workflows.dynamic.checkpoint import Checkpoint, Generated, Request
from ...workflows.hosts import Location, check_tensors
from .companions import ESSENTIAL
from .foreign import translated
from .generating import generate_text
from .generation_settings import read_generation_config
from .hugging_face_config import set_pad_id, takes_tokenizers_pad_id
from .hugging_face_settings import require_understood
from .integrity import verify_result
from .layouts import matched_tensors
from .locate import ModelFiles, locate
from .lora import LoRA
from .marks import is_foreign, is_marked
from .names import bare_names, same_tensors
from .sentence_transformers import MODULES_NAME, pooling_of
from .skeleton import build_skeleton, model_class
from .supplied import with_llamas_names
from .tokenizer import Tokenizer, fetch_built_in, has_tokenizer

if TYPE_CHECKING:
    from ...workflows.qat.finishing import LearnedScales

_QUANTIZATION_KEYS = ("quant_method", "weight_quantize_algo", "quant_type")


@dataclass(frozen=True)
class Construction:
    """What `from_pretrained` was called on and with. By default, the class is the one that saved the files."""

    model_class: type[PretrainedModel] | None = None
    args: Sequence[Any] = ()
    overrides: Mapping[str, Any] = field(default_factory=dict)


class PaddleNLPCheckpoint(Checkpoint):
    def __init__(
        self,
        files: ModelFiles,
        location: Location | None = None,
        construction: Construction | None = None,
        lora: LoRA | None = None,
    ) -> None:
        self.files = files
        self.name = files.name
        self.weights = files.weights
        self.companions = files.companions
        self._location = location or Location(files.name)
        self._construction = construction or Construction()
        self._lora = lora

    def at(self, folder: Path) -> "PaddleNLPCheckpoint":
        return PaddleNLPCheckpoint(locate(folder))

    @functools.cached_property
    def learned_scales(self) -> "LearnedScales | None":
        """None unless it was saved from a model that `prepare_qat` returned."""
        tensors = {name: each for name, each in open_weights(self.weights).tensors.items() if is_training_state(name)}
        if not tensors:
            return None
        from ...workflows.qat.finishing import LearnedScales

        path = self.weights[0].with_name(TRAINING_PLAN_NAME)
        plan = read_manifest(own_file(path, path.parent), Manifest) if path.is_file() else None
        return LearnedScales(self.name, tensors, plan)

    def is_in_training(self) -> bool:
        return self.learned_scales is not None

    def own_recipe(self) -> Recipe | None:
        return self.learned_scales.recipe() if self.learned_scales else None

    def open(self, recipe: Recipe, scratch: Path) -> Backend:
        if self.learned_scales is None:
            return super().open(recipe, scratch)
        from ...workflows.qat.finishing import FinishingBackend

        return FinishingBackend(self, recipe, scratch, self.learned_scales)

    def provenance(self) -> dict[str, Any]:
        adapter = {"adapter": str(self._lora.folder)} if self._lora else {}
        if self.files.hub:
            return {"name": self.name, "subfolder": self._location.subfolder, "hub": self.files.hub} | adapter
        given = self._location.model
        return {"name": self.name, "weights": os.path.abspath(given) if os.path.isfile(given) else None} | adapter

    def source_files(self) -> list[Path]:
        return [*self.weights, *(self._lora.files if self._lora else ())]

    def files_left_out(self) -> list[str]:
        if self.files.hub or self.files.built_in:
            return []
        folder = Path(self.name)
        describing = [folder / name for name in (env.CONFIG_NAME, env.LEGACY_CONFIG_NAME, TRAINING_PLAN_NAME)]
        used = [*self.source_files(), *self.files.companions.values(), *describing, *folder.glob("*.index.json")]
        return names_left_out(folder, used)

    def leave_out(self, names: Collection[str]) -> None:
        needless = set(names).difference(ESSENTIAL, [MODULES_NAME])
        self.companions = {name: path for name, path in self.companions.items() if name not in needless}

    def fetch_tokenizer(self, scratch: Path) -> None:
        if self.files.built_in:
            self.companions = self.files.companions = fetch_built_in(self.name, scratch / "tokenizer")
        if self.files.is_offline and not self.has_tokenizer():
            raise QuantizationError(
                f"{self.files.hub} cannot be reached, and the cache has no tokenizer of {self.name}. "
                "Check the connection, or give a folder."
            )

    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.files)

    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer(self.files) if self.has_tokenizer() else None

    def _skeleton(self, weights: Weights) -> Layer:
        construction = self._construction
        owner = construction.model_class or self._saved_class()
        try:
            return build_skeleton(
                owner, self.files.config, weights.tensors, *construction.args, **construction.overrides
            )
        except QuantizationError:
            if weights.framework == "pt":
                require_understood(self.files.config, owner.config_class)  # it names the setting, if one is the cause
            raise

    def _saved_class(self) -> type[PretrainedModel]:
        """An embedding model's config may still name the class that it was trained from, whose head it lacks."""
        owner = model_class(self.files.config)
        is_embedding_model = owner.__name__.endswith("ForMaskedLM") and pooling_of(self.companions)
        return owner.base_model_class if is_embedding_model else owner

    def open_float(self) -> FloatModel:
        self._refuse_quantized_config()
        weights = open_weights(self.weights)
        refuse_quantized_tensors(weights.tensors)
        check_tensors(weights.tensors)
        weights.tensors = with_llamas_names(weights, self.files.config)
        model = self._skeleton(weights)
        config = {**self.files.config, **self._construction.overrides}
        lora = self._lora
        if lora and lora.is_peft:  # it has the file's names and layout, and PaddleNLP's own adapter the model's
            keys_of = same_tensors(model, [[key] for key in weights.tensors], hugging_face=True)
            weights.tensors = lora.merged(weights.tensors, keys_of)
        tensors = matched_tensors(model, weights, config, self.name)
        if lora and not lora.is_peft:
            names_of = same_tensors(model, aliases(model), hugging_face=False)
            tensors = lora.merged(tensors, names_of)
        self._correct_pad_id(model)
        return FloatModel(model, tensors)

    def _correct_pad_id(self, model: PretrainedModel) -> None:
        """A BERT with XLM-RoBERTa's vocabulary, such as the multilingual MiniLM, has its first token's id there."""
        is_open = "pad_token_id" not in self._construction.overrides and takes_tokenizers_pad_id(model)
        if is_open and env.FULL_TOKENIZER_NAME in self.companions:
            pad_id = Tokenizer(self.files).pad_id()
            if pad_id is not None and pad_id < model.config.vocab_size:
                set_pad_id(model, pad_id)

    def _refuse_quantized_config(self) -> None:
        settings = self.files.config.get("quantization_config")
        if self.files.manifest or is_marked(settings):
            raise already_quantized(f"{self.name} is an output of paddle-quant-plugin")
        for key in _QUANTIZATION_KEYS:
            if isinstance(settings, dict) and settings.get(key):
                raise already_quantized(f"its config names {settings[key]}")

    def manifest_path(self) -> Path:
        if not self.files.manifest:
            raise QuantizationError(
                f"{self.name} has no {MANIFEST_NAME}, so it is no complete quantized model. "
                "Give the work-dir of `quantize`."
            )
        return self.files.manifest

    @property
    def is_quantized(self) -> bool:
        settings = self.files.config.get("quantization_config")
        return bool(self.files.manifest) or is_marked(settings) or is_foreign(settings)

    def load_float(self) -> Layer:
        with placed("cpu"):
            model = self.open_float().whole()
        if env.GENERATION_CONFIG_NAME in self.companions and model.can_generate():
            model.generation_config = read_generation_config(self.companions[env.GENERATION_CONFIG_NAME])
        move(model, paddle.get_device())
        return model

    def load(self) -> Layer:
        is_another_tools = not self.files.manifest and is_foreign(self.files.config.get("quantization_config"))
        manifest = None if is_another_tools else read_manifest(self.manifest_path(), Manifest)
        weights = open_weights(self.weights)
        if manifest:
            verify_result(self.files, self.manifest_path().parent, manifest)
        model = self._skeleton(weights)
        contents = _for_class(model, manifest, weights.tensors) if manifest else translated(model, self.files, weights)
        return build(model, contents, self.companions)

    def generate(self, request: Request, write: Callable[[str], object]) -> Iterator[Generated]:
        return generate_text(self, request, write)


def _for_class(model: Layer, manifest: Manifest, tensors: Mapping[str, Stored]) -> Contents:
    """Renames for a class with or without the head of the one that was saved."""
    if type(model).__name__ == "ErnieEncoder" and "classifier.weight" not in tensors:
        del model.classifier  # a dual encoder has one that it never calls, and its checkpoints need not
    bare = bare_names(model)
    present = {bare(name) for name, _ in model.named_sublayers()}
    base_children = {name for name, _ in model.base_model.named_children()}
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."

    def is_in_base(name: str) -> bool:
        return bare(name).partition(".")[0] in base_children

    def renamed(name: str) -> str:
        return prefix + bare(name) if is_in_base(name) else name

    layers = {
        renamed(name): replace(spec, tied_to=spec.tied_to and renamed(spec.tied_to))
        for name, spec in manifest.layers.items()
        if bare(name) in present or is_in_base(name)
    }
    kv_cache = {renamed(name): kind for name, kind in manifest.kv_cache.items()}
    manifest = manifest.model_copy(update={"layers": layers, "kv_cache": kv_cache})
    return Contents(manifest, {renamed(name): stored for name, stored in tensors.items()})
