"""Runs an encoder's embeddings, fused transformer blocks and task head on NumPy arrays, without Paddle's overhead.

The padding at the end of each sequence is skipped. The host is the library that defines the model, such as PaddleNLP.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.nn import Layer

from ... import plugins
from ...context import set_context
from ...kernels.interface import PackedBatch, Stack
from ..layers import QuantizedLinear, is_linear, linear_operand, look_up
from ..surgery import sublayer
from ..tensors import cached_operand, to_array, to_tensor
from .calls import Arguments, bind_arguments, only_hides_padding, route_call
from .fusion import get_fusion
from .transformer import Transformer

_ROWS_PER_CALL = 1024  # keeps the activations in the CPU's cache, and lets Ctrl-C through
_skips_padding = ContextVar("skips_padding", default=True)

_PER_TOKEN = ("input_ids", "token_type_ids", "position_ids", "attention_mask")
# The host's forward passes read these options from the config in every call.
_CONFIG_OPTIONS = ("return_dict", "output_hidden_states", "output_attentions", "use_cache")


def computing_padding(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Temporarily computes padding too, so that every position holds what the host or an exported graph gives it."""
    return set_context(_skips_padding, not enabled)


class Packing:
    """Maps a padded batch to packed rows, one sequence after the other without its trailing padding, and back.

    One position of padding is computed too, and the later positions repeat it. Zeros would not do: a head such as UIE's
    reads every position, and has learnt what padding looks like.

    Args:
        visible: bool [batch, tokens], false for the tokens that no other attends to.
        only_first: Whether nothing but each sequence's first token will be read.
    """

    def __init__(self, visible: np.ndarray, only_first: bool = False) -> None:
        batch, tokens = visible.shape
        self.only_first = only_first
        if np.count_nonzero(visible) == visible.size:  # a shortcut, for the latency of a lone sentence
            self.lengths = np.array([tokens] * batch)
            self._is_computed = visible
        else:
            visible = visible | ~visible.any(1, keepdims=True)  # in the hosts, masking all tokens masks none
            # Where the padding that may be skipped begins in each sequence.
            ends = tokens - visible[:, ::-1].argmax(1) if _skips_padding.get() else np.full(batch, tokens, np.intp)
            self.lengths = ends if only_first else np.minimum(ends + 1, tokens)
            self._is_computed = np.arange(tokens) < self.lengths[:, None]
        self.starts = self.lengths.cumsum() - self.lengths
        self.visible = self.pack(visible)

    def pack(self, padded: np.ndarray) -> np.ndarray:
        """Returns the computed positions of [batch, tokens, ...] as a new array [rows, ...]."""
        return padded[self._is_computed]

    def unpack(self, rows: np.ndarray) -> np.ndarray:
        """Returns [rows, ...] as [batch, tokens, ...]."""
        batch, tokens = self._is_computed.shape
        if len(rows) == batch * tokens:
            return rows.reshape(batch, tokens, *rows.shape[1:])
        positions = np.minimum(np.arange(tokens), self.lengths[:, None] - 1)
        return rows[self.starts[:, None] + positions]

    def split(self) -> Iterable[slice]:
        """Returns a slice of the batch's sequences for each call of the kernels, with about as many rows in each."""
        rows = len(self.visible)
        if rows <= _ROWS_PER_CALL:
            return [slice(0, len(self.starts))]
        call_of_sequence = self.starts * math.ceil(rows / _ROWS_PER_CALL) // rows
        firsts = np.flatnonzero(np.diff(call_of_sequence, prepend=-1))
        return starmap(slice, pairwise([*firsts, len(self.starts)]))


def run_encoder(
    transformer: Transformer, stack: Stack, rows: np.ndarray, packing: Packing, penalties: np.ndarray | None = None
) -> np.ndarray:
    """Runs the packed `rows` through the blocks, overwrites them, and returns the last block's output.

    The output has all rows or, if `packing.only_first` is set, one row for each sequence.

    Args:
        penalties: What is added to attention's scores, float32 [batch, heads or 1, tokens, tokens].
    """
    outputs = []
    for sequences in packing.split():
        lengths = packing.lengths[sequences].tolist()
        longest = max(lengths)
        first_row = int(packing.starts[sequences.start])
        own_rows = slice(first_row, first_row + sum(lengths))

        bias = transformer.distance_bias(longest)
        if penalties is not None:
            own_penalties = penalties[sequences, :, :longest, :longest]
            bias = own_penalties if bias is None else np.ascontiguousarray(own_penalties + bias)
        if bias is not None:
            bias = np.broadcast_to(bias, (len(lengths), transformer.dimensions.heads, longest, longest))
        rotary = transformer.packed_rotary(longest)
        job = PackedBatch(rows[own_rows], lengths, packing.visible[own_rows], bias, packing.only_first, rotary)
        outputs.append(stack.encode(job))
    return np.concatenate(outputs) if packing.only_first else rows


