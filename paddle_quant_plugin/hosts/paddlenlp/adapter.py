"""What is known about one PaddleNLP model."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from paddle.nn import Layer
from paddle.static import InputSpec
from paddlenlp.utils import env

from ... import plugins
from ...architectures.tables import Architecture, BoundTable, has_fused_description
from ...errors import QuantizationError
from ...evaluation.tasks import LANGUAGE_MODEL, SEQUENCE_CLASSIFICATION, SPAN_EXTRACTION
from ...importers.attention import prepare_attention_mask_for_generation
from ...importers.companions import ESSENTIAL
from ...importers.generation_config import read_generation_config
from ...importers.hugging_face.config import AS_IN_TRANSFORMERS, has_invented_pad_id, portable_config
from ...importers.hugging_face.validation import decides_computation
from ...nn.copying import copy_of
from ...nn.fused.change_detection import is_users
from ...nn.fused.decoder_forward import decoder_forward, install_decoder
from ...nn.fused.fusion import Fusion
from ...nn.fused.transformer import NotFusable, TextTransformer, Transformer, bind
from ...nn.state import state_of
from ...nn.surgery import override, own_method, sublayer
from ...runtime.json_io import write_json
from ...workflows.dynamic.adapter import Adapter
from ...workflows.dynamic.runner import Runner
from ...workflows.dynamic.text_model import TextModel
from ..generate import greedy_search, sample
from ..patches import PADDLENLP_MODELS
from ..patching import is_active
from . import generation
from .bare_heads import expose_heads, restore_float_weights, unused_heads
from .encoder_forward import encoder_forward
from .encoder_heads import proven_forward
from .inputs import has_decoder, masks_itself
from .last_token import classify_by_last_token, refuse_export
from .opt import opt_forward
from .runner import PaddleNLPRunner, describe_text_model, task_of, task_of_class
from .saving import save_pretrained
from .skeleton import stored_config, switch_off
from .t5 import shorten_t5
from .transformer import HOST_PACKAGES, PaddleNLPTransformer

_GRAPH_INPUTS = ("input_ids", "token_type_ids", "attention_mask")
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
        self._table: Architecture | None = plugins.provided("architectures").get(self.family)

    def expose_heads(self) -> None:
        expose_heads(self.model)

    def layers_read_directly(self) -> Collection[Layer]:
        layers = unused_heads(self.model)
        for owner in self.model.sublayers(include_self=True):
            layers += [sublayer(owner, path) for path in _READ_DIRECTLY.get(type(owner).__name__, ())]
        return layers

    def has_outliers_in_vocabulary(self) -> bool:
        """In t5-small and flan-t5-small, plain int8 there loses more than in all the blocks together."""
        return self.family in ("t5", "mt5", "ErnieCode")

    def runner(self, companions: Mapping[str, Path] | None = None) -> Runner:
        if not getattr(self.model.config, "vocab_size", None):
            return super().runner()
        # The families with a fused description are known to take a mask of ones and zeros.
        is_described = self._table is not None and has_fused_description(self._table)
        return PaddleNLPRunner(self.model, self.text_model(companions), is_described and not masks_itself(self.model))

    def text_model(self, companions: Mapping[str, Path] | None = None) -> TextModel:
        return describe_text_model(self.model, self._transformer_or_none(), companions or {})

    def tables(self) -> list[BoundTable]:
        if self._table is None:
            return super().tables()
        return [BoundTable(self._table, self.base_path, getattr(self.model.config, "num_attention_heads", None))]

    def transformer(self) -> Transformer:
        if self._table is None:
            return super().transformer()
        if not has_fused_description(self._table):
            raise NotFusable(f"the {self.family} table has no fused description")
        return bind(PaddleNLPTransformer, self.model, self.tables()[0])

    def _transformer_or_none(self) -> Transformer | None:
        try:
            return self.transformer()
        except NotFusable:
            return None

    def install(self, fusion: Fusion) -> None:
        transformer = fusion.transformer
        methods: list[Callable] = [
            prepare_attention_mask_for_generation,
            generation.reorder_cache,
            greedy_search,
            sample,
        ]
        if transformer.table.name == "opt":  # it prepares its own inputs, under other names
            install_decoder(fusion, opt_forward, methods)
        elif transformer.table.causal:
            install_decoder(fusion, decoder_forward, [*methods, generation.prepare_inputs_for_generation])
        else:
            _install_encoder(fusion)

    def call_on_trial(self, transformer: Transformer) -> None:
        assert isinstance(transformer, TextTransformer)
        self.runner().run([transformer.trial_tokens()])

    def describe_fused_path(self) -> str:
        if has_decoder(self.model):
            return f"every block of the {self.family} encoder runs in one native call, and its decoder layer by layer"
        return super().describe_fused_path()

    def adopt(self) -> None:
        adopt(self.model)

    def settings(self) -> str:
        return self.model.config.to_json_string()

    def write_config(self, folder: Path) -> dict[str, Any]:
        config = stored_config(self.model)
        write_json(folder / env.CONFIG_NAME, config)
        return {name: value for name, value in config.items() if decides_computation(name)}

    def portable_config(self) -> dict[str, Any]:
        return portable_config(self.model, self._transformer_or_none())

    def input_specs(self) -> list[InputSpec]:
        if task_of(self.model) is LANGUAGE_MODEL:
            raise QuantizationError(
                "A language model does not export as a graph. Use its folder. Some families also export as "
                "compressed-tensors or awq."
            )
        taken = inspect.signature(type(self.model).forward).parameters
        return [InputSpec([None, None], "int64", name) for name in _GRAPH_INPUTS if name in taken]

    def output_names(self) -> Sequence[str]:
        """Those of the host's own output classes."""
        if self.model.base_model is self.model:
            return ("last_hidden_state", "pooler_output") if hasattr(self.model, "pooler") else ("last_hidden_state",)
        if hasattr(self.model, "linear_start"):  # the UIE classes
            return ("start_prob", "end_prob")
        return ("start_logits", "end_logits") if task_of(self.model) is SPAN_EXTRACTION else ("logits",)

    def exported_files(self, companions: Mapping[str, Path]) -> dict[str, Path]:
        return super().exported_files({name: path for name, path in companions.items() if name in ESSENTIAL})

    def for_export(self) -> Layer:
        refuse_export(self.model)
        model = copy_of(self.model)
        restore_float_weights(model, everywhere=True)  # a graph is traced from the host's own code
        switch_off(model, "use_cache")
        switch_off(model, "return_dict")
        return model


