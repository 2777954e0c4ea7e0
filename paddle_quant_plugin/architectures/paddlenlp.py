"""The architecture tables of PaddleNLP's model families, each named by its config's `model_type`."""

from dataclasses import replace

from .tables import Architecture

LLAMA = Architecture(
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

_GPT = replace(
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
)

# These families keep the layer names of Hugging Face's transformers.
_XLM_ROBERTA = replace(
    _BERT,
    name="xlm-roberta",
    blocks="encoder.layer",
    attention="attention.self",
    qkv=(("attention.self.query", "attention.self.key", "attention.self.value"),),
    output="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up=(("intermediate.dense",),),
    down="output.dense",
    mlp_norm="output.LayerNorm",
    positions_follow_padding=True,
    unless=(("is_decoder", True),),
)
_MEGATRON_BERT = replace(
    _XLM_ROBERTA,
    name="megatronbert",
    pre_norm=True,
    attention_norm="attention.layer_norm",
    mlp_norm="layer_norm",
    final_norm="encoder.layer_norm",
    positions_follow_padding=False,
    unless=(),
)
_MPNET = replace(
    _XLM_ROBERTA,
    name="mpnet",
    attention="attention",
    qkv=(("attention.q", "attention.k", "attention.v"),),
    output="attention.o",
    attention_norm="attention.layer_norm",
    up=(("ffn",),),
    down="ffn_output",
    mlp_norm="layer_norm",
    position_bias="encoder.relative_attention_bias",
    unless=(),
)

# The encoder alone. A decoder's blocks also attend to the encoder's output, which the fused block does not.
_BART = replace(_BERT, name="bart", blocks="encoder.encoder.layers", embedding="encoder.embed_tokens", unless=())

ARCHITECTURES = (
    LLAMA,
    replace(LLAMA, name="qwen3"),
    replace(LLAMA, name="ernie4_5"),
    replace(LLAMA, name="qwen2", activation=None),
    replace(LLAMA, name="mistral", activation=None, cache_token_axis=2),
    replace(LLAMA, name="gemma", activation="gelu", scaled_embedding=True, norm_offset=1.0),
    _GPT,
    replace(
        _GPT, name="opt", final_norm="decoder.final_layer_norm", activation=None, position_offset=2, cache_token_axis=2
    ),
    _BERT,
    replace(_BERT, name="distilbert"),
    replace(_BERT, name="electra"),
    replace(_BERT, name="ernie"),
    replace(_BERT, name="ernie_gram"),
    replace(_BERT, name="ernie_m", position_offset=2),
    replace(_BERT, name="ppminilm"),
    replace(_BERT, name="roberta", positions_follow_padding=True),
    replace(_BERT, name="roformer", rotary="self_attn.rotary", unless=(("rotary_value", True),)),
    replace(_BERT, name="skep"),
    replace(_BERT, name="tinybert"),
    _XLM_ROBERTA,
    _MEGATRON_BERT,
    _MPNET,
    _BART,
    replace(_BART, name="blenderbot", pre_norm=True, unless=(("normalize_before", False),)),
    replace(_BART, name="blenderbot_small", unless=(("normalize_before", True),)),
    replace(_BART, name="mbart", pre_norm=True, final_norm="encoder.encoder.norm"),
    replace(_BART, name="pegasus", pre_norm=True),
)
