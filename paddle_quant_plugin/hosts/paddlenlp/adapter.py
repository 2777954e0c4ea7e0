"""Connects one PaddleNLP model to the workflows: its fused path, its exports, and saving it once it is quantized."""

import inspect
import json
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from paddle.nn import Layer
from paddle.static import InputSpec
from paddlenlp.transformers.utils import convert_file_size_to_int
from paddlenlp.utils import env

from ... import plugins
from ...architectures.tables import Architecture, BoundTable, has_fused_description
from ...checkpoints.assemble import disassemble
from ...checkpoints.weight_files import SHARD_BYTES
from ...errors import QuantizationError
from ...evaluation.tasks import LANGUAGE_MODEL, SEQUENCE_CLASSIFICATION, SPAN_EXTRACTION
from ...importers.companions import ESSENTIAL_FILES, load_generation_config
from ...importers.folder_kinds import CONFIG_MARKER, ModelName
from ...importers.hugging_face.attention import prepare_attention_mask_for_generation
from ...importers.hugging_face.config import (
    AS_IN_TRANSFORMERS,
    decides_computation,
    has_invented_pad_id,
    to_hugging_face_config,
)
from ...nn.copying import copy_model
from ...nn.fused.change_detection import is_users_function
from ...nn.fused.decoder import decoder_forward, install_decoder
from ...nn.fused.fusion import Fusion
from ...nn.fused.transformer import NotFusable, TextTransformer, Transformer, bind_transformer
from ...nn.state import find_state, get_state
from ...nn.surgery import has_override, override, sublayer
from ...result_files import TRAINING_PLAN_NAME, YOUR_DATA
from ...runtime.model_folders import write_json
from ...runtime.staging import Staging, scratch_folder
from ...workflows.dynamic.adapter import Adapter, get_adapter
from ...workflows.dynamic.building import write_folder
from ...workflows.dynamic.runner import Runner
from ..fused_generate import greedy_search, sample
from ..patches import PADDLENLP_MODELS
from ..patching import is_active
from . import generation
from .bare_heads import expose_heads, find_unused_heads, restore_float_weights
from .encoder import install_encoder
from .forwards import classify_by_last_token, opt_forward, speed_up_t5
from .runner import PaddleNLPRunner, describe_text_model, find_class_task, find_task, has_decoder, masks_itself
from .transformer import HOST_PACKAGES, PaddleNLPTransformer

_GRAPH_INPUTS = ("input_ids", "token_type_ids", "attention_mask")
# Each of these classes computes with the weights of these sublayers, and does not call them.
_READ_DIRECTLY = {"MobileBertLMPredictionHead": ("decoder", "dense"), "ErnieForGeneration": ("word_emb",)}


