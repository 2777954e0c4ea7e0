"""Opens a PaddleNLP or Hugging Face checkpoint, float or quantized, and serves `from_pretrained` with it."""

import copy
import functools
import logging
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle
import paddlenlp.transformers as zoo
from paddle.nn import Layer
from paddlenlp.taskflow.models import SkepSequenceModel
from paddlenlp.transformers import PretrainedConfig, PretrainedModel
from paddlenlp.utils import env

from ...checkpoints.float_model import FloatModel, already_quantized_error
from ...checkpoints.lazy_tensors import LazyTensor, QuantizedState
from ...checkpoints.weight_files import Weights, open_weights
from ...errors import QuantizationError
from ...evaluation.report import Speed
from ...importers import companions, folder_kinds, tensor_names
from ...importers.folder_kinds import ModelConfig, ModelName, has_our_marker, is_foreign
from ...importers.hugging_face import qwen3_ernie
from ...importers.hugging_face.attention import resize_heads
from ...importers.hugging_face.config import (
    AS_IN_TRANSFORMERS,
    check_settings,
    compute_as_in_transformers,
    may_have_wrong_pad_id,
    translate_config,
)
from ...importers.locate import ModelFiles, locate
from ...importers.lora import LoRA
from ...importers.quantized_folders import import_quantized_folder
from ...importers.sentence_modules import read_sentence_head
from ...importers.tokenizer import Tokenizer, fetch_built_in_tokenizer
from ...manifest import Manifest, read_manifest
from ...nn.surgery import tensor_aliases
from ...nn.tensors import fill, move
from ...nn.trainable import is_training_state
from ...plugin_api import Location
from ...recipe import Recipe, override_recipe
from ...result_files import TRAINING_PLAN_NAME
from ...runtime.devices import default_device
from ...runtime.model_folders import require_own_file
from ...workflows.backend import Backend
from ...workflows.dynamic.adapter import get_adapter
from ...workflows.dynamic.building import build_model, build_on_current_device
from ...workflows.dynamic.source import Checkpoint
from ..skeleton import build_skeleton
from .bare_heads import expose_heads

if TYPE_CHECKING:
    from ...workflows.qat.finishing import LearnedScales

_log = logging.getLogger(__name__)

_FLOAT_ONLY_OPTIONS = ("state_dict", "variant", "ignore_mismatched_sizes")
_NOT_FOR_THE_MODEL = (*folder_kinds.LOADER_OPTIONS, *_FLOAT_ONLY_OPTIONS, "dtype")
# PaddleNLP's names for Hugging Face's classes, where they differ by more than GPT for GPT2.
_CLASS_NAMES = {"GPT2LMHeadModel": "GPTForCausalLM", "BertForPreTraining": "BertModel"}
_OTHER_CLASSES = {"SkepSequenceModel": SkepSequenceModel, **qwen3_ernie.CLASSES}  # not in paddlenlp.transformers
_FUSED_LAYERS = {"fuse_attention_qkv": "qkv_proj", "fuse_attention_ffn": "gate_up_fused_proj"}  # by the config's option


