"""The tables of the document models' decoders, and of PaddleOCR-VL's vision encoder.

PaddleNLP has families of the same names that compute other things, so these names begin with the host's.
"""

from dataclasses import replace

from .tables import Architecture

HEAD = "lm_head"

_QWEN2 = Architecture(
    name="paddlex.qwen2",
    causal=True,
    pre_norm=True,
    blocks="layers",
    embedding="embed_tokens",
    attention_norm="input_layernorm",
    mlp_norm="post_attention_layernorm",
    output="self_attn.o_proj",
    up=(("mlp.gate_proj", "mlp.up_proj"), ("mlp.gate_up_fused_proj",)),
    down="mlp.down_proj",
    final_norm="norm",
    rotary="self_attn.rotary_emb",
)
_QWEN2_VL = replace(_QWEN2, name="paddlex.qwen2_vl", cache_token_axis=2)
_ERNIE = replace(
    _QWEN2, name="paddlex.ernie4_5", packed_by_head=False, up=(("mlp.up_gate_proj",),), rotary="rotary_emb"
)

_SIGLIP = Architecture(
    name="paddlex.siglip",
    pre_norm=True,
    blocks="encoder.layers",
    embedding="embeddings",
    attention_norm="layer_norm1",
    mlp_norm="layer_norm2",
    output="self_attn.out_proj",
    up=(("mlp.fc1",),),
    down="mlp.fc2",
    rotary="encoder.rotary_pos_emb",
)

# By the class of the layer that a table's paths start from.
DECODERS = {"Ernie4_5Model": _ERNIE, "Qwen2Model": _QWEN2, "Qwen2VLModel": _QWEN2_VL, "Qwen2_5_VLModel": _QWEN2_VL}
VISION_ENCODERS = {"SiglipVisionTransformer": _SIGLIP}
ARCHITECTURES = (_ERNIE, _QWEN2, _QWEN2_VL, _SIGLIP)
