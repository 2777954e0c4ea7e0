"""The model families, as tables."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Declares that a family is a stack of standard transformer blocks, and names its layers.

    `blocks`, the embeddings and `final_norm` are paths in the base model; the other layers, in a block.
    `qkv` and `up` list alternatives, of which the first that a block has is taken.
    """

    name: str
    causal: bool
    pre_norm: bool
    blocks: str
    embedding: str
    attention_norm: str
    mlp_norm: str
    output: str
    up: tuple[tuple[str, ...], ...]
    down: str
    attention: str = "self_attn"
    qkv: tuple[tuple[str, ...], ...] = (
        ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        ("self_attn.qkv_proj",),
    )
    activation: str | None = None  # None: the config's hidden_act
    final_norm: str | None = None
    rotary: str | None = None
    position_embedding: str | None = None
    scaled_embedding: bool = False  # by the square root of the width
    positions_follow_padding: bool = False  # they count from just past the padding id
    norm_offset: float = 0.0  # added to a norm's weight
    cache_token_axis: int = 1  # of the host's own key and value tensors
    bare_output: bool = False  # the base model returns a lone tensor without a tuple around it
    # Config values under which the family computes something else.
    unless: tuple[tuple[str, object], ...] = ()


_LLAMA = Architecture(
    name="llama",
    causal=True,
    pre_norm=True,
    blocks="layers",
    embedding="embed_tokens",
    attention_norm="input_layernorm",
    mlp_norm="post_attention_layernorm",
    output="self_attn.o_proj",
    up=(("mlp.gate_proj", "mlp.up_proj"), ("mlp.gate_up_fused_proj",)),
    down="mlp.down_proj",
    activation="silu",
    final_norm="norm",
    rotary="self_attn.rotary_emb",
    unless=(
        ("alibi", True),
        ("rope", False),
        ("use_long_sequence_strategies", True),
        ("use_last_token_for_generation", True),
    ),
)

_BERT = Architecture(
    name="bert",
    causal=False,
    pre_norm=False,
    blocks="encoder.layers",
    embedding="embeddings",
    attention_norm="norm1",
    mlp_norm="norm2",
    output="self_attn.out_proj",
    up=(("linear1",),),
    down="linear2",
    unless=(("fuse", True),),
)

ARCHITECTURES = (
    _LLAMA,
    replace(_LLAMA, name="qwen2", activation=None),
    replace(_LLAMA, name="mistral", activation=None, cache_token_axis=2),
    replace(_LLAMA, name="gemma", activation="gelu", scaled_embedding=True, norm_offset=1.0),
    replace(
        _BERT,
        name="gpt",
        causal=True,
        pre_norm=True,
        blocks="decoder.layers",
        embedding="embeddings.word_embeddings",
        position_embedding="embeddings.position_embeddings",
        final_norm="decoder.norm",
        activation="gelu_tanh",
        bare_output=True,
        unless=(("normalize_before", False),),
    ),
    _BERT,
    replace(_BERT, name="ernie"),
    replace(_BERT, name="roberta", positions_follow_padding=True),
    replace(_BERT, name="distilbert"),
)
