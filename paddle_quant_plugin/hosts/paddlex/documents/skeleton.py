"""Builds a document model without its weights, and without the layers that no answer passes through."""

from collections.abc import Mapping
from pathlib import Path

from paddle.nn import Layer
from paddlex.inference.models.common.transformers.generation import GenerationConfig
from paddlex.inference.models.common.transformers.transformers import PretrainedConfig, PretrainedModel

from ....errors import QuantizationError
from ....nn.surgery import sublayer
from ....runtime.documents import read_json
from ...lazy_building import require_buildable, set_up_for_one_cpu, without_weights
from ...patches import LAZY_PADDLEX, PADDLEX_ROTARY
from .files import CONFIG_NAME, GENERATION_CONFIG_NAME, without_marks

# PaddleOCR-VL interpolates its other table of positions, and pools nothing.
UNUSED_LAYERS = ("visual.vision_model.embeddings.packing_position_embedding", "visual.vision_model.head")
_ACCELERATOR_OPTIONS = ("use_flash_attention", "use_fused_rms_norm", "use_fused_rope", "fuse_rms_norm")


def build_skeleton(owner: type[PretrainedModel], folder: Path, overrides: Mapping[str, object]) -> PretrainedModel:
    """In float32 and eval mode. `overrides` are changes to its configs, as `from_pretrained` takes them."""
    settings = without_marks(read_json(folder / CONFIG_NAME))
    require_buildable(settings)
    try:
        config, keywords = owner.config_class.from_dict(settings, return_unused_kwargs=True, **overrides)
        _set_up_with_parts(config)
        model = without_weights(lambda: owner(config, **keywords), LAZY_PADDLEX, PADDLEX_ROTARY)
    except QuantizationError:
        raise
    except Exception as error:  # whatever a config's values make the host's constructors raise
        raise QuantizationError(
            f"PaddleX cannot build a {owner.__name__} from {folder / CONFIG_NAME} ({error!r}). "
            "Either it is damaged, or it is another model's."
        ) from None
    if (folder / GENERATION_CONFIG_NAME).is_file():
        model.generation_config = GenerationConfig.from_dict(read_json(folder / GENERATION_CONFIG_NAME), **overrides)
    _drop_unused_layers(model)
    model.eval()
    return model


def _set_up_with_parts(config: PretrainedConfig) -> None:
    set_up_for_one_cpu(config, _ACCELERATOR_OPTIONS)
    for part in vars(config).values():
        if isinstance(part, PretrainedConfig):
            _set_up_with_parts(part)


def _drop_unused_layers(model: Layer) -> None:
    present = dict(model.named_sublayers())
    for path in present.keys() & UNUSED_LAYERS:
        parent, _, name = path.rpartition(".")
        delattr(sublayer(model, parent), name)