def adopt(model: Layer) -> None:
    # A user's own method ends in the host's, which the start-up hook has taught about quantized models.
    if not (is_active(PADDLENLP_MODELS) and is_users(type(model).save_pretrained, HOST_PACKAGES)):
        override(model, "save_pretrained", save_pretrained)
    restore_float_weights(model)
    shorten_t5(model)
    if getattr(model.config, AS_IN_TRANSFORMERS, False) and _is_decoders_classifier(model):
        classify_by_last_token(model)
    if not model.can_generate():
        return
    path = state_of(model).companions.get(env.GENERATION_CONFIG_NAME)
    if path and path.exists():
        model.generation_config = read_generation_config(path)
    if task_of(model) is LANGUAGE_MODEL:
        override(model, "generate", generation.generate)
        override(model, "get_logits_processor", generation.get_logits_processor)
        _forget_invented_pad_id(model)


def _is_decoders_classifier(model: Layer) -> bool:
    return task_of_class(type(model)) is SEQUENCE_CLASSIFICATION and "score" in model._sub_layers


def _forget_invented_pad_id(model: Layer) -> None:
    """`generate` would hide that token wherever a prompt has it."""
    if has_invented_pad_id(model.config):
        model.config.pad_token_id = None
    generation = model.generation_config
    if generation and generation._from_model_config:
        generation.pad_token_id = model.config.pad_token_id


def _install_encoder(fusion: Fusion) -> None:
    transformer = fusion.transformer
    fusion.override(transformer.stack_owner, "forward", encoder_forward)
    for owner in dict.fromkeys([transformer.base, transformer.model]):  # a model without a head is its own base
        if own_method(owner, "forward") or is_users(type(owner).forward, transformer.host_packages):
            continue
        on_arrays = proven_forward(transformer, owner)
        if on_arrays:
            fusion.override(owner, "forward", on_arrays.forward)
