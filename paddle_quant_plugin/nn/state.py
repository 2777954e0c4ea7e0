"""All that we remember about a model, in one object that is copied along with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle.nn import Layer

from ..errors import QuantizationError
from .layers import ROTATED
from .surgery import original_method, override

if TYPE_CHECKING:
    from ..manifest import Manifest
    from .fused.fusion import Fusion

_ATTRIBUTE = "_paddle_quant"
_PACKED_WEIGHT = "qweight"


@dataclass(frozen=True)
class _SharedTokenizer:
    """A tokenizer that a model's copies share and its pickles omit: with a chat template, it can be put in neither."""

    tokenizer: Any

    def __deepcopy__(self, memo: dict) -> "_SharedTokenizer":
        return self

    def __reduce__(self) -> tuple[type, tuple]:
        return _SharedTokenizer, (None,)


@dataclass
class ModelState:
    """The state of a quantized model, or of one that is being prepared for it.

    Attributes:
        companions: The tokenizer's and other files that are saved with it, by name.
        fusion: The fused path. Without one, `why_not_fused` says why.
        vision_encoder: The fused path of a vision encoder that feeds it.
        preparation: The `Preparation`, while the model is calibrated by hooks or trained with fake quantization.
    """

    manifest: "Manifest"
    companions: Mapping[str, Path] = field(default_factory=dict)
    fusion: "Fusion | None" = None
    vision_encoder: "Fusion | None" = None
    why_not_fused: str = ""
    preparation: Any = None
    _tokenizer: _SharedTokenizer = _SharedTokenizer(None)

    @property
    def tokenizer(self) -> Any:
        """Returns the tokenizer that the caller gave, which is saved with the model."""
        return self._tokenizer.tokenizer

    def keep_tokenizer(self, tokenizer: Any) -> None:
        self._tokenizer = _SharedTokenizer(tokenizer)

    def fusions(self) -> list["Fusion"]:
        return [fusion for fusion in (self.vision_encoder, self.fusion) if fusion]

    def attach(self, layer: Layer) -> None:
        vars(layer)[_ATTRIBUTE] = self


def find_state(layer: Layer) -> ModelState | None:
    return vars(layer).get(_ATTRIBUTE)


def get_state(layer: Layer) -> ModelState:
    return vars(layer)[_ATTRIBUTE]


def is_being_prepared(model: Layer) -> bool:
    """Returns whether any part of the model is being calibrated or trained, and is not yet converted."""
    states = map(find_state, model.sublayers(include_self=True))
    return any(state and state.preparation for state in states)


def guard_state_dicts(model: Layer) -> None:
    """Makes a quantized model refuse the state dict of a float model, or of another recipe."""
    for name in ("set_state_dict", "set_dict", "load_dict"):
        override(model, name, _set_state_dict)


def _set_state_dict(model: Layer, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Loads a state dict that fits. Norms without their weights would undo the scales that are folded into both."""
    own = model.state_dict()
    for name, tensor in own.items():
        if not name.endswith(_PACKED_WEIGHT):
            continue
        given = state_dict.get(name)
        if given is None and name.removesuffix(_PACKED_WEIGHT) + "weight" in state_dict:
            raise QuantizationError(
                "A quantized model takes no float weights. Load them into the float model, and quantize that."
            )
        mark = name.removesuffix(_PACKED_WEIGHT) + ROTATED
        if given is not None and (list(given.shape) != list(tensor.shape) or (mark in own) != (mark in state_dict)):
            raise QuantizationError(f"The state dict has {name} of another size or recipe than this model.")
    return original_method(model, "set_state_dict")(state_dict, *args, **kwargs)
