"""Connects one PaddleNLP model to our workflows: how to run it, fuse it, export it, and save it once it is quantized.

The *fused path* runs all transformer blocks in one native call. A family has one if its architecture table, which names
the layers of a block, has a *fused description*. `companions` are the tokenizer and config files, by name.
"""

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
from ...importers.companions import load_generation_config, read_class_names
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
from .runner import PaddleNLPRunner, describe_text_model, find_class_task, find_task, has_decoder, must_run_without_mask
from .transformer import HOST_PACKAGES, PaddleNLPTransformer

_GRAPH_INPUTS = ("input_ids", "token_type_ids", "attention_mask")
# By class name, the sublayers whose weights that class reads without calling them.
_READ_DIRECTLY = {"MobileBertLMPredictionHead": ("decoder", "dense"), "ErnieForGeneration": ("word_emb",)}


class PaddleNLPAdapter(Adapter):
    """What our workflows need to know about a loaded PaddleNLP model. It has nothing to do with LoRA adapters."""

    host_name = "PaddleNLP"
    task_layers = ("classifier", "classifier.out_proj", "score", "qa_outputs", "linear")
    keeps_convolutions = True
    takes_inputs_by_name = True

    def __init__(self, model: Layer) -> None:
        super().__init__(model)
        # the config instance may have Hugging Face's name for the family
        self.family = type(model.config).model_type or type(model).__name__
        self.base_path = model.base_model_prefix if model.base_model_prefix in model._sub_layers else ""
        self._table: Architecture | None = plugins.registry("architectures").get(self.family)

    def expose_heads(self) -> None:
        """Gives a layer to each LM head that PaddleNLP computes as a bare matmul, so that it can be quantized."""
        expose_heads(self.model)

    def layers_read_directly(self) -> Collection[Layer]:
        """Returns the layers that stay in float because the model reads their weights without calling them."""
        layers = find_unused_heads(self.model)
        for owner in self.model.sublayers(include_self=True):
            layers += [sublayer(owner, path) for path in _READ_DIRECTLY.get(type(owner).__name__, ())]
        return layers

    def has_outliers_in_vocabulary(self) -> bool:
        """Returns whether the embedding and the LM head need finer scales, and the head's input more than 8 bits."""
        # In t5-small, flan-t5-small and distilgpt2, plain int8 loses more in those two than in all the blocks together.
        return self.family in ("t5", "mt5", "ErnieCode", "gpt")

    def runner(self, companions: Mapping[str, Path] | None = None) -> Runner:
        """Returns the object that calls the model on samples, for calibration and evaluation."""
        if not getattr(self.model.config, "vocab_size", None):
            return super().runner()
        # The families with a fused description are known to take a mask of ones and zeros.
        takes_mask = (
            self._table is not None and has_fused_description(self._table) and not must_run_without_mask(self.model)
        )
        text_model = describe_text_model(self.model, self._find_transformer(), companions or {})
        return PaddleNLPRunner(self.model, text_model, takes_mask)

    def tables(self) -> list[BoundTable]:
        """Returns the family's architecture table, or else the tables of any layers whose classes have one."""
        if self._table is None:
            return super().tables()
        return [BoundTable(self._table, self.base_path, getattr(self.model.config, "num_attention_heads", None))]

    def transformer(self) -> Transformer:
        """Returns the model as the fused path sees it. Raises NotFusable if the model cannot take that path."""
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
        """Overrides the model's methods, so that its forward pass and its generation take the fused path."""
        table = fusion.transformer.table
        methods: list[Any] = [prepare_attention_mask_for_generation, generation.reorder_cache, greedy_search, sample]
        if table.name == "opt":  # it prepares its own inputs, under other names
            install_decoder(fusion, opt_forward, methods)
        elif table.causal:
            install_decoder(fusion, decoder_forward, [*methods, generation.prepare_inputs_for_generation])
        else:
            install_encoder(fusion)

    def call_with_test_input(self, transformer: Transformer) -> None:
        """Calls the whole model as a user would, on the few tokens with which the fused path is checked."""
        assert isinstance(transformer, TextTransformer)
        self.runner().run([transformer.trial_tokens()])

    def describe_fused_path(self) -> str:
        if has_decoder(self.model):
            return f"every block of the {self.family} encoder runs in one native call, and its decoder layer by layer"
        return super().describe_fused_path()

    def prepare_for_users(self) -> None:
        """Prepares a quantized model for its users: it gets our `save_pretrained`, and our fixes to its methods."""
        model = self.model
        # A user's own `save_pretrained` is kept, since it calls PaddleNLP's method, which we have patched.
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
        """Returns, as text, all that decides what the model computes besides its tensors."""
        return self.model.config.to_json_string()

    def write_config(self, folder: Path) -> dict[str, Any]:
        """Writes config.json, marked as quantized. Returns the settings that must not change afterwards."""
        config = json.loads(self.model.config.to_json_string(saving_file=True))
        config["architectures"] = [type(self.model).__name__]
        config["dtype"] = "float32"
        config["quantization_config"] = CONFIG_MARKER
        write_json(folder / env.CONFIG_NAME, config)
        return {name: value for name, value in config.items() if decides_computation(name)}

    def portable_config(self) -> dict[str, Any]:
        """Returns the model's config in Hugging Face's terms, for exports."""
        config = to_hugging_face_config(self.model, self._find_transformer())
        if "Classification" in type(self.model).__name__:
            state = find_state(self.model)
            labels = read_class_names(self.model, state.companions if state else {})
            config["id2label"] = {str(index): label for index, label in labels.items()}
            config["label2id"] = {label: index for index, label in labels.items()}
        return config

    def input_specs(self) -> list[InputSpec]:
        """Returns the inputs of the model's exported graph. Raises for a language model."""
        if find_task(self.model) is LANGUAGE_MODEL:
            raise QuantizationError(
                "A language model does not export as a graph. Use its folder. Some families also export as "
                "gguf, compressed-tensors or awq."
            )
        parameters = inspect.signature(type(self.model).forward).parameters
        return [InputSpec([None, None], "int64", name) for name in _GRAPH_INPUTS if name in parameters]

    def output_names(self) -> Sequence[str]:
        """Returns the names that PaddleNLP's own output classes give the model's outputs."""
        if self.model.base_model is self.model:
            return ("last_hidden_state", "pooler_output") if hasattr(self.model, "pooler") else ("last_hidden_state",)
        if hasattr(self.model, "linear_start"):  # the UIE classes
            return ("start_prob", "end_prob")
        return ("start_logits", "end_logits") if find_task(self.model) is SPAN_EXTRACTION else ("logits",)

    def sentence_head(self, companions: Mapping[str, Path]) -> Layer | None:
        return describe_text_model(self.model, None, companions).pool if self.model.base_model is self.model else None

    def for_export(self) -> Layer:
        """Returns a copy of the model to trace into a graph, which returns plain tensors and no KV cache."""
        # A graph is traced from PaddleNLP's own code, without our overrides.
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
    """Sets an option to False in all the model's configs. For example, Hugging Face's encoders have `use_cache` on."""
    for layer in model.sublayers(include_self=True):
        if hasattr(getattr(layer, "config", None), option):
            setattr(layer.config, option, False)


def save_quantized(model: Layer, save_dir: ModelName, is_main_process: bool = True, *args: Any, **kwargs: Any) -> None:
    """Replaces `save_pretrained` on a quantized model. It writes a quantized folder, with its manifest."""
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
    user_files = staging.foreign_files()  # such as a tokenizer that the user saved there first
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
    """Writes each layer's format (the plan) beside the checkpoint of a model in QAT, and does nothing for any other.

    `quantize` needs that file to know what the learned scales are for.
    """
    state = find_state(model)
    if state and state.preparation and os.path.isdir(save_dir):
        plan = state.manifest.as_json()
        if state.preparation.recipe.calib is not None:  # the manifest has no trace of data that is in memory
            plan["recipe"]["calib"] = YOUR_DATA
        write_json(Path(save_dir, TRAINING_PLAN_NAME), plan)
