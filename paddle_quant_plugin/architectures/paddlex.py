"""The architecture tables of the decoders of PaddleX's document models, and of PaddleOCR-VL's vision encoder.

PaddleNLP has families of the same names that compute other things, so these tables' names begin with "paddlex.".
"""

from dataclasses import replace

from .paddlenlp import LLAMA
from .tables import Architecture

HEAD = "lm_head"

_QWEN2 = replace(LLAMA, name="paddlex.qwen2", activation=None, unless=())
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

# The keys name the class of the layer that a table's paths start from.
DECODERS = {"Ernie4_5Model": _ERNIE, "Qwen2Model": _QWEN2, "Qwen2VLModel": _QWEN2_VL, "Qwen2_5_VLModel": _QWEN2_VL}
VISION_ENCODERS = {"SiglipVisionTransformer": _SIGLIP}
ARCHITECTURES = (_ERNIE, _QWEN2, _QWEN2_VL, _SIGLIP)
