"""Finds a model's tensors in files that use the names of its state dict."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import paddle
from paddle.nn import Layer

from ..checkpoints.lazy_tensors import LazyTensor
from ..errors import QuantizationError
from ..nn.surgery import tensor_aliases

# PaddleOCR-VL's decoder fuses these projections, but its files store their parts separately.
_FUSED_PROJECTIONS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "up_gate_proj": ("gate_proj", "up_proj")}
_BLOCK_PARAMETER = re.compile(r"\.\d+\..*\.(weight|bias)$")


def match_state_dict(
    model: Layer, stored: Mapping[str, LazyTensor], transposed: bool, source: str
) -> dict[str, LazyTensor]:
    """Returns the `stored` tensors under the model's names and in its layout. Raises if they do not fit it.

    Args:
        transposed: Whether the files hold a linear layer's weight as [outputs, inputs].
        source: What messages call the checkpoint.
    """
    state = model.state_dict()
    linear = {f"{name}.weight" for name, layer in model.named_sublayers() if isinstance(layer, paddle.nn.Linear)}
    tensors: dict[str, LazyTensor] = {}
    used_keys: set[str] = set()
    for names in tensor_aliases(model):
        # Of two names for one tensor, the model's own loader lets the later one win.
        keys = next(filter(None, (_find_keys(name, stored) for name in reversed(names))), None)
        if keys is None:
            raise QuantizationError(
                f"{source} has no tensor for {names[0]}, which a {type(model).__name__} needs. "
                "Either the config is another model's, or the weights are incomplete."
            )
        parts = [stored[key].transposed() if transposed and names[0] in linear else stored[key] for key in keys]
        tensor = _concatenate(parts) if len(parts) > 1 else parts[0]
        if tensor.shape != tuple(state[names[0]].shape):
            raise QuantizationError(
                f"{keys[0]} has shape {list(stored[keys[0]].shape)} in {source}, which does not fit the "
                f"{type(model).__name__} of its config. Either of them is another model's."
            )
        tensors |= dict.fromkeys(names, tensor)
        used_keys.update(keys)
    for key in stored:
        if key not in used_keys and _BLOCK_PARAMETER.search(key):
            raise QuantizationError(
                f"{source} holds {key}, for which the model of its config has no place, so it would run wrong. "
                "Restore the config that came with the weights."
            )
    return tensors


def _find_keys(name: str, stored: Mapping[str, LazyTensor]) -> list[str] | None:
    """Returns the keys of the stored tensors whose concatenation is the parameter of this name."""
    if name in stored:
        return [name]
    for fused, parts in _FUSED_PROJECTIONS.items():
        keys = [name.replace(fused, part) for part in parts]
        if all(key in stored for key in keys):
            return keys
    return None


def _concatenate(parts: Sequence[LazyTensor]) -> LazyTensor:
    shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
    return LazyTensor(shape, lambda: np.concatenate([part.read() for part in parts], axis=-1))
