"""Describes a model's transformer blocks to the fused path, which runs them all in one native call.

The description has two parts: the architecture table of the model's family, which names the layers, and a subclass of
`Transformer` for the host, which is the library that defines the model, such as PaddleNLP.
"""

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
from ..layers import is_linear, linear_operand, look_up
from ..surgery import join_path, sublayer, users_instance_method
from ..tensors import cached_operand, flatten_outputs, view
from .change_detection import LayerDescription, Snapshot, describe_difference, describe_layer, is_users_function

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
    """The error for a model that the fused block cannot compute. The message says why."""


class TransformerInputs(NamedTuple):
    """The inputs of the first block.

    Attributes:
        hidden: [batch, tokens, width].
        positions: [*`Dimensions.position_axes`, batch, tokens].
    """

    hidden: np.ndarray
    positions: np.ndarray

    @property
    def length(self) -> int:
        return self.hidden.shape[1]

    def followed_by(self, embedded: np.ndarray) -> "TransformerInputs":
        """Returns this single sequence with tokens [1, tokens, width] appended, at the positions after its highest."""
        count = embedded.shape[1]
        following = np.broadcast_to(self.positions.max() + 1 + np.arange(count), (*self.positions.shape[:-1], count))
        positions = np.concatenate([self.positions, following], axis=-1)
        return TransformerInputs(np.concatenate([self.hidden, embedded], axis=1), positions)


class Projections(NamedTuple):
    """A block's linear layers, by their paths in the block."""

    qkv: tuple[str, ...]
    output: tuple[str]
    up: tuple[str, ...]
    down: tuple[str]

    @property
    def names(self) -> tuple[str, ...]:
        return self.qkv + self.output + self.up + self.down


@dataclass(frozen=True)
class Dimensions:
    """The sizes and settings that a model's config adds to its family's architecture table.

    Attributes:
        context_limit: The most tokens that the model takes.
        position_axes: The shape of one token's position. In an image it has a row and a column, and may have a time.
    """

    heads: int
    kv_heads: int
    head_dim: int
    activation: str
    context_limit: int
    vocabulary: int
    position_axes: tuple[int, ...] = ()


def _first_present(alternatives: Sequence[tuple[str, ...]], block: Layer) -> tuple[str, ...]:
    """Returns the first set of layer names that the block has. Raises KeyError if it has none."""
    present = {name for name, _ in block.named_sublayers()}
    for names in alternatives:
        if present.issuperset(names):
            return names
    raise KeyError(alternatives)


