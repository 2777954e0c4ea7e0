"""A PaddleNLP or Hugging Face model's files, opened as a float model or as a quantized one."""

import functools
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import paddle
from paddle.nn import Layer
from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils import env

from ...checkpoints.float_model import FloatModel, already_quantized
from ...checkpoints.lazy_tensors import LazyTensor, QuantizedState
from ...checkpoints.weight_files import Weights, open_weights
from ...errors import QuantizationError
from ...host import Location
from ...importers.companions import ESSENTIAL
from ...importers.folder_kinds import is_foreign, is_marked, refuse_second_model
from ...importers.generation_config import read_generation_config
from ...importers.hugging_face.config import set_pad_id, takes_tokenizers_pad_id
from ...importers.hugging_face.validation import require_understood
from ...importers.layouts import matched_tensors
from ...importers.locate import ModelFiles, locate
from ...importers.lora import LoRA
from ...importers.quantized_folders import import_quantized_folder
from ...importers.qwen3_ernie import with_llamas_names
from ...importers.sentence_transformers import MODULES_NAME, pooling_of
from ...importers.tensor_names import rename_for_class, same_tensors
from ...importers.tokenizer import Tokenizer, fetch_built_in, has_tokenizer
from ...manifest import Manifest, read_manifest
from ...nn.surgery import tensor_aliases
from ...nn.tensors import move
from ...nn.trainable import is_training_state
from ...recipe import Recipe
from ...result_files import TRAINING_PLAN_NAME
from ...runtime.devices import default_device
from ...runtime.model_folders import own_file
from ...workflows.backend import Backend
from ...workflows.dynamic.building import build_model
from ...workflows.dynamic.source import Checkpoint
from .skeleton import build_paddlenlp_skeleton, model_class

if TYPE_CHECKING:
    from ...workflows.qat.checkpoints import LearnedScales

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
        self.manifest = files.manifest
        self._quantization_config = files.config.get("quantization_config")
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
        from ...workflows.qat.checkpoints import LearnedScales

        path = self.weights[0].with_name(TRAINING_PLAN_NAME)
        plan = read_manifest(own_file(path, path.parent), Manifest) if path.is_file() else None
        return LearnedScales(self.name, tensors, plan)

    def is_in_training(self) -> bool:
        return self.learned_scales is not None

    def own_recipe(self) -> Recipe | None:
        return self.learned_scales.recipe() if self.learned_scales else None

    def open(self, recipe: Recipe, scratch: Path) -> Backend:
        if self.learned_scales is None:
            from ...workflows.dynamic.backend import (
                DynamicBackend,  # a process that only loads a result needs no solver
            )

            return DynamicBackend(self, recipe, scratch)
        from ...workflows.qat.checkpoints import FinishingBackend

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
        return [] if self.files.hub or self.files.built_in else super().files_left_out()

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

    def read_weights(self) -> Weights:
        weights = super().read_weights()
        weights.tensors = with_llamas_names(weights, self.files.config)
        return weights

    def build_skeleton(self, weights: Weights) -> Layer:
        construction = self._construction
        owner = construction.model_class or self._saved_class()
        try:
            return build_paddlenlp_skeleton(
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
        if is_marked(self._quantization_config):
            raise already_quantized(f"{self.name} is an output of paddle-quant-plugin")
        for key in _QUANTIZATION_KEYS:
            if isinstance(self._quantization_config, dict) and self._quantization_config.get(key):
                raise already_quantized(f"its config names {self._quantization_config[key]}")
        return super().open_float()

    def match_tensors(self, model: Layer, weights: Weights) -> dict[str, LazyTensor]:
        config = {**self.files.config, **self._construction.overrides}
        lora = self._lora
        if lora and lora.is_peft:  # it has the file's names and layout, and PaddleNLP's own adapter the model's
            keys_of = same_tensors(model, [[key] for key in weights.tensors], hugging_face=True)
            weights.tensors = lora.merged(weights.tensors, keys_of)
        tensors = matched_tensors(model, weights, config, self.name)
        if lora and not lora.is_peft:
            tensors = lora.merged(tensors, same_tensors(model, tensor_aliases(model), hugging_face=False))
        self._correct_pad_id(model)
        return tensors

    def _correct_pad_id(self, model: PretrainedModel) -> None:
        """A BERT with XLM-RoBERTa's vocabulary, such as the multilingual MiniLM, has its first token's id there."""
        is_open = "pad_token_id" not in self._construction.overrides and takes_tokenizers_pad_id(model)
        if is_open and env.FULL_TOKENIZER_NAME in self.companions:
            pad_id = Tokenizer(self.files).pad_id()
            if pad_id is not None and pad_id < model.config.vocab_size:
                set_pad_id(model, pad_id)

    @property
    def is_quantized(self) -> bool:
        return bool(self.manifest) or is_marked(self._quantization_config) or is_foreign(self._quantization_config)

    def load_float(self) -> Layer:
        with default_device("cpu"):
            model = self.open_float().whole()
        if env.GENERATION_CONFIG_NAME in self.companions and model.can_generate():
            model.generation_config = read_generation_config(self.companions[env.GENERATION_CONFIG_NAME])
        move(model, paddle.get_device())
        return model

    def load(self) -> Layer:
        if self.manifest is None and is_foreign(self._quantization_config):
            weights = open_weights(self.weights)
            model = self.build_skeleton(weights)
            return build_model(model, import_quantized_folder(model, self.files, weights), self.companions)
        refuse_second_model(self.manifest_path().parent)
        return super().load()

    def contents_for(self, model: Layer, contents: QuantizedState) -> QuantizedState:
        return rename_for_class(model, contents.manifest, contents.tensors)
