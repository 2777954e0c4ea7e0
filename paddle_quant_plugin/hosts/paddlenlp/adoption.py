"""Gives a finished quantized model what PaddleNLP's users expect of it, on either path."""

from paddle.nn import Layer
from paddlenlp.utils import env

from ...evaluation.tasks import LANGUAGE_MODEL, SEQUENCE_CLASSIFICATION
from ...nn.fused.users_code import is_users
from ...nn.state import state_of
from ...nn.surgery import override
from ..patches import PADDLENLP_MODELS
from ..patching import is_active
from . import padded_batches, right_padding
from .bare_heads import restore_float_weights
from .generation_settings import read_generation_config
from .hugging_face_config import AS_IN_TRANSFORMERS, has_invented_pad_id
from .last_token import classify_by_last_token
from .runner import task_of, task_of_class
from .saving import save_pretrained
from .small_layers import shorten_t5
from .transformer import HOST_PACKAGES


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
        override(model, "generate", right_padding.generate)
        override(model, "get_logits_processor", padded_batches.get_logits_processor)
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