class PaddleNLPAdapter(Adapter):
    host_name = "PaddleNLP"
    task_layers = ("classifier", "classifier.out_proj", "score", "qa_outputs", "linear")
    keeps_convolutions = True
    takes_inputs_by_name = True

    def __init__(self, model: Layer) -> None:
        super().__init__(model)
        self.family = type(model.config).model_type or type(model).__name__  # the instance may have Hugging Face's word
        self.base_path = model.base_model_prefix if model.base_model_prefix in model._sub_layers else ""
        self._table: Architecture | None = plugins.registry("architectures").get(self.family)

    def expose_heads(self) -> None:
        expose_heads(self.model)

    def layers_read_directly(self) -> Collection[Layer]:
        layers = find_unused_heads(self.model)
        for owner in self.model.sublayers(include_self=True):
            layers += [sublayer(owner, path) for path in _READ_DIRECTLY.get(type(owner).__name__, ())]
        return layers

    def has_outliers_in_vocabulary(self) -> bool:
        # In t5-small and flan-t5-small, plain int8 loses more there than in all the blocks together.
        return self.family in ("t5", "mt5", "ErnieCode")

    def runner(self, companions: Mapping[str, Path] | None = None) -> Runner:
        if not getattr(self.model.config, "vocab_size", None):
            return super().runner()
        # The families with a fused description are known to take a mask of ones and zeros.
        takes_mask = self._table is not None and has_fused_description(self._table) and not masks_itself(self.model)
        text_model = describe_text_model(self.model, self._find_transformer(), companions or {})
        return PaddleNLPRunner(self.model, text_model, takes_mask)

    def tables(self) -> list[BoundTable]:
        if self._table is None:
            return super().tables()
        return [BoundTable(self._table, self.base_path, getattr(self.model.config, "num_attention_heads", None))]

    def transformer(self) -> Transformer:
        if self._table is None:
            return super().transformer()
        if not has_fused_description(self._table):
            raise NotFusable(f"the {self.family} table has no fused description")
        return bind_transformer(PaddleNLPTransformer, self.model, self.tables()[0])

    def _find_transformer(self) -> Transformer | None:
        try:
            return self.transformer()
        except NotFusable:
            return None

    def install(self, fusion: Fusion) -> None:
        table = fusion.transformer.table
        methods: list[Any] = [prepare_attention_mask_for_generation, generation.reorder_cache, greedy_search, sample]
        if table.name == "opt":  # it prepares its own inputs, under other names
            install_decoder(fusion, opt_forward, methods)
        elif table.causal:
            install_decoder(fusion, decoder_forward, [*methods, generation.prepare_inputs_for_generation])
        else:
            install_encoder(fusion)

    def call_on_trial(self, transformer: Transformer) -> None:
        assert isinstance(transformer, TextTransformer)
        self.runner().run([transformer.trial_tokens()])

    def describe_fused_path(self) -> str:
        if has_decoder(self.model):
            return f"every block of the {self.family} encoder runs in one native call, and its decoder layer by layer"
        return super().describe_fused_path()

    def adopt(self) -> None:
        model = self.model
        # A user's own method ends in the host's, which the patch has taught about quantized models.
        if not (is_active(PADDLENLP_MODELS) and is_users_function(type(model).save_pretrained, HOST_PACKAGES)):
            override(model, "save_pretrained", save_quantized)
        restore_float_weights(model)
        speed_up_t5(model)
        is_decoder_classifier = find_class_task(type(model)) is SEQUENCE_CLASSIFICATION and "score" in model._sub_layers
        if is_decoder_classifier and getattr(model.config, AS_IN_TRANSFORMERS, False):
            classify_by_last_token(model)
        load_generation_config(model, get_state(model).companions)
        if model.can_generate() and find_task(model) is LANGUAGE_MODEL:
            override(model, "generate", generation.generate)
            override(model, "get_logits_processor", generation.get_logits_processor)
            if has_invented_pad_id(model.config):  # `generate` would hide that token wherever a prompt has it
                model.config.pad_token_id = None
            if model.generation_config and model.generation_config._from_model_config:
                model.generation_config.pad_token_id = model.config.pad_token_id

    def settings(self) -> str:
        return self.model.config.to_json_string()

    def write_config(self, folder: Path) -> dict[str, Any]:
        config = json.loads(self.model.config.to_json_string(saving_file=True))
        config["architectures"] = [type(self.model).__name__]
        config["dtype"] = "float32"
        config["quantization_config"] = CONFIG_MARKER
        write_json(folder / env.CONFIG_NAME, config)
        return {name: value for name, value in config.items() if decides_computation(name)}

    def portable_config(self) -> dict[str, Any]:
        return to_hugging_face_config(self.model, self._find_transformer())

    def input_specs(self) -> list[InputSpec]:
        if find_task(self.model) is LANGUAGE_MODEL:
            raise QuantizationError(
                "A language model does not export as a graph. Use its folder. Some families also export as "
                "compressed-tensors or awq."
            )
        parameters = inspect.signature(type(self.model).forward).parameters
        return [InputSpec([None, None], "int64", name) for name in _GRAPH_INPUTS if name in parameters]

    def output_names(self) -> Sequence[str]:
        """Returns the names that the host's own output classes give the model's outputs."""
        if self.model.base_model is self.model:
            return ("last_hidden_state", "pooler_output") if hasattr(self.model, "pooler") else ("last_hidden_state",)
        if hasattr(self.model, "linear_start"):  # the UIE classes
            return ("start_prob", "end_prob")
        return ("start_logits", "end_logits") if find_task(self.model) is SPAN_EXTRACTION else ("logits",)

    def exported_files(self, companions: Mapping[str, Path]) -> dict[str, Path]:
        return super().exported_files({name: path for name, path in companions.items() if name in ESSENTIAL_FILES})

    def for_export(self) -> Layer:
        # A graph is traced from the host's own code, without our overrides.
        if "score" in self.model._sub_layers and has_override(self.model.score, "forward"):
            raise QuantizationError(
                f"A graph of this {type(self.model).__name__} would score a padding token. Run it in Python."
            )
        model = copy_model(self.model)
        restore_float_weights(model, everywhere=True)
        switch_off(model, "use_cache")
        switch_off(model, "return_dict")
        return model


def switch_off(model: Layer, option: str) -> None:
    """Sets an option to False in all the model's configs. Hugging Face's encoders have `use_cache` on, for one."""
    for layer in model.sublayers(include_self=True):
        if hasattr(getattr(layer, "config", None), option):
            setattr(layer.config, option, False)


def save_quantized(model: Layer, save_dir: ModelName, is_main_process: bool = True, *args: Any, **kwargs: Any) -> None:
    """Replaces `save_pretrained` on a quantized model, and writes the model as a result."""
    if not is_main_process:
        return
    state = find_state(model)
    if state is None:
        raise QuantizationError(
            f"This {type(model).__name__} was not quantized as a model of its own, so it has no folder to save. "
            "Save the model that quantize or from_pretrained returned."
        )
    staging = Staging(Path(save_dir), overwrite=True)
    staging.check()
    user_files = staging.foreign()  # such as a tokenizer that the user saved there first
    shard_bytes = convert_file_size_to_int(kwargs.get("max_shard_size", SHARD_BYTES))
    replaceable = (env.CONFIG_NAME, env.GENERATION_CONFIG_NAME)
    with scratch_folder() as scratch, staging.publishing(replaceable) as folder:
        if hasattr(state.tokenizer, "save_pretrained"):
            state.tokenizer.save_pretrained(str(scratch))
        present = {name: path for name, path in state.companions.items() if path.exists()}
        present |= {path.name: path for path in scratch.iterdir()}
        companions = {name: path for name, path in present.items() if name.partition("/")[0] not in user_files}
        write_folder(folder, get_adapter(model), state.manifest, disassemble(model), companions, shard_bytes)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)


def save_training_plan(model: Layer, save_dir: ModelName) -> None:
    """Writes the plan beside a checkpoint of a model in QAT. `quantize` needs it to know what the scales are for."""
    state = find_state(model)
    if state and state.preparation and os.path.isdir(save_dir):
        plan = state.manifest.as_json()
        if state.preparation.recipe.calib is not None:  # the manifest has no trace of data that is in memory
            plan["recipe"]["calib"] = YOUR_DATA
        write_json(Path(save_dir, TRAINING_PLAN_NAME), plan)