class Transformer(ABC):
    """A model with its family's architecture table. Each host has subclasses that supply what the table does not say.

    Attributes:
        base: The model without its task head. It is the layer at `base_path` in `model`.
        host_packages: The packages whose code the fused path reproduces. Code from elsewhere is a user's change.
        table_packages: The `host_packages`, and the package that defines the model's family. That may be a plugin's
            package, whose architecture table vouches for its blocks.
        idle_settings: The names of attributes of the host's layers that do not affect what the layers compute.
        rotary_follows_length: Whether a token's RoPE angles depend on the length of the sequence, as with dynamic NTK.
        output_class: The host's class for a decoder's `last_hidden_state` and `past_key_values`.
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
        qkv = _first_present(table.qkv, self.blocks[0])
        self.projections = Projections(qkv, (table.output,), _first_present(table.up, self.blocks[0]), (table.down,))

    @property
    def blocks(self) -> LayerList:
        return sublayer(self.base, self.table.blocks)

    @property
    def blocks_parent(self) -> Layer:
        """Returns the layer that loops over the blocks, whose `forward` the fused path replaces."""
        return self.base if self.table.causal else sublayer(self.base, self.table.blocks.rpartition(".")[0])

    def bypassed_roots(self) -> list[Layer]:
        """Returns the outermost of the layers that the fused path never calls."""
        return list(self.blocks_parent.children())

    def bypassed_layers(self) -> list[Layer]:
        """Returns all layers that the fused path never calls."""
        return [layer for root in self.bypassed_roots() for layer in root.sublayers(include_self=True)]

    def surroundings(self, owner: Layer | None = None) -> list[Layer]:
        """Returns the layers outside the fused path: the `owner`, by default the model, and its layers not bypassed."""
        bypassed = set(self.bypassed_layers())
        layers = (self.model if owner is None else owner).sublayers(include_self=True)
        return [layer for layer in layers if layer not in bypassed]

    def snapshot(self) -> Snapshot:
        """Returns a snapshot of the layers and the code that the fused path replaces."""
        return Snapshot(self.bypassed_layers(), self.table_packages, callers=[self.blocks_parent])

    def describe(self, layers: Sequence[Layer]) -> list[LayerDescription]:
        """Returns each layer's class and settings, for detecting a change or a difference between blocks."""
        return [describe_layer(layer, self.idle_settings) for layer in layers]

    def find_unlike_block(self) -> str | None:
        """Returns a fallback reason if a block differs from the first. Only the first is checked against the host."""
        first, *others = (self.describe(block.sublayers(include_self=True)) for block in self.blocks)
        for index, other in enumerate(others, 1):
            differing = describe_difference(first, other)
            if differing:
                return f"block {index} differs from the first in {differing}"
        return None

    def embedding_paths(self) -> list[str]:
        """Returns the paths of the layers that make the first block's input."""
        tables = filter(None, (self.table.embedding, self.table.position_embedding))
        return [join_path(self.base_path, table) for table in tables]

    def attention_names(self) -> list[str]:
        return [f"{name}.{self.table.attention}" for name in self.block_names]

    def block(self, index: int, matrix: Callable[[str], Matrix], array: Callable[[str], np.ndarray | None]) -> Block:
        """Returns one block as the kernels take it. `matrix` and `array` look up its linear layers and norm tensors.

        Both functions take a path within the block.
        """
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

    def current_block(self, index: int, matrix: Callable[[Layer], Matrix] = linear_operand) -> Block:
        """Returns one block's operands, as views of the parameters that its layers hold now."""
        layer = self.blocks[index]
        arrays = {name: view(parameter) for name, parameter in layer.named_parameters()}
        return self.block(index, lambda name: matrix(sublayer(layer, name)), arrays.get)

    def block_norm(self, index: int, name: str, array: Callable[[str], np.ndarray | None]) -> Norm:
        """Returns the operand of the norm at the path `name` in one block."""
        weight = array(f"{name}.weight")
        if weight is None:
            raise TypeError(f"{name} has no weight")
        return self.norm(sublayer(self.blocks[index], name), weight, array(f"{name}.bias"))

    def embed_tokens(self, values: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Returns a decoder's first hidden states, from ids [batch, tokens] or embeddings [batch, tokens, width]."""
        hidden = look_up(sublayer(self.base, self.table.embedding), values) if values.ndim == 2 else values
        if self.table.position_embedding:
            rows = positions + self.table.position_offset
            hidden = hidden + look_up(sublayer(self.base, self.table.position_embedding), rows)
        if self.table.scaled_embedding:
            hidden = hidden * np.float32(hidden.shape[-1] ** 0.5)
        return hidden

    def normalize(self, layer: Layer, hidden: np.ndarray) -> np.ndarray:
        """Computes one of the host's norm layers on an array."""
        epsilons = (vars(layer).get(name) for name in ("_epsilon", "variance_epsilon"))
        norm = cached_operand(layer, self._current_norm, *epsilons)
        normalize = plugins.kernels()._normalize or portable.normalize
        return normalize(norm, np.ascontiguousarray(hidden))

    def _current_norm(self, layer: Layer) -> Norm:
        bias = layer._parameters.get("bias")
        return self.norm(layer, view(layer.weight), None if bias is None else view(bias))

    def final_norm(self, hidden: np.ndarray) -> np.ndarray:
        """Applies the norm after the last block, if the model has one."""
        path = self.table.final_norm
        return self.normalize(sublayer(self.base, path), hidden) if path else hidden

    def norm(self, layer: Layer, weight: np.ndarray, bias: np.ndarray | None) -> Norm:
        """Returns the operand that computes one of the host's norm layers with these parameters."""
        centered = isinstance(layer, paddle.nn.LayerNorm)
        epsilon = layer._epsilon if centered else layer.variance_epsilon
        return Norm(weight, bias, centered, epsilon, self.table.norm_offset)

    def final_states(self, output: Any) -> np.ndarray:
        """Returns the final hidden states among the outputs of the `blocks_parent`."""
        return flatten_outputs(output)[0]

    def distance_bias(self, length: int) -> np.ndarray | None:
        """Returns the position bias of attention's scores, [heads, length, length], or None if the model has none."""
        return None

    def packed_rotary(self, length: int) -> np.ndarray | None:
        """Returns an encoder's RoPE table [length, head_dim], cosines then sines, or None if the model has none."""
        return None

    def trial_ids(self) -> np.ndarray:
        """Returns the few token ids on which the fused path is compared with the host's layers."""
        count = min(_TRIAL_TOKENS, self.dimensions.context_limit)
        return (np.arange(count, dtype=np.int64) + 3) % self.dimensions.vocabulary  # past the usual ids of padding

    @abstractmethod
    def rotary(self, positions: np.ndarray, length: int) -> np.ndarray | None:
        """Returns cosines then sines at `positions`, in a context of `length` tokens, or None without RoPE."""

    @abstractmethod
    def trial(self) -> TransformerInputs:
        """Returns the fixed test inputs on which the fused path is compared with the host's layers."""

    @abstractmethod
    def run_trial(self) -> None:
        """Runs the inputs of `trial` through the host's own `blocks_parent`."""


def bind_transformer(
    kind: Callable[[Layer, str, Architecture], Transformer], model: Layer, bound: BoundTable
) -> Transformer:
    """Builds the `Transformer` subclass `kind` for a model. Raises NotFusable unless the table describes the model."""
    try:
        transformer = kind(model, bound.base_path, bound.table)
        linears = [sublayer(block, name) for block in transformer.blocks for name in transformer.projections.names]
        owner = transformer.blocks_parent
    except (KeyError, IndexError):
        raise NotFusable(f"the model lacks layers that the {bound.table.name} table names") from None
    for layer in linears:
        if not is_linear(layer):
            raise NotFusable(f"a {type(layer).__name__} stands where a linear layer belongs")
    if users_instance_method(owner, "forward") or is_users_function(type(owner).forward, transformer.table_packages):
        raise NotFusable(f"the forward of its {type(owner).__name__} is not the host's own code")
    if len(set(linears)) < len(linears):
        raise NotFusable("the blocks share layers")
    return transformer


def fused_activation(name: str | None) -> str:
    """Returns the kernels' name for an activation of a config."""
    if name not in _ACTIVATIONS:
        raise NotFusable(f"the fused block has no {name} activation")
    return _ACTIVATIONS[name]


class TextTransformer(Transformer):
    """A transformer whose input is token ids alone."""

    @property
    def can_stream(self) -> bool:
        """Returns whether calibration can run its blocks one at a time, each from its own weights and input alone."""
        return not self.table.position_bias and (self.table.causal or not self.table.rotary)

    def trial_tokens(self) -> TokenSample:
        """Returns the `trial_ids` as a sample."""
        ids = self.trial_ids()
        return TokenSample(ids, np.zeros_like(ids))

    def trial(self) -> TransformerInputs:
        return self.make_inputs([self.trial_tokens()])

    def run_trial(self) -> None:
        self.run_base(self.trial_tokens())

    def make_inputs(self, samples: Sequence[TokenSample]) -> TransformerInputs:
        """Returns the first block's hidden states and positions, for samples of one length."""
        hidden = self.embed(samples)
        batch, tokens, _ = hidden.shape
        return TransformerInputs(hidden, np.broadcast_to(np.arange(tokens), (batch, tokens)))

    @abstractmethod
    def embed(self, samples: Sequence[TokenSample]) -> np.ndarray:
        """Returns the first block's hidden states, for samples of one length."""

    @abstractmethod
    def run_base(self, sample: TokenSample) -> None:
        """Runs a sample through the host's own forward pass of the base model, and discards the output."""

    @abstractmethod
    def output_from_hidden(self, sample: TokenSample, hidden: np.ndarray) -> object:
        """Returns the model's output for a sample, given the hidden states after its last block."""