@dataclass(eq=False)
class PaddleNLPCheckpoint(Checkpoint):
    """A text model's files, and how to build the model from them.

    Its `companions` are the tokenizer and config files, by name. A *skeleton* is the model without its weights.

    Attributes:
        location: How the user named the model.
        model_class: The class that `from_pretrained` was called on. By default it is the class that saved the files.
        args: The positional arguments for its constructor.
        overrides: Changes to the config, and keywords for the constructor.
    """

    files: ModelFiles
    location: Location | None = None
    lora: LoRA | None = None
    model_class: type[PretrainedModel] | None = None
    args: Sequence[Any] = ()
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.name = self.files.name
        self.weights = self.files.weights
        self.companions = self.files.companions
        self.manifest = self.files.manifest
        self._quantization_config = self.files.config.get("quantization_config")

    def at(self, folder: Path) -> "PaddleNLPCheckpoint":
        """Returns the checkpoint in another folder."""
        return PaddleNLPCheckpoint(locate(folder))

    @functools.cached_property
    def learned_scales(self) -> "LearnedScales | None":
        """Returns the scales that QAT has learned, or None unless the model was saved during QAT."""
        tensors = {name: each for name, each in open_weights(self.weights).tensors.items() if is_training_state(name)}
        if not tensors:
            return None
        from ...workflows.qat.finishing import LearnedScales

        path = self.weights[0].with_name(TRAINING_PLAN_NAME)
        plan = read_manifest(require_own_file(path, path.parent), Manifest) if path.is_file() else None
        return LearnedScales(self.name, tensors, plan)

    def is_in_training(self) -> bool:
        return self.learned_scales is not None

    def own_recipe(self) -> Recipe | None:
        """Returns the recipe with which QAT was started, if the checkpoint records one."""
        return self.learned_scales.recipe() if self.learned_scales else None

    def open(self, recipe: Recipe, scratch: Path) -> Backend:
        """Returns the backend that quantizes the model: with the scales that QAT has learned, if there are any."""
        # The backends are imported late, because a process that only loads a quantized folder needs no solver.
        if self.learned_scales is None:
            from ...workflows.dynamic.backend import DynamicBackend

            return DynamicBackend(self, recipe, scratch)
        from ...workflows.qat.finishing import FinishingBackend

        return FinishingBackend(self, recipe, scratch, self.learned_scales)

    def provenance(self) -> dict[str, Any]:
        """Returns what the manifest records about this source, so that the float model can be found again."""
        location = self.location or Location(self.name)
        adapter = {"adapter": str(self.lora.folder)} if self.lora else {}
        if self.files.hub:
            return {"name": self.name, "subfolder": location.subfolder, "hub": self.files.hub} | adapter
        weights = os.path.abspath(location.model) if os.path.isfile(location.model) else None
        return {"name": self.name, "weights": weights} | adapter

    def source_files(self) -> list[Path]:
        return [*self.weights, *(self.lora.files if self.lora else ())]

    def files_left_out(self) -> list[str]:
        """Returns the names in a local source folder that we neither read nor copy."""
        return [] if self.files.hub or self.files.is_built_in else super().files_left_out()

    def leave_out(self, names: Collection[str]) -> None:
        """Drops the companion files of these names, unless the model needs them."""
        needless = set(names).difference(companions.ESSENTIAL_FILES, [companions.MODULES_NAME])
        self.companions = {name: path for name, path in self.companions.items() if name not in needless}

    def fetch_tokenizer(self, scratch: Path) -> None:
        """Downloads the tokenizer of a built-in name. Raises if a hub is offline and no tokenizer is cached."""
        if self.files.is_built_in:
            self.companions = self.files.companions = fetch_built_in_tokenizer(self.name, scratch / "tokenizer")
        if self.files.is_offline and not self.has_tokenizer():
            raise QuantizationError(
                f"{self.files.hub} cannot be reached, and the cache has no tokenizer of {self.name}. "
                "Check the connection, or give a folder."
            )

    def time_alone(self, recipe: Recipe) -> Speed:
        from ...workflows.dynamic.result import time_alone

        runner = get_adapter(self.load()).runner(self.companions)
        return time_alone(runner, runner.reader(recipe, self.tokenizer()))

    def has_tokenizer(self) -> bool:
        return any(name in self.files.companions for name in companions.VOCABULARIES)

    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer(self.files) if self.has_tokenizer() else None

    def read_weights(self) -> Weights:
        weights = super().read_weights()
        qwen3_ernie.rename_ernie_tensors(weights, self.files.config)
        return weights

    def build_skeleton(self, weights: Weights) -> Layer:
        model_class = self.model_class or _find_model_class(self.files.config, self.companions)
        settings = copy.deepcopy(self.files.config)
        settings.pop("quantization_config", None)
        settings.pop("torch_dtype", None)
        construct = functools.partial(self._construct, model_class, weights.tensors)
        try:
            companions.check_generation_settings(settings, "The model's config")
            model = build_skeleton(model_class, translate_config(settings), self.overrides, construct)
        except QuantizationError:
            if weights.framework == "pt":  # this names the setting, if one is the cause
                check_settings(self.files.config, model_class.config_class)
            raise
        _finish_initialization(model)
        expose_heads(model)
        compute_as_in_transformers(model)
        model.eval()
        return model

    def _construct(self, model_class: type, keys: Iterable[str], config: PretrainedConfig, /, **keywords: Any) -> Layer:
        """Calls the model's constructor. The `keys` of the checkpoint's tensors show which projections are fused."""
        config.architectures = [model_class.__name__]
        # PaddleNLP fuses or splits the stored projections to suit the config. We set the config to suit them.
        stored_layers = {key.split(".")[-2] for key in keys if "." in key}
        for option, layer in _FUSED_LAYERS.items():
            if hasattr(config, option):
                setattr(config, option, layer in stored_layers)
        model = model_class(config, *(self.args or config["init_args"] or ()), **keywords)
        # PaddleNLP ignores `head_dim`, so a model that it created has the default head size whatever its config says.
        if self.files.config.get(AS_IN_TRANSFORMERS) or "paddlenlp_version" not in self.files.config:
            resize_heads(model)
        return model

    def open_float(self) -> FloatModel:
        """Returns the float model, whose weights are read on demand. Raises if any tool has quantized it already."""
        if has_our_marker(self._quantization_config):
            raise already_quantized_error(f"{self.name} is an output of paddle-quant-plugin")
        for key in ("quant_method", "weight_quantize_algo", "quant_type"):
            if isinstance(self._quantization_config, dict) and self._quantization_config.get(key):
                raise already_quantized_error(f"its config names {self._quantization_config[key]}")
        return super().open_float()

    def match_tensors(self, model: Layer, weights: Weights) -> dict[str, LazyTensor]:
        """Returns the float tensors under the skeleton's names and in its layout, with any LoRA adapter merged in."""
        lora = self.lora
        # PEFT's adapters have the checkpoint's names and layout, and PaddleNLP's adapters those of the model.
        if lora and lora.is_peft:
            find_keys = tensor_names.make_alias_finder(model, [[key] for key in weights.tensors], hugging_face=True)
            weights.tensors = lora.merge(weights.tensors, find_keys)
        tensors = tensor_names.match_checkpoint(model, weights, {**self.files.config, **self.overrides}, self.name)
        if lora and not lora.is_peft:
            find_names = tensor_names.make_alias_finder(model, tensor_aliases(model), hugging_face=False)
            tensors = lora.merge(tensors, find_names)
        if "pad_token_id" not in self.overrides and may_have_wrong_pad_id(model.config):
            self._take_pad_id_from_tokenizer(model)
        return tensors

    def _take_pad_id_from_tokenizer(self, model: PretrainedModel) -> None:
        """Corrects the config's pad id, because PaddleNLP masks that token in a call without a mask, as in Taskflow.

        A BERT with XLM-RoBERTa's vocabulary, such as the multilingual MiniLM, has its first token's id in the config.
        """
        pad_id = Tokenizer(self.files).find_pad_id() if env.FULL_TOKENIZER_NAME in self.companions else None
        if pad_id is None or pad_id >= model.config.vocab_size:
            return
        model.config.pad_token_id = pad_id
        for layer in model.sublayers(include_self=True):
            if "pad_token_id" in vars(layer):
                layer.pad_token_id = pad_id

    @property
    def is_quantized(self) -> bool:
        return bool(self.manifest) or has_our_marker(self._quantization_config) or is_foreign(self._quantization_config)

    def load_float(self) -> Layer:
        """Returns the float model with all its weights, on the current device."""
        with default_device("cpu"):
            model = self.open_float().load_all()
        companions.load_generation_config(model, self.companions)
        move(model, paddle.get_device())
        return model

    def load(self) -> Layer:
        """Builds the quantized model, from our folder or from another tool's AWQ or compressed-tensors folder."""
        if self.manifest is None and is_foreign(self._quantization_config):
            weights = open_weights(self.weights)
            model = self.build_skeleton(weights)
            return build_model(model, import_quantized_folder(model, self.files, weights), self.companions)
        folder_kinds.refuse_second_model(self.manifest_path().parent)
        return super().load()

    def rename_for_model(self, model: Layer, contents: QuantizedState) -> QuantizedState:
        """Returns a quantized folder's manifest and tensors under the names of `model`, whose head may differ."""
        return tensor_names.rename_for_class(model, contents)


