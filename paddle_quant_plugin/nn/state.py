"""All that we remember about a model, in one object that is copied along with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle.nn import Layer

from ..errors import QuantizationError
from .layers import ROTATED
from .surgery import overridden, override

if TYPE_CHECKING:
    from ..manifest import Manifest
    from .fused.fusion import Fusion

_ATTRIBUTE = "_paddle_quant"

_NAMES = ("set_state_dict", "set_dict", "load_dict")
_PACKED = "qweight"


@dataclass(frozen=True)
class _GivenTokenizer:
    """Copies of a model share it, and a pickle does without, since one with a chat template can be neither."""

    tokenizer: Any

    def __deepcopy__(self, memo: dict) -> "_GivenTokenizer":
        return self

    def __reduce__(self) -> tuple[type, tuple]:
        return _GivenTokenizer, (None,)


@dataclass
class ModelState:
    """The state of a quantized model, or of one that is being prepared for it.

    Attributes:
        companions: The tokenizer's and other files that are saved with it, by name.
        fusion: The fused path. Without one, `why_not_fused` says why.
        vision encoder: The fused path of a vision encoder that feeds it.
        preparation: It is there while the model is calibrated by hooks or trained with fake quantization.
    """

    manifest: "Manifest"
    companions: Mapping[str, Path] = field(default_factory=dict)
    fusion: "Fusion | None" = None
    vision_encoder: "Fusion | None" = None
    why_not_fused: str = ""
    preparation: Any = None
    _given: _GivenTokenizer = _GivenTokenizer(None)

    @property
    def tokenizer(self) -> Any:
        """The one that the caller gave, which is saved with the model."""
        return self._given.tokenizer

    def keep_tokenizer(self, tokenizer: Any) -> None:
        self._given = _GivenTokenizer(tokenizer)

    def fusions(self) -> list["Fusion"]:
        return [fusion for fusion in (self.vision_encoder, self.fusion) if fusion]

    def attach(self, layer: Layer) -> None:
        vars(layer)[_ATTRIBUTE] = self


def find_state(layer: Layer) -> ModelState | None:
    return vars(layer).get(_ATTRIBUTE)


def state_of(layer: Layer) -> ModelState:
    return vars(layer)[_ATTRIBUTE]


def is_being_prepared(model: Layer) -> bool:
    states = map(find_state, model.sublayers(include_self=True))
    return any(state and state.preparation for state in states)


def guard_state_dicts(model: Layer) -> None:
    for name in _NAMES:
        override(model, name, _set_state_dict)


def _set_state_dict(model: Layer, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Norms that arrive without the weights beside them would undo the scales that are folded into both."""
    own = model.state_dict()
    for name, tensor in own.items():
        if not name.endswith(_PACKED):
            continue
        given = state_dict.get(name)
        if given is None and name.removesuffix(_PACKED) + "weight" in state_dict:
            raise QuantizationError(
                "A quantized model takes no float weights. Load them into the float model, and quantize that."
            )
        mark = name.removesuffix(_PACKED) + ROTATED
        if given is not None and (list(given.shape) != list(tensor.shape) or (mark in own) != (mark in state_dict)):
            raise QuantizationError(f"The state dict has {name} of another size or recipe than this model.")
    return overridden(model, "set_state_dict")(state_dict, *args, **kwargs)
