"""A fused description, bound to one model. Its host supplies what the table does not say."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.nn import Layer, LayerList

from ... import plugins
from ...architectures.tables import Architecture, BoundTable
from ...datasets.samples import TokenSample
from ...kernels import portable
from ...kernels.operands import Block, Matrix, Norm
from ..layers import QuantizedLinear, is_plain, look_up
from ..surgery import join_path, own_method, sublayer
from ..tensors import flat_outputs, operand_of, view
from .change_detection import Description, Snapshot, describe, difference, is_users

_TRIAL_TOKENS = 8
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "relu": "relu",
    "gelu_new": "gelu_tanh",
    "gelu_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class NotFusable(Exception):
    """The fused block does not compute this model. The message says why."""


class TransformerInputs(NamedTuple):
    """What the first block is given.

    Attributes:
        hidden: [batch, tokens, width].
        positions: [batch, tokens], after any `Dimensions.position_axes`.
    """

    hidden: np.ndarray
    positions: np.ndarray

    @property
    def length(self) -> int:
        return self.hidden.shape[1]

    def positions_after(self, count: int) -> np.ndarray:
        """Of the tokens that follow one sequence. On every axis, they go on from its highest position."""
        following = self.positions.max() + 1 + np.arange(count)
        return np.broadcast_to(following, (*self.positions.shape[:-1], count))

    def followed_by(self, embedded: np.ndarray) -> "TransformerInputs":
        """One sequence, with further tokens [1, tokens, width]."""
        positions = np.concatenate([self.positions, self.positions_after(embedded.shape[1])], axis=-1)
        return TransformerInputs(np.concatenate([self.hidden, embedded], axis=1), positions)


class Projections(NamedTuple):
    """A block's linear layers, by their paths in the block."""

    qkv: tuple[str, ...]
    output: tuple[str]
    up: tuple[str, ...]
    down: tuple[str]

    @classmethod
    def of(cls, table: Architecture, block: Layer) -> "Projections":
        """Raises KeyError if the block has none of the table's alternatives."""
        present = {name for name, _ in block.named_sublayers()}

        def first_present(alternatives: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
            for names in alternatives:
                if present.issuperset(names):
                    return names
            raise KeyError(alternatives)

        return cls(first_present(table.qkv), (table.output,), first_present(table.up), (table.down,))

    @property
    def names(self) -> tuple[str, ...]:
        return self.qkv + self.output + self.up + self.down


@dataclass(frozen=True)
class Dimensions:
    """What a model's config adds to its table.

    Attributes:
        context_limit: The most tokens that it takes.
        position_axes: The shape of one token's position. In an image it has a row and a column, and may have a time.
    """

    heads: int
    kv_heads: int
    head_dim: int
    activation: str
    context_limit: int
    vocabulary: int
    position_axes: tuple[int, ...] = ()


class Transformer(ABC):
    """`base` is the model without its task's head, and lies at `base_path` in it.

    Attributes:
        host_packages: Those whose code the fused path is written to compute.
        table_packages: Those, and the one of a plugin's family, whose table vouches for its blocks.
        idle_settings: The attributes of the host's layers that do not bear on what they compute.
        rotary_follows_length: A token's angles depend on the length of its pass.
        output_class: The host's, for a decoder's `last_hidden_state` and `past_key_values`.
    """

    output_class: Callable[..., object]
    host_packages: Collection[str] = ("paddle",)
    table_packages: Collection[str] = ("paddle",)
    idle_settings: Collection[str] = ()
    rotary_follows_length = False

    def __init__(self, model: Layer, base_path: str, table: Architecture, dimensions: Dimensions) -> None:
        self.model = model
        self.base_path = base_path
        self.base = sublayer(model, base_path)
        self.table = table
        self.dimensions = dimensions
        self.block_names = [join_path(base_path, table.blocks, name) for name in self.blocks._sub_layers]
        self.projections = Projections.of(table, self.blocks[0])

    @property
    def blocks(self) -> LayerList:
        return sublayer(self.base, self.table.blocks)

    @property
    def stack_owner(self) -> Layer:
        """The layer whose forward pass the fused path replaces."""
        if self.table.causal:
            return self.base
        return sublayer(self.base, self.table.blocks.rpartition(".")[0])

    def require_plain_layers(self) -> None:
        """Raises NotFusable if a layer is not what the table describes, and KeyError if one is missing."""
        linears = [sublayer(block, name) for block in self.blocks for name in self.projections.names]
        for layer in linears:
            if not (isinstance(layer, QuantizedLinear) or is_plain(layer, paddle.nn.Linear)):
                raise NotFusable(f"a {type(layer).__name__} stands where a linear layer belongs")
        owner = self.stack_owner
        if own_method(owner, "forward") or is_users(type(owner).forward, self.table_packages):
            raise NotFusable(f"the forward of its {type(owner).__name__} is not the host's own code")
        if len(set(linears)) < len(linears):
            raise NotFusable("the blocks share layers")

    def bypassed_roots(self) -> list[Layer]:
        """The outermost of the layers that the fused path never calls."""
        return list(self.stack_owner.children())

    def bypassed_layers(self) -> list[Layer]:
        return [layer for root in self.bypassed_roots() for layer in root.sublayers(include_self=True)]

    def surroundings(self, owner: Layer | None = None) -> list[Layer]:
        """All other layers of the `owner`, which is included. By default that is the model."""
        bypassed = set(self.bypassed_layers())
        layers = (self.model if owner is None else owner).sublayers(include_self=True)
        return [layer for layer in layers if layer not in bypassed]

    def snapshot(self) -> Snapshot:
        return Snapshot(self.bypassed_layers(), self.table_packages, callers=[self.stack_owner])

    def describe(self, layers: Sequence[Layer]) -> list[Description]:
        return [describe(layer, self.idle_settings) for layer in layers]

    def unlike_blocks(self) -> str | None:
        """As an obstacle. Only the first block is compared with the host's, so the others must be like it."""
        first, *others = (self.describe(block.sublayers(include_self=True)) for block in self.blocks)
        for number, other in enumerate(others, 1):
            differing = difference(first, other)
            if differing:
                return f"block {number} differs from the first in {differing}"
        return None

    def embedding_paths(self) -> list[str]:
        """The layers that make the first block's input."""
        tables = filter(None, (self.table.embedding, self.table.position_embedding))
        return [join_path(self.base_path, table) for table in tables]

    def attention_names(self) -> list[str]:
        return [f"{name}.{self.table.attention}" for name in self.block_names]

    def block(self, index: int, matrix: Callable[[str], Matrix], array: Callable[[str], np.ndarray | None]) -> Block:
        """One block's operands. The two functions give its matrices and other parameters by their paths in it."""
        return Block(
            attention_norm=self.block_norm(index, self.table.attention_norm, array),
            mlp_norm=self.block_norm(index, self.table.mlp_norm, array),
            qkv=tuple(map(matrix, self.projections.qkv)),
            output=matrix(self.table.output),
            up=tuple(map(matrix, self.projections.up)),
            down=matrix(self.table.down),
            heads=self.dimensions.heads,
            kv_heads=self.dimensions.kv_heads,
            activation=self.dimensions.activation,
            pre_norm=self.table.pre_norm,
            causal=self.table.causal,
            packed_by_head=self.table.packed_by_head,
        )

    def block_norm(self, index: int, name: str, array: Callable[[str], np.ndarray | None]) -> Norm:
        weight = array(f"{name}.weight")
        if weight is None:
            raise TypeError(f"{name} has no weight")
        return self.norm(sublayer(self.blocks[index], name), weight, array(f"{name}.bias"))

    def embed_tokens(self, values: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """A decoder's first hidden states, from ids [batch, tokens] or from embeddings [batch, tokens, width]."""
        hidden = values
        if values.ndim == 2:
            hidden = look_up(sublayer(self.base, self.table.embedding), values)
        if self.table.position_embedding:
            rows = positions + self.table.position_offset
            hidden = hidden + look_up(sublayer(self.base, self.table.position_embedding), rows)
        if self.table.scaled_embedding:
            hidden = hidden * np.float32(hidden.shape[-1] ** 0.5)
        return hidden

    def normalize(self, layer: Layer, hidden: np.ndarray) -> np.ndarray:
        epsilons = (vars(layer).get(name) for name in ("_epsilon", "variance_epsilon"))
        norm = operand_of(layer, self._norm_of, *epsilons)
        normalize = plugins.kernels()._normalize or portable.normalize
        return normalize(norm, np.ascontiguousarray(hidden))

    def _norm_of(self, layer: Layer) -> Norm:
        bias = layer._parameters.get("bias")
        return self.norm(layer, view(layer.weight), None if bias is None else view(bias))

    def final_norm(self, hidden: np.ndarray) -> np.ndarray:
        if not self.table.final_norm:
            return hidden
        return self.normalize(sublayer(self.base, self.table.final_norm), hidden)

    def norm(self, layer: Layer, weight: np.ndarray, bias: np.ndarray | None) -> Norm:
        """What one of the host's norm layers computes with these parameters."""
        centered = isinstance(layer, paddle.nn.LayerNorm)
        epsilon = layer._epsilon if centered else layer.variance_epsilon
        return Norm(weight, bias, centered, epsilon, self.table.norm_offset)

    def final_states(self, output: Any) -> np.ndarray:
        """Picks them from what the `stack_owner` returns."""
        return flat_outputs(output)[0]

    def distance_bias(self, length: int) -> np.ndarray | None:
        """What the scores of a sequence of this length gain, [heads, queries, keys], if the model has such a bias."""
        return None

    def packed_rotary(self, length: int) -> np.ndarray | None:
        """That of `Packed`, if the model is an encoder with such a rotary embedding."""
        return None

    def trial_ids(self) -> np.ndarray:
        count = min(_TRIAL_TOKENS, self.dimensions.context_limit)
        return (np.arange(count, dtype=np.int64) + 3) % self.dimensions.vocabulary  # past the usual ids of padding

    @abstractmethod
    def rotary(self, positions: np.ndarray, length: int) -> np.ndarray | None:
        """Cosines then sines at `positions`, in a context of `length` tokens. None if the model has no rotary."""

    @abstractmethod
    def trial(self) -> TransformerInputs:
        """A few tokens to try the blocks on, always the same ones."""

    @abstractmethod
    def run_trial(self) -> None:
        """Has the host take those tokens through the `stack_owner`."""


def bind(kind: Callable[[Layer, str, Architecture], Transformer], model: Layer, bound: BoundTable) -> Transformer:
    """Makes a host's `kind` of transformer. Raises NotFusable unless the model is what the table describes."""
    try:
        transformer = kind(model, bound.base_path, bound.table)
        transformer.require_plain_layers()
    except (KeyError, IndexError):
        raise NotFusable(f"the model lacks layers that the {bound.table.name} table names") from None
    return transformer


def fused_activation(name: str | None) -> str:
    """Returns the kernels' name for an activation of a config."""
    if name not in _ACTIVATIONS:
        raise NotFusable(f"the fused block has no {name} activation")
    return _ACTIVATIONS[name]


class TextTransformer(Transformer):
    @property
    def can_stream(self) -> bool:
        """Whether its blocks are all of the model's, and need nothing but their own weights and their input."""
        return not self.table.position_bias and (self.table.causal or not self.table.rotary)

    def trial_tokens(self) -> TokenSample:
        ids = self.trial_ids()
        return TokenSample(ids, np.zeros_like(ids))

    def trial(self) -> TransformerInputs:
        return self.enter([self.trial_tokens()])

    def run_trial(self) -> None:
        self.run_base(self.trial_tokens())

    def enter(self, samples: Sequence[TokenSample]) -> TransformerInputs:
        """For samples of one length."""
        hidden = self.embed(samples)
        batch, tokens, _ = hidden.shape
        return TransformerInputs(hidden, np.broadcast_to(np.arange(tokens), (batch, tokens)))

    @abstractmethod
    def embed(self, samples: Sequence[TokenSample]) -> np.ndarray:
        """The input of the first block, for samples of one length."""

    @abstractmethod
    def run_base(self, sample: TokenSample) -> None:
        """Calls the host's own forward pass of the base model."""

    @abstractmethod
    def finish(self, sample: TokenSample, hidden: np.ndarray) -> object:
        """The model's output, given what its last block made of the sample."""