def _find_model_class(config: ModelConfig, files: Mapping[str, Path]) -> type[PretrainedModel]:
    """Returns the class that saved the checkpoint with this config and these companion files."""
    listed = config.get("architectures") or [config.get("init_class")]  # PaddleNLP's old configs have `init_class`
    saved_name = listed[0] if isinstance(listed, list) else listed
    if not saved_name:
        raise QuantizationError(
            "The config has no `architectures` that names the model's class. "
            "In Python, call from_pretrained(folder, quantize=...) on the class that saved it."
        )
    name = _CLASS_NAMES.get(str(saved_name), str(saved_name).replace("GPT2", "GPT"))
    found: Any = _OTHER_CLASSES.get(name) or getattr(zoo, name, None)
    is_model_class = isinstance(found, type) and issubclass(found, PretrainedModel)
    if is_model_class:
        # An embedding model's config may still name the class that it was trained from, whose head it lacks.
        is_embedding_model = found.__name__.endswith("ForMaskedLM") and read_sentence_head(files)
        return found.base_model_class if is_embedding_model else found
    if "moe" in name.lower():
        raise qwen3_ernie.mixture_of_experts_error(name)
    raise QuantizationError(
        f"PaddleNLP has no model class {name!r}, so paddle-quant-plugin cannot build this model from its files. "
        "If you have a Paddle class for it, load the model with that, and call paddle_quant_plugin.quantize."
    )


