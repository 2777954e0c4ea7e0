"""The embeddings and the heads of PaddleNLP's encoders, on arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.nn import Layer

from ... import plugins
from ..layers import QuantizedLinear, is_plain, look_up, matrix_of
from ..surgery import sublayer
from ..tensors import operand_of, to_array, to_tensor
from .calls import Arguments, by_name, only_hides_padding, route_of
from .encoder import Packing, encode
from .fusion import fusion_of
from .lazy_tuple import LazyTuple
from .transformer import Transformer

_PER_TOKEN = ("input_ids", "token_type_ids", "position_ids", "attention_mask")
# The host's forward passes go by these as they run.
_CONFIG_OPTIONS = ("return_dict", "output_hidden_states", "output_attentions", "use_cache")


class EncoderTokens(NamedTuple):
    """Each is [batch, tokens]. Those that a call leaves to the model are None."""

    ids: np.ndarray
    segments: np.ndarray | None
    positions: np.ndarray | None


def embed(transformer: Transformer, tokens: EncoderTokens, packing: Packing) -> np.ndarray:
    """The first block's input, as packed rows."""
    embeddings = sublayer(transformer.base, transformer.table.embedding)
    parts = embeddings._sub_layers
    positions = _own_positions(transformer, embeddings, tokens.ids) if tokens.positions is None else tokens.positions
    positions = packing.pack(positions) + transformer.table.position_offset
    _require_room(transformer, parts.get("position_embeddings"), positions, int(packing.lengths.max()))
    rows = look_up(parts["word_embeddings"], packing.pack(tokens.ids))
    if "position_embeddings" in parts:
        rows += look_up(parts["position_embeddings"], positions)
    if "token_type_embeddings" in parts:
        segments = np.zeros(1, np.int64) if tokens.segments is None else packing.pack(tokens.segments)
        rows += look_up(parts["token_type_embeddings"], segments)
    if "task_type_embeddings" in parts:
        rows += look_up(parts["task_type_embeddings"], np.array([embeddings.task_id]))
    for name in parts.keys() & {"layer_norm", "LayerNorm"}:
        rows = transformer.normalize(parts[name], rows)
    if "embeddings_project" in transformer.base._sub_layers:
        rows = _multiply(transformer.base.embeddings_project, rows)
    return rows


def _require_room(transformer: Transformer, table: Layer | None, positions: np.ndarray, longest: int) -> None:
    """Refuses a text past the model's limit before any memory is spent on its tokens."""
    transformer.packed_rotary(longest)
    if table is None:
        return
    try:
        look_up(table, positions.max(keepdims=True))
    except ValueError as error:
        raise ValueError(f"a text of {longest} tokens is past the model's limit ({error})") from None


def _own_positions(transformer: Transformer, embeddings: Layer, ids: np.ndarray) -> np.ndarray:
    if not transformer.table.positions_follow_padding:
        return np.arange(ids.size).reshape(ids.shape) % ids.shape[1]
    is_real = ids != embeddings.padding_idx
    return is_real.cumsum(1) * is_real + embeddings.padding_idx


def _multiply(layer: Layer, rows: np.ndarray) -> np.ndarray:
    matrix = layer.matrix() if isinstance(layer, QuantizedLinear) else operand_of(layer, matrix_of)
    return plugins.kernels()._product(matrix, np.ascontiguousarray(rows))


class HeadOutput(NamedTuple):
    """One of a model's outputs.

    Attributes:
        steps: What the final hidden states go through, in order: linear layers by their paths, and functions.
        is_pooled: It is made of each sequence's first token alone.
    """

    steps: tuple[str | Callable[[np.ndarray], np.ndarray], ...] = ()
    is_pooled: bool = False

    def layers(self, owner: Layer) -> list[Layer]:
        """Raises KeyError if the owner lacks one."""
        return [sublayer(owner, step) for step in self.steps if isinstance(step, str)]

    def compute(self, owner: Layer, rows: np.ndarray, packing: Packing) -> np.ndarray:
        """`rows` are what `encode` gave."""
        if self.is_pooled and not packing.only_first:
            rows = rows[packing.starts]
        for step in self.steps:
            rows = _multiply(sublayer(owner, step), rows) if isinstance(step, str) else step(rows)
        return rows if self.is_pooled else packing.unpack(rows)


