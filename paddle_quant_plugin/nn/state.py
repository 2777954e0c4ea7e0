"""All that we remember about a model, in one object that is copied along with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle.nn import Layer

if TYPE_CHECKING:
    from ..manifest import Manifest
    from .fused.fusion import Fusion

_ATTRIBUTE = "_paddle_quant"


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
        tower: The fused path of a vision tower that feeds it. `why_not_fused` also says why a known tower has none.
        preparation: It is there while the model is calibrated by hooks or trained with fake quantization.
    """

    manifest: "Manifest"
    companions: Mapping[str, Path] = field(default_factory=dict)
    fusion: "Fusion | None" = None
    tower: "Fusion | None" = None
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
        return [fusion for fusion in (self.tower, self.fusion) if fusion]

    def attach(self, layer: Layer) -> None:
        vars(layer)[_ATTRIBUTE] = self


def find_state(layer: Layer) -> ModelState | None:
    return vars(layer).get(_ATTRIBUTE)


def state_of(layer: Layer) -> ModelState:
    return vars(layer)[_ATTRIBUTE]


def is_being_prepared(model: Layer) -> bool:
    states = map(find_state, model.sublayers(include_self=True))
    return any(state and state.preparation for state in states)