def _finish_initialization(model: PretrainedModel) -> None:
    """Makes the changes that PaddleNLP makes while it initializes weights, a step that a skeleton skips.

    The encoders set their norms' epsilon there, and two families drop their biases.
    """
    drops_biases = model.config.model_type in ("gau_alpha", "roformerv2") and not model.config.use_bias
    for layer in model.sublayers():
        if isinstance(layer, paddle.nn.LayerNorm) or type(layer).__name__ == "Norm":  # "Norm" is RoFormerV2's
            for parameter in layer.parameters():
                if not parameter._is_initialized():
                    fill(parameter, np.ones(parameter.shape, np.float32))
            model._init_weights(layer)
        elif isinstance(layer, paddle.nn.Linear) and drops_biases:
            layer.bias = None


def find_files(name: ModelName, options: Mapping[str, Any], config: ModelConfig | None = None) -> ModelFiles:
    """Finds a model where the keywords of `from_pretrained` say. `config` stands in for its config file."""
    hub = "modelscope" if os.environ.get("from_modelscope") else "auto"  # noqa: SIM112 (PaddleNLP's spelling)
    if options.get("from_hf_hub"):
        hub = "huggingface"
    elif options.get("from_aistudio"):
        hub = "aistudio"
    return locate(name, options.get("subfolder") or "", hub, options.get("cache_dir"), config)


def load_model(
    model_class: Any, name: ModelName, args: tuple, options: Mapping[str, Any], recipe: Recipe | None
) -> Layer:
    """Serves a call of `from_pretrained`, whose keywords are the `options`.

    With a `recipe` it quantizes a float model. Without one it loads a quantized model, or a float Qwen3 or ERNIE 4.5.
    """
    for option in _FLOAT_ONLY_OPTIONS:
        if options.get(option):
            raise QuantizationError(
                f"A quantized model cannot be loaded with {option}. "
                "Load it in float, then call paddle_quant_plugin.quantize on it."
            )
    config = options.get("config")
    if isinstance(config, ModelName):
        config = model_class.config_class.from_pretrained(config)
    if options.get("tensor_parallel_degree", getattr(config, "tensor_parallel_degree", 1)) > 1:
        raise QuantizationError("Quantized models do not run tensor-parallel. Leave tensor_parallel_degree out.")
    dtype = options.get("dtype")
    if dtype and "32" not in str(dtype):
        _log.warning("paddle-quant-plugin builds this model in float32, so dtype=%s has no effect.", dtype)

    files = find_files(name, options, config.to_dict() if config else None)
    if config and not files.manifest:
        # PaddleNLP's config object has dropped most of another tool's settings, so they come from the file.
        settings = folder_kinds.read_quantization_config(folder_kinds.resolve_folder(name, options.get("subfolder")))
        if is_foreign(settings):
            files.config["quantization_config"] = settings
    overrides = {key: value for key, value in options.items() if key not in _NOT_FOR_THE_MODEL}
    location = Location(files.name, options.get("subfolder") or "")
    checkpoint = PaddleNLPCheckpoint(files, location, model_class=model_class, args=args, overrides=overrides)
    if recipe is None and qwen3_ernie.is_our_class(model_class) and not checkpoint.is_quantized:
        return checkpoint.load_float()
    if recipe is None:
        return build_on_current_device(checkpoint.load)
    if checkpoint.learned_scales:
        recipe = override_recipe(checkpoint.own_recipe(), recipe, recipe.model_fields_set)
        return checkpoint.learned_scales.finish(checkpoint, recipe)
    from ...workflows.dynamic.in_memory import quantize_in_memory

    return quantize_in_memory(checkpoint, recipe, is_keyword=True)
