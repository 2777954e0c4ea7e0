"""Architecture tables, each of which describes one model family.

A table says where the transformer blocks are and which layer feeds which. It may also say what a block computes, so
that the native kernels can run whole blocks in one call (the fused path).
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain

ATTENTION = "attention"
ATTENTION_OUTPUT = "attention output"
MLP = "MLP"
MLP_OUTPUT = "MLP output"

_NEEDED_FOR_FUSION = ("embedding", "attention_norm", "mlp_norm", "output", "up", "down")


@dataclass(frozen=True)
class BlockInput:
    """A tensor inside a block that linear layers read. Layers are named by their paths in the block.

    Attributes:
        readers: Every layer that reads the tensor. A name that a block lacks is skipped, so that one table serves a
            family with separate and with combined projections.
        source: The norm or linear layer whose output channels the tensor is made of, or a tuple of alternative names
            for it. AWQ and SmoothQuant divide those channels by the scales that they multiply the readers by. If the
            source has more channels than the tensor, as a combined gate and up projection has, its last channels count.
        through_attention: If true, the source is the value projection, alone or combined with the query and key
            projections, and the tensor is attention's output. Query heads that share a value head then share its
            scales.
    """

    readers: tuple[str, ...]
    source: str | tuple[str, ...] = ()
    through_attention: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.readers, str):
            raise TypeError(f"readers is a tuple of names, such as ({self.readers!r},)")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The architecture table of a model family. `name`, `blocks` and `inputs` are all that calibration needs.

    The other fields are the fused description. They are optional, and say that every block is a standard transformer
    block, which the native kernels compute in one call. `blocks`, the embeddings and `final_norm` are paths in the
    base model, and the other layers are paths in a block.

    Attributes:
        name: The `model_type` of a PaddleNLP config, or the class name of any other model.
        blocks: The path of the list of transformer blocks.
        inputs: Which layer feeds which, under names of your choice. A fused description implies them.
        norm_offset: What a norm adds to its weight before it multiplies by it.
        causal: Whether a token attends only to those before it.
        pre_norm: Whether the norms come before attention and the MLP, and not after their residual sums.
        embedding: The token embedding of a decoder, or the whole embedding layer of an encoder.
        attention_norm: The norm that belongs to attention.
        mlp_norm: The norm that belongs to the MLP.
        attention: The attention layer.
        qkv: Alternative sets of names: the query, key and value projections, or one projection that combines them. The
            first set that a block has is used.
        packed_by_head: Whether a combined projection has the queries, key and value of each key head in turn. If not,
            it has all queries, then all keys, then all values.
        output: The projection after attention.
        up: Alternative sets of names, as in `qkv`: the MLP's first projection, or its gate and up projections.
        down: The MLP's last projection.
        activation: The MLP's activation. By default it is the config's `hidden_act`.
        final_norm: The norm after the last block.
        rotary: The layer that gives the rotary cosines and sines.
        position_embedding: A decoder's learned position embedding.
        position_offset: The row of the position embedding at which a sequence starts.
        position_bias: An encoder's relative position embedding, which is added to attention's scores, as in MPNet.
        scaled_embedding: Whether the embedding is multiplied by the square root of its width.
        positions_follow_padding: Whether positions count from just past the padding id.
        cache_token_axis: The axis of the tokens in the keys and values that the model's own code caches.
        bare_output: Whether the base model returns a lone tensor without a tuple around it.
        unless: Pairs of a config option and a value. A model with such a value computes something else than the fused
            description says, and is not fused.
    """

    name: str
    blocks: str
    inputs: Mapping[str, BlockInput] = field(default_factory=dict, hash=False)
    norm_offset: float = 0.0

    causal: bool = False
    pre_norm: bool = False
    embedding: str = ""
    attention_norm: str = ""
    mlp_norm: str = ""
    attention: str = "self_attn"
    qkv: tuple[tuple[str, ...], ...] = (
        ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        ("self_attn.qkv_proj",),
    )
    packed_by_head: bool = True
    output: str = ""
    up: tuple[tuple[str, ...], ...] = ()
    down: str = ""
    activation: str | None = None
    final_norm: str | None = None
    rotary: str | None = None
    position_embedding: str | None = None
    scaled_embedding: bool = False
    positions_follow_padding: bool = False
    cache_token_axis: int = 1
    bare_output: bool = False
    unless: tuple[tuple[str, object], ...] = ()
    position_offset: int = 0
    position_bias: str | None = None

    def __post_init__(self) -> None:
        missing = [name for name in _NEEDED_FOR_FUSION if not getattr(self, name)]
        if 0 < len(missing) < len(_NEEDED_FOR_FUSION):
            raise TypeError(f"the fused description of {self.name} lacks {', '.join(missing)}")


def has_fused_description(table: Architecture) -> bool:
    return bool(table.down)


def standard_inputs(table: Architecture) -> dict[str, BlockInput]:
    """Returns the inputs of the four projections that a fused description implies, in the order of computation."""
    # A norm that comes after the residual sum also feeds the next residual, so no scale can be folded into it.
    attention_source = table.attention_norm if table.pre_norm else ()
    mlp_source = table.mlp_norm if table.pre_norm else ()
    value_projections = tuple(names[-1] for names in table.qkv)
    up_projections = tuple(names[-1] for names in table.up)
    return {
        ATTENTION: BlockInput(tuple(chain(*table.qkv)), attention_source),
        ATTENTION_OUTPUT: BlockInput((table.output,), value_projections, through_attention=True),
        MLP: BlockInput(tuple(chain(*table.up)), mlp_source),
        MLP_OUTPUT: BlockInput((table.down,), up_projections),
    }


def table_inputs(table: Architecture) -> Mapping[str, BlockInput]:
    """Returns the inputs that a table declares, or else those that its fused description implies."""
    if table.inputs or not has_fused_description(table):
        return table.inputs
    return standard_inputs(table)


@dataclass(frozen=True)
class BoundTable:
    """An architecture table applied to one model, with the path of its base model and its count of attention heads."""

    table: Architecture
    base_path: str
    heads: int | None
