"""The embeddings and the heads of PaddleNLP's encoders, on arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.nn import Layer

from ... import plugins
from ..layers import QuantizedLinear, is_linear, linear_operand, look_up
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
    """An encoder's inputs, each [batch, tokens]. Those that a call leaves to the model are None."""

    ids: np.ndarray
    segments: np.ndarray | None
    positions: np.ndarray | None


def embed(transformer: Transformer, tokens: EncoderTokens, packing: Packing) -> np.ndarray:
    """Returns the first block's input, as packed rows."""
    embeddings = sublayer(transformer.base, transformer.table.embedding)
    parts = embeddings._sub_layers
    positions = tokens.positions
    if positions is None and transformer.table.positions_follow_padding:
        is_real = tokens.ids != embeddings.padding_idx
        positions = is_real.cumsum(1) * is_real + embeddings.padding_idx
    elif positions is None:
        positions = np.arange(tokens.ids.size).reshape(tokens.ids.shape) % tokens.ids.shape[1]
    positions = packing.pack(positions) + transformer.table.position_offset

    # A text past the model's limit is refused before any memory is spent on its tokens.
    longest = int(packing.lengths.max())
    transformer.packed_rotary(longest)
    if "position_embeddings" in parts:
        try:
            look_up(parts["position_embeddings"], positions.max(keepdims=True))
        except ValueError as error:
            raise ValueError(f"a text of {longest} tokens is past the model's limit ({error})") from None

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


def _multiply(layer: Layer, rows: np.ndarray) -> np.ndarray:
    """Computes a quantized or float linear layer on an array."""
    matrix = layer.matrix() if isinstance(layer, QuantizedLinear) else operand_of(layer, linear_operand)
    return plugins.kernels()._product(matrix, np.ascontiguousarray(rows))


class HeadOutput(NamedTuple):
    """The way from the final hidden states to one of a model's outputs.

    Attributes:
        steps: What the final hidden states go through, in order: linear layers by their paths, and functions.
        is_pooled: Whether it is made of each sequence's first token alone.
    """

    steps: tuple[str | Callable[[np.ndarray], np.ndarray], ...] = ()
    is_pooled: bool = False

    def layers(self, owner: Layer) -> list[Layer]:
        """Returns the linear layers among the steps. Raises KeyError if the owner lacks one."""
        return [sublayer(owner, step) for step in self.steps if isinstance(step, str)]

    def compute(self, owner: Layer, rows: np.ndarray, packing: Packing) -> np.ndarray:
        """Returns this output, from the packed `rows` that `encode` gave."""
        if self.is_pooled and not packing.only_first:
            rows = rows[packing.starts]
        for step in self.steps:
            rows = _multiply(sublayer(owner, step), rows) if isinstance(step, str) else step(rows)
        return rows if self.is_pooled else packing.unpack(rows)


EncoderHead = tuple[HeadOutput | None, ...]


def has_plain_layers(owner: Layer, head: EncoderHead) -> bool:
    """Returns whether the owner has all layers of this head, each a quantized or a plain float linear layer."""
    try:
        return all(is_linear(layer) for output in head if output for layer in output.layers(owner))
    except KeyError:
        return False


@dataclass(frozen=True)
class ArrayForward:
    """A replacement of an encoder model's whole `forward`, which a trial has shown to give the same outputs.

    Attributes:
        masked_ids: The tokens that the model masks if it is given no mask.
        gives_cache: Whether keys and values follow the head's outputs.
        options: The `config_options` at the time of the trial.
    """

    head: EncoderHead
    masked_ids: tuple[int, ...]
    gives_cache: bool
    options: tuple[object, ...]

    def forward(self, owner: Layer, *args: Any, **kwargs: Any) -> object:
        """Runs a call of the `owner` on arrays if it can, and else through the owner's own `forward`."""
        fusion = fusion_of(owner)
        if not fusion.may_skip_surroundings(owner):
            return type(owner).forward(owner, *args, **kwargs)
        call = by_name(owner, args, kwargs)
        stack = route_of(fusion, call, _PER_TOKEN).stack
        if stack is None or not self._supports(owner, call):
            return type(owner).forward(owner, *args, **kwargs)

        transformer = fusion.transformer
        tokens = tokens_of(call)
        only_first = all(output and output.is_pooled for output in self.head)
        packing = Packing(visible_tokens(self.masked_ids, tokens, call), only_first)
        rows = transformer.final_norm(encode(transformer, stack, embed(transformer, tokens, packing), packing))
        outputs = [output and to_tensor(output.compute(owner, rows, packing)) for output in self.head]
        fusion.note_path(None)
        if self.gives_cache:
            inputs = {name: call[name].clone() for name in _PER_TOKEN if call.get(name) is not None}
            outputs.append(LazyTuple(lambda: type(transformer.base).forward(transformer.base, **inputs)[-1]))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _supports(self, owner: Layer, call: Arguments) -> bool:
        """Returns whether the call and the model are like those that the trial verified."""
        ids = call["input_ids"]
        mask = call.get("attention_mask")
        given = [call[name] for name in _PER_TOKEN if call.get(name) is not None]
        return (
            ids is not None
            and all(isinstance(tensor, paddle.Tensor) and tensor.shape == ids.shape for tensor in given)
            and (mask is None or _is_padding_mask(mask))
            and config_options(owner) == self.options
            and not any(value is False and getattr(owner.config, name, False) for name, value in call.items())
            and has_plain_layers(owner, self.head)
        )


def _is_padding_mask(mask: paddle.Tensor) -> bool:
    """Returns whether a mask only hides padding. Some families add a float mask to the scores as it is."""
    return not mask.is_floating_point() and only_hides_padding(to_array(mask, "attention_mask"))


def config_options(owner: Layer) -> tuple[object, ...]:
    """Returns the values in the config that decide which outputs the host's `forward` gives."""
    return tuple(getattr(owner.config, name, None) for name in _CONFIG_OPTIONS)


def tokens_of(call: Arguments) -> EncoderTokens:
    """Checks a call's token ids, segments and positions, and returns them as arrays."""

    def given(name: str) -> np.ndarray | None:
        return None if call.get(name) is None else to_array(call[name], name, integers=True)

    ids = to_array(call["input_ids"], "input_ids", integers=True)
    if ids.ndim != 2 or not ids.size:
        raise ValueError(f"input_ids must have shape [batch, tokens], not {list(ids.shape)}")
    return EncoderTokens(ids, given("token_type_ids"), given("position_ids"))


def visible_tokens(masked_ids: tuple[int, ...], tokens: EncoderTokens, call: Arguments) -> np.ndarray:
    """Returns bool [batch, tokens], false for the tokens that the call's mask hides, or else for the `masked_ids`."""
    if call.get("attention_mask") is not None:
        return to_array(call["attention_mask"], "attention_mask") != 0
    return (tokens.ids[..., None] != masked_ids).all(-1)
