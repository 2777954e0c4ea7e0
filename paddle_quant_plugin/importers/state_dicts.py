"""Finds a model's tensors in files that use the names of its state dict."""

import re
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import paddle
from paddle.nn import Layer

from ..checkpoints.lazy_tensors import LazyTensor
from ..errors import QuantizationError
from ..nn.surgery import tensor_aliases

# PaddleOCR-VL's files hold apart what its decoder joins.
_JOINED_FROM = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "up_gate_proj": ("gate_proj", "up_proj")}
_OF_A_BLOCK = re.compile(r"\.\d+\..*\.(weight|bias)$")


def match_state_dict(
    model: Layer, stored: Mapping[str, LazyTensor], transposed: bool, source: str
) -> dict[str, LazyTensor]:
    """By the skeleton's names, in its layout. `transposed` files hold a linear layer's weight as [outputs, inputs]."""
    state = model.state_dict()
    linear = {f"{name}.weight" for name, layer in model.named_sublayers() if isinstance(layer, paddle.nn.Linear)}
    tensors: dict[str, LazyTensor] = {}
    taken: set[str] = set()
    for names in tensor_aliases(model):
        # Of two names for one tensor, the host loads the later over the earlier.
        keys = next(filter(None, (_keys_of(name, stored) for name in reversed(names))), None)
        if keys is None:
            raise QuantizationError(
                f"{source} has no tensor for {names[0]}, which a {type(model).__name__} needs. "
                "Either the config is another model's, or the weights are incomplete."
            )
        parts = [stored[key].transposed() if transposed and names[0] in linear else stored[key] for key in keys]
        tensor = _joined(parts) if len(parts) > 1 else parts[0]
        if tensor.shape != tuple(state[names[0]].shape):
            raise QuantizationError(
                f"{keys[0]} has shape {list(stored[keys[0]].shape)} in {source}, which does not fit the "
                f"{type(model).__name__} of its config. Either of them is another model's."
            )
        tensors |= dict.fromkeys(names, tensor)
        taken.update(keys)
    _refuse_left_over([key for key in stored if key not in taken], source)
    return tensors


def _keys_of(name: str, stored: Mapping[str, LazyTensor]) -> list[str] | None:
    """Those of the tensors that make it up, side by side."""
    if name in stored:
        return [name]
    for joined, parts in _JOINED_FROM.items():
        keys = [name.replace(joined, part) for part in parts]
        if all(key in stored for key in keys):
            return keys
    return None


def _joined(parts: Sequence[LazyTensor]) -> LazyTensor:
    columns = sum(part.shape[-1] for part in parts)
    return LazyTensor((*parts[0].shape[:-1], columns), partial(_read_joined, parts))


def _read_joined(parts: Sequence[LazyTensor]) -> np.ndarray:
    return np.concatenate([part.read() for part in parts], axis=-1)


def _refuse_left_over(keys: Sequence[str], source: str) -> None:
    for key in keys:
        if _OF_A_BLOCK.search(key):
            raise QuantizationError(
                f"{source} holds {key}, for which the model of its config has no place, so it would run wrong. "
                "Restore the config that came with the weights."
            )
