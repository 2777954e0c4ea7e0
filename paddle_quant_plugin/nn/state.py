"""All that we remember about a model, in one object that is copied along with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from paddle.nn import Layer

from ..errors import QuantizationError
from ..numerics.weight import has_4_bit_codes
from .convolution import PACKED_KERNEL, packed_buffers
from .layers import ROTATED
from .surgery import original_method, override

if TYPE_CHECKING:
    from ..manifest import Manifest
    from .fused.fusion import Fusion

_ATTRIBUTE = "_paddle_quant"
_PACKED_WEIGHT = "qweight"


@dataclass(frozen=True)
class _SharedTokenizer:
    """Holds a tokenizer that a model's copies share and its pickles omit.

    A tokenizer with a chat template can be neither deep-copied nor pickled.
    """

    tokenizer: Any

    def __deepcopy__(self, memo: dict) -> "_SharedTokenizer":
        return self

    def __reduce__(self) -> tuple[type, tuple]:
        return _SharedTokenizer, (None,)


@dataclass
class ModelState:
    """The state of a quantized model, or of a float model that is being prepared for quantization.

    Attributes:
        companions: The tokenizer and config files that are saved with the model, by file name.
        fusion: The fused path, which runs all transformer blocks in one native call. If it is None, `why_not_fused`
            says why.
        vision_encoder: The fused path of the model's vision encoder, if it has one.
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
        """Stores this state on the layer, where `find_state` and `get_state` find it."""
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
    """Makes a quantized model refuse the state dict of a float model, or of a model that was quantized differently."""
    for name in ("set_state_dict", "set_dict", "load_dict"):
        override(model, name, _set_state_dict)


def _set_state_dict(model: Layer, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Loads a state dict, unless it holds float or differently quantized weights for a quantized layer.

    Skipping those weights and loading the rest would break the model: the scales of AWQ and SmoothQuant are folded into
    both the norms and the weights, and only the norms would lose them.
    """
    own = model.state_dict()
    state_dict = _pack_convolutions(state_dict, own)
    for name, tensor in own.items():
        if not name.endswith(_PACKED_WEIGHT):
            continue
        given = state_dict.get(name)
        layer = name[: name.rfind(".") + 1]
        if given is None and f"{layer}weight" in state_dict:
            raise QuantizationError(
                "A quantized model takes no float weights. Load them into the float model, and quantize that."
            )
        stored_as = [f"{layer}{each}" for each in (_PACKED_WEIGHT, PACKED_KERNEL, ROTATED)]
        has_other_form = [each in own for each in stored_as] != [each in state_dict for each in stored_as]
        has_other_shape = given is not None and list(given.shape) != list(tensor.shape)
        if has_other_shape or (has_other_form and any(each in state_dict for each in stored_as)):
            raise QuantizationError(f"The state dict has {name} of another size or recipe than this model.")
    return original_method(model, "set_state_dict")(state_dict, *args, **kwargs)


def _pack_convolutions(state_dict: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Migrates a state dict of release 0.1.0, which holds a byte for each code of a 4-bit convolution."""
    migrated = dict(state_dict)
    for layer in (name.removesuffix(PACKED_KERNEL) for name in own if name.endswith(PACKED_KERNEL)):
        codes = migrated.get(layer + _PACKED_WEIGHT)
        if codes is not None and has_4_bit_codes(np.asarray(codes)):
            del migrated[layer + _PACKED_WEIGHT]
            migrated |= {layer + name: tensor for name, tensor in packed_buffers(np.asarray(codes)).items()}
    return migrated
