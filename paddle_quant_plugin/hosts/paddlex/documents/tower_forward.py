"""Stands in for the forward method of the blocks of PaddleOCR-VL's tower."""

from typing import Any

import numpy as np
from paddle.nn import Layer
from paddlex.inference.models.common.transformers.transformers.model_outputs import BaseModelOutput

from ....kernels.interface import Pass
from ....nn.fused.fusion import Fusion
from ....nn.fused.transformer import Entrance
from ....nn.state import state_of
from ....nn.tensors import to_array, to_tensor
from ...calls import Arguments, by_name, fill_from_config, has_users_forward, route_of
from .transformers import MOST_PATCHES, patch_positions

# The host itself ignores the last two.
_SUPPORTED = {"inputs_embeds", "image_grid_thw", "use_rope", "cu_seqlens", "vision_or_text"}
_FROM_CONFIG = ("output_attentions", "output_hidden_states")


def tower_forward(encoder: Layer, *args: Any, **kwargs: Any) -> object:
    fusion = state_of(encoder).tower
    assert fusion
    if has_users_forward(fusion, encoder):
        return type(encoder).forward(encoder, *args, **kwargs)
    call = _completed(encoder, by_name(encoder, args, kwargs))
    require_few_patches(call["inputs_embeds"].shape[1])
    route = route_of(fusion, call, _SUPPORTED, call["inputs_embeds"])
    fusion.note_path(route.obstacle)
    if route.stack is None:
        return type(encoder).forward(encoder, *args, **kwargs)

    hidden = to_array(call["inputs_embeds"], "the tower's input", integers=False)
    batch, patches = hidden.shape[:2]
    cache = route.stack.new_cache(fusion.cache_formats, batch, patches, transient=True)
    output = route.stack.run(Pass(hidden, cache, rotary=_rotary(fusion, encoder, call)))
    return tower_output(output)


def tower_output(hidden: np.ndarray) -> BaseModelOutput:
    return BaseModelOutput(last_hidden_state=to_tensor(hidden))


def require_few_patches(count: int) -> None:
    if count > MOST_PATCHES:
        raise ValueError(f"an image of {count} patches is past the model's limit of {MOST_PATCHES}; lower max_pixels")


def tower_entrance(encoder: Layer, args: tuple, kwargs: Arguments) -> Entrance:
    """Of the call that the whole model makes."""
    call = by_name(encoder, args, kwargs)
    require_few_patches(call["inputs_embeds"].shape[1])
    return Entrance(call["inputs_embeds"].numpy(), _positions(encoder, call))


def _completed(encoder: Layer, call: Arguments) -> Arguments:
    """With the config's defaults, and None for no window."""
    fill_from_config(encoder, call, _FROM_CONFIG)
    if call["window_size"] <= 0:
        call["window_size"] = None
    return call


def _positions(encoder: Layer, call: Arguments) -> np.ndarray:
    positions = patch_positions(encoder.flatten_list(call["image_grid_thw"]))
    patches = call["inputs_embeds"].shape[1]
    if positions.shape[-1] != patches:
        raise ValueError(f"image_grid_thw describes {positions.shape[-1]} patches, but there are {patches}")
    return positions


def _rotary(fusion: Fusion, encoder: Layer, call: Arguments) -> np.ndarray | None:
    if call["use_rope"] is not True:
        return None
    batch, patches = call["inputs_embeds"].shape[:2]
    return fusion.transformer.rotary(_positions(encoder, call).repeat(batch, axis=1), patches)