EncoderHead = tuple[HeadOutput | None, ...]


def has_plain_layers(owner: Layer, head: EncoderHead) -> bool:
    try:
        layers = [layer for output in head if output for layer in output.layers(owner)]
    except KeyError:
        return False
    return all(isinstance(layer, QuantizedLinear) or is_plain(layer, paddle.nn.Linear) for layer in layers)


@dataclass(frozen=True)
class ArrayForward:
    """Stands in for one forward pass, as `array_trial` found it to be.

    Attributes:
        hidden_ids: The tokens that it masks if it is given no mask.
        gives_cache: Its keys and values follow the head's outputs.
        options: The config's, as they were.
    """

    head: EncoderHead
    hidden_ids: tuple[int, ...]
    gives_cache: bool
    options: tuple[object, ...]

    def forward(self, owner: Layer, *args: Any, **kwargs: Any) -> object:
        return _forward(self, owner, args, kwargs)


def config_options(owner: Layer) -> tuple[object, ...]:
    return tuple(getattr(owner.config, name, None) for name in _CONFIG_OPTIONS)


def _forward(form: ArrayForward, owner: Layer, args: tuple, kwargs: Arguments) -> object:
    fusion = fusion_of(owner)
    if not fusion.may_skip_surroundings(owner):
        return type(owner).forward(owner, *args, **kwargs)
    call = by_name(owner, args, kwargs)
    stack = route_of(fusion, call, _PER_TOKEN).stack
    if stack is None or not _is_plain_call(form, owner, call):
        return type(owner).forward(owner, *args, **kwargs)

    tokens = tokens_of(call)
    only_first = all(output and output.is_pooled for output in form.head)
    packing = Packing(visible_tokens(form.hidden_ids, tokens, call), only_first)
    rows = encode(fusion.transformer, stack, embed(fusion.transformer, tokens, packing), packing)
    rows = fusion.transformer.final_norm(rows)
    outputs = [output and to_tensor(output.compute(owner, rows, packing)) for output in form.head]
    fusion.note_path(None)
    if form.gives_cache:
        inputs = {name: call[name].clone() for name in _PER_TOKEN if call.get(name) is not None}
        base = fusion.transformer.base
        outputs.append(LazyTuple(lambda: type(base).forward(base, **inputs)[-1]))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _is_plain_call(form: ArrayForward, owner: Layer, call: Arguments) -> bool:
    ids = call["input_ids"]
    mask = call.get("attention_mask")
    given = [call[name] for name in _PER_TOKEN if call.get(name) is not None]
    return (
        ids is not None
        and all(isinstance(tensor, paddle.Tensor) and tensor.shape == ids.shape for tensor in given)
        and (mask is None or _is_plain_mask(mask))
        and config_options(owner) == form.options
        and not _turns_off_a_config_option(owner, call)
        and has_plain_layers(owner, form.head)
    )


def _is_plain_mask(mask: paddle.Tensor) -> bool:
    """Some families add a float mask to the scores as it is."""
    return not mask.is_floating_point() and only_hides_padding(to_array(mask, "attention_mask"))


def _turns_off_a_config_option(owner: Layer, call: Arguments) -> bool:
    return any(value is False and getattr(owner.config, name, False) for name, value in call.items())


def tokens_of(call: Arguments) -> EncoderTokens:
    def given(name: str) -> np.ndarray | None:
        return None if call.get(name) is None else to_array(call[name], name, integers=True)

    ids = to_array(call["input_ids"], "input_ids", integers=True)
    if ids.ndim != 2 or not ids.size:
        raise ValueError(f"input_ids must have shape [batch, tokens], not {list(ids.shape)}")
    return EncoderTokens(ids, given("token_type_ids"), given("position_ids"))


def visible_tokens(hidden_ids: tuple[int, ...], tokens: EncoderTokens, call: Arguments) -> np.ndarray:
    if call.get("attention_mask") is not None:
        return to_array(call["attention_mask"], "attention_mask") != 0
    return (tokens.ids[..., None] != hidden_ids).all(-1)
