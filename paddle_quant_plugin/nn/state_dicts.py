"""`set_state_dict` for a quantized model. Paddle's only warns of what does not fit, and loads the rest."""

from collections.abc import Mapping
from typing import Any

from paddle.nn import Layer

from ..errors import QuantizationError
from .layers import ROTATED
from .surgery import overridden, override

_NAMES = ("set_state_dict", "set_dict", "load_dict")
_PACKED = "qweight"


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
