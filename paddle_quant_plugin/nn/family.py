"""An architecture table, bound to one model."""

from collections.abc import Callable
from functools import reduce

import numpy as np
import paddle

from .. import plugins
from ..architectures.tables import Architecture
from ..kernels.operands import Block, Matrix, Norm
from .layers import QuantizedLinear, is_plain
from .tensors import Derived, to_array

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "relu": "relu",
    "gelu_new": "gelu_tanh",
    "gelu_tanh": "gelu_tanh",
}


def sublayer(layer: paddle.nn.Layer, path: str) -> paddle.nn.Layer:
    return reduce(lambda parent, name: parent._sub_layers[name], path.split("."), layer) if path else layer


def is_paddlenlp(model: paddle.nn.Layer) -> bool:
    """PaddleX has look-alikes of PaddleNLP's classes, which compute other things under the same names."""
    return any(kind.__module__ == "paddlenlp.transformers.model_utils" for kind in type(model).__mro__)


def why_no_family(model: paddle.nn.Layer) -> str | None:
    config = getattr(model, "config", None)
    name = getattr(config, "model_type", None) if is_paddlenlp(model) else None
    architecture = plugins.provided("architectures").get(name or "")
    if architecture is None:
        return f"there is no architecture table for {name or type(model).__name__}"
    for option, value in architecture.unless:
        if getattr(config, option, None) == value:
            return f"the config sets {option}={value}"
    if (activation := architecture.activation or config.hidden_act) not in _ACTIVATIONS:  # type: ignore[union-attr]
        return f"the fused block has no {activation} activation"
    try:
        blocks = list(sublayer(model.base_model, architecture.blocks))
        sites = _sites(architecture, blocks[0])
        linears = [sublayer(block, name) for block in blocks for site in sites for name in site]
    except (KeyError, IndexError, StopIteration):
        return f"the model lacks layers that the {name} table names"
    if stranger := next(
        (each for each in linears if not (isinstance(each, QuantizedLinear) or is_plain(each, paddle.nn.Linear))), None
    ):
        return f"a {type(stranger).__name__} stands where a linear layer belongs"
    return "the blocks share layers" if len(set(map(id, linears))) < len(linears) else None


def _sites(architecture: Architecture, block: paddle.nn.Layer) -> tuple[tuple[str, ...], ...]:
    present = {name for name, _ in block.named_sublayers()}
    qkv, up = [next(filter(present.issuperset, options)) for options in (architecture.qkv, architecture.up)]
    return qkv, (architecture.output,), up, (architecture.down,)


def family_of(model: paddle.nn.Layer) -> "Family | None":
    if why_no_family(model):
        return None
    return Family(model, plugins.provided("architectures")[model.config.model_type])


class Family:
    """`sites` names the matrices that read each of a block's four inputs: qkv, output, up and down."""

    def __init__(self, model: paddle.nn.Layer, architecture: Architecture) -> None:
        config = model.config
        self.model, self.base, self.architecture = model, model.base_model, architecture
        self.prefix = "" if self.base is model else f"{model.base_model_prefix}."
        self.block_names = [f"{self.prefix}{architecture.blocks}.{name}" for name in self.blocks._sub_layers]
        self.sites = _sites(architecture, self.blocks[0])
        self.heads = config.num_attention_heads
        self.kv_heads = (architecture.rotary and getattr(config, "num_key_value_heads", None)) or self.heads
        self.head_dim = getattr(
            sublayer(self.blocks[0], architecture.attention), "head_dim", config.hidden_size // self.heads
        )
        self.activation = _ACTIVATIONS[architecture.activation or config.hidden_act]
        self.context_limit = self._context_limit()
        self._table = Derived()

    @property
    def blocks(self) -> paddle.nn.LayerList:
        return sublayer(self.base, self.architecture.blocks)

    def attention_names(self) -> list[str]:
        return [f"{name}.{self.architecture.attention}" for name in self.block_names]

    def norm(self, layer: paddle.nn.Layer, weight: np.ndarray, bias: np.ndarray | None) -> Norm:
        centered = isinstance(layer, paddle.nn.LayerNorm)
        return Norm(
            weight,
            bias,
            centered,
            layer._epsilon if centered else layer.variance_epsilon,
            self.architecture.norm_offset,
        )

    def block(self, index: int, matrix: Callable[[str], Matrix], array: Callable[[str], np.ndarray | None]) -> Block:
        """One block's operands, from its matrices and its other parameters by their names in the block."""
        architecture, norms = self.architecture, []
        for name in (architecture.attention_norm, architecture.mlp_norm):
            if (weight := array(f"{name}.weight")) is None:
                raise TypeError(f"{name} has no weight")
            norms.append(self.norm(sublayer(self.blocks[index], name), weight, array(f"{name}.bias")))
        qkv, (output,), up, (down,) = (tuple(map(matrix, names)) for names in self.sites)
        shape = self.heads, self.kv_heads, self.activation, architecture.pre_norm, architecture.causal
        return Block(norms[0], norms[1], qkv, output, up, down, *shape)

    def rotary(self, positions: np.ndarray, length: int) -> np.ndarray | None:
        """Cosines then sines at `positions`, in a context of `length`, from the host's own rotary layer."""
        if not self.architecture.rotary:
            return None
        layer = sublayer(self.blocks[0], self.architecture.rotary)
        needed = max(length, int(positions.max()) + 1)
        # Dynamic scaling changes the whole table with each token past the trained length.
        if not (stretched := _is_dynamic(layer) and needed > layer.max_position_embeddings):
            needed = min(
                max(256, 1 << (needed - 1).bit_length()),
                layer.max_position_embeddings if _is_dynamic(layer) else self.context_limit,
            )
        table = self._table.value
        if stretched or self._table.key is not layer or len(table) < needed:
            halves = (
                to_array(part, "the rotary table").reshape(needed, -1)
                for part in layer(paddle.zeros([1], "float32"), seq_len=needed)
            )
            table = np.hstack([half[:, : half.shape[1] // 2] for half in halves])
            if not stretched:
                self._table.value, self._table.key = table, layer
        return table[positions]

    def _context_limit(self) -> int:
        if not self.architecture.rotary:
            offset = self.model.config.pad_token_id + 1 if self.architecture.positions_follow_padding else 0
            return self.model.config.max_position_embeddings - offset
        layer = sublayer(self.blocks[0], self.architecture.rotary)
        return int(layer.max_position_embeddings * (layer.scaling_factor if _is_dynamic(layer) else 1))


def _is_dynamic(rotary: paddle.nn.Layer) -> bool:
    return "Dynamic" in type(rotary).__name__