class LazyTuple(tuple):
    """A tuple whose items come from a function, which is called when they are first read."""

    _compute: Callable[[], tuple]

    def __new__(cls, source: Callable[[], Iterable] | Iterable) -> Any:
        if not callable(source):  # the Trainer rebuilds what it maps over as `type(outputs)(items)`
            return tuple(source)
        cache = super().__new__(cls)
        cache._compute = functools.cache(lambda: tuple(source()))
        return cache

    def __len__(self) -> int:
        return len(self._compute())

    def __iter__(self) -> Iterator:
        return iter(self._compute())

    def __getitem__(self, index: Any) -> Any:
        return self._compute()[index]

    def __add__(self, other: tuple) -> tuple:
        return self._compute() + other

    def __reduce__(self) -> tuple[type, tuple]:
        return tuple, (self._compute(),)

    def __repr__(self) -> str:
        return repr(self._compute())


class EncoderTokens(NamedTuple):
    """An encoder's inputs, each [batch, tokens]. An input that the call does not give is None."""

    ids: np.ndarray
    token_type_ids: np.ndarray | None
    positions: np.ndarray | None


def embed_packed(transformer: Transformer, tokens: EncoderTokens, packing: Packing) -> np.ndarray:
    """Computes the encoder's embedding layer, and returns the first block's input as packed rows."""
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
        token_type_ids = np.zeros(1, np.int64) if tokens.token_type_ids is None else packing.pack(tokens.token_type_ids)
        rows += look_up(parts["token_type_embeddings"], token_type_ids)
    if "task_type_embeddings" in parts:
        rows += look_up(parts["task_type_embeddings"], np.array([embeddings.task_id]))
    for name in parts.keys() & {"layer_norm", "LayerNorm"}:
        rows = transformer.normalize(parts[name], rows)
    if "embeddings_project" in transformer.base._sub_layers:
        rows = _multiply(transformer.base.embeddings_project, rows)
    return rows


def _multiply(layer: Layer, rows: np.ndarray) -> np.ndarray:
    """Computes a quantized or float linear layer on an array."""
    matrix = layer.matrix() if isinstance(layer, QuantizedLinear) else cached_operand(layer, linear_operand)
    return plugins.kernels()._product(matrix, np.ascontiguousarray(rows))


class HeadOutput(NamedTuple):
    """How one of a model's outputs is computed from the final hidden states.

    Attributes:
        steps: What the final hidden states go through, in order: linear layers by their paths, and functions.
        is_pooled: Whether the output is computed from each sequence's first token alone.
    """

    steps: tuple[str | Callable[[np.ndarray], np.ndarray], ...] = ()
    is_pooled: bool = False

    def layers(self, owner: Layer) -> list[Layer]:
        """Returns the linear layers among the steps. Raises KeyError if `owner`, the model, lacks one of them."""
        return [sublayer(owner, step) for step in self.steps if isinstance(step, str)]

    def compute(self, owner: Layer, rows: np.ndarray, packing: Packing) -> np.ndarray:
        """Returns this output, from the packed `rows` that `run_encoder` gave."""
        if self.is_pooled and not packing.only_first:
            rows = rows[packing.starts]
        for step in self.steps:
            rows = _multiply(sublayer(owner, step), rows) if isinstance(step, str) else step(rows)
        return rows if self.is_pooled else packing.unpack(rows)


# A model's outputs, in order. None stands for an output that is None.
EncoderHead = tuple[HeadOutput | None, ...]


def has_plain_layers(owner: Layer, head: EncoderHead) -> bool:
    """Returns whether the model `owner` has all layers of this head, each a quantized or a plain float linear layer."""
    try:
        return all(is_linear(layer) for output in head if output for layer in output.layers(owner))
    except KeyError:
        return False


@dataclass(frozen=True)
class ArrayForward:
    """A replacement of an encoder model's whole `forward`, which computes on NumPy arrays.

    It is built only after a trial, in which a few test calls gave the same outputs as the model's own `forward`.

    Attributes:
        masked_ids: The token ids that the model treats as padding if it is given no mask.
        gives_cache: Whether the model also returns its keys and values, after the head's outputs.
        options: The `config_options` at the time of the trial.
    """

    head: EncoderHead
    masked_ids: tuple[int, ...]
    gives_cache: bool
    options: tuple[object, ...]

    def forward(self, owner: Layer, *args: Any, **kwargs: Any) -> object:
        """Runs a call of the `owner` on arrays if it can, and else through the owner's own `forward`."""
        fusion = get_fusion(owner)
        if not fusion.may_skip_surroundings(owner):
            return type(owner).forward(owner, *args, **kwargs)
        call = bind_arguments(owner, args, kwargs)
        stack = route_call(fusion, call, _PER_TOKEN).stack
        if stack is None or not self._supports(owner, call):
            return type(owner).forward(owner, *args, **kwargs)

        transformer = fusion.transformer
        tokens = read_tokens(call)
        only_first = all(output and output.is_pooled for output in self.head)
        packing = Packing(visible_tokens(self.masked_ids, tokens, call), only_first)
        rows = transformer.final_norm(
            run_encoder(transformer, stack, embed_packed(transformer, tokens, packing), packing)
        )
        outputs = [output and to_tensor(output.compute(owner, rows, packing)) for output in self.head]
        fusion.note_path(None)
        if self.gives_cache:
            inputs = {name: call[name].clone() for name in _PER_TOKEN if call.get(name) is not None}
            outputs.append(LazyTuple(lambda: type(transformer.base).forward(transformer.base, **inputs)[-1]))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _supports(self, owner: Layer, call: Arguments) -> bool:
        """Returns whether the trial covered this kind of call, and the model's config and head are unchanged."""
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


def read_tokens(call: Arguments) -> EncoderTokens:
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
