"""Folders of PaddleX's document models with random weights, written by the host's own rules."""

import base64
import json

import numpy as np
import paddle
import yaml
from paddlex.inference.models.common.tokenizer.qwen2_tokenizer import bytes_to_unicode
from paddlex.inference.models.doc_vlm import modeling
from safetensors.numpy import save_file
from sentencepiece import sentencepiece_model_pb2

VL = "PaddleOCR-VL-0.9B"
DOCBEE = "PP-DocBee-2B"
DOCBEE2 = "PP-DocBee2-3B"
CHART = "PP-Chart2Table"
NAMES = (VL, DOCBEE, DOCBEE2, CHART)
CLASSES = {
    VL: modeling.PaddleOCRVLForConditionalGeneration,
    DOCBEE: modeling.PPDocBeeInference,
    DOCBEE2: modeling.PPDocBee2Inference,
    CHART: modeling.PPChart2TableInference,
}

_DECODER = {
    "vocab_size": 467,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rope_theta": 100.0,
}
_VL_TOKENS = ("<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_END|>")
_QWEN_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>")
_QWEN_IDS = {"eos_token_id": 258, "vision_start_token_id": 259, "image_token_id": 261, "video_token_id": 262}
_QWEN = _DECODER | _QWEN_IDS | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
CONFIGS = {
    VL: _DECODER
    | {"head_dim": 32, "rope_scaling": {"type": "default", "mrope_section": [4, 6, 6]}}
    | {"vision_start_token_id": 3, "image_token_id": 4, "video_token_id": 6}
    | {
        "vision_config": {
            "hidden_size": 144,
            "intermediate_size": 112,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 56,
        }
    },
    DOCBEE: _QWEN
    | {"tie_word_embeddings": True, "vision_config": {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}},
    DOCBEE2: _QWEN
    | {
        "vision_config": {
            "depth": 16,  # it adds the output of this block to the last one's
            "hidden_size": 32,
            "intermediate_size": 32,
            "out_hidden_size": 64,
            "num_heads": 2,
            "fullatt_block_indexes": [15],
        }
    },
    CHART: {
        "image_token_index": 466,
        "text_config": _DECODER,
        "vision_config": {
            "hidden_size": 32,
            "output_channels": 8,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "mlp_dim": 32,
            "global_attn_indexes": [],
        },
    },
}
_GENERATION = {
    VL: {"eos_token_id": 2, "pad_token_id": 0},
    DOCBEE: {"do_sample": True, "eos_token_id": [258, 256], "pad_token_id": 256, "repetition_penalty": 1.05},
    DOCBEE2: {"eos_token_id": [258, 256], "pad_token_id": 256},
    CHART: {"eos_token_id": 256},
}
_VL_TEMPLATE = (
    "User: {% for part in messages[0]['content'] %}"
    "{{ '" + "".join(_VL_TOKENS) + "' if part['type'] == 'image' else part['text'] }}"
    "{% endfor %}\nAssistant: "
)


def write(folder, name, changes=None, seed=0, dtype=np.float32):
    """`changes` are to its config."""
    folder.mkdir(parents=True)
    settings = CONFIGS[name] | (changes or {})
    _write_json(folder / "config.json", settings)
    _write_json(folder / "generation_config.json", _GENERATION[name])
    (folder / "inference.yml").write_text(yaml.safe_dump({"Global": {"model_name": name}}))
    {VL: _write_vl_processor, CHART: _write_tiktoken}.get(name, _write_qwen_tokenizer)(folder, settings)

    model_class = CLASSES[name]
    model = model_class(model_class.config_class.from_pretrained(str(folder), dtype="float32"))
    randomize(model, seed)
    save_weights(model, folder, dtype)
    return folder


def randomize(model, seed=0):
    """Each layer keeps the size of its input, so that attention is sharp and a wrong position shows."""
    random = np.random.default_rng(seed)
    for name, tensor in model.named_parameters():
        values = random.standard_normal(tensor.shape, np.float32)
        if tensor.ndim == 1:
            values = np.float32(0.1) * values + np.float32(name.endswith("weight"))
        elif "embed_tokens" in name:
            values *= np.float32(0.05)  # or a tied head would only repeat its input
        else:
            values /= np.float32(np.sqrt(tensor.shape[0] if tensor.ndim == 2 else np.prod(tensor.shape[1:])))
        tensor.set_value(values)


def save_weights(model, folder, dtype=np.float32):
    if isinstance(model, CLASSES[DOCBEE] | CLASSES[DOCBEE2]):
        paddle.save(model.state_dict(), str(folder / "model_state.pdparams"))
        return
    transposed = set(model.get_transpose_weight_keys())
    tensors = {}
    for key, tensor in model.get_hf_state_dict().items():
        values = tensor.numpy().astype(dtype)
        tensors[key] = np.ascontiguousarray(values.T if key in transposed else values)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _write_json(path, document):
    path.write_text(json.dumps(document))


def _write_vl_processor(folder, settings):
    proto = sentencepiece_model_pb2.ModelProto()
    kinds = proto.SentencePiece
    proto.trainer_spec.model_type = proto.trainer_spec.BPE
    proto.trainer_spec.byte_fallback = True
    pieces = [("<unk>", kinds.UNKNOWN), ("<s>", kinds.CONTROL), ("</s>", kinds.CONTROL)]
    pieces += [(token, kinds.USER_DEFINED) for token in (*_VL_TOKENS, "<|video_pad|>")]
    pieces += [(f"<0x{byte:02X}>", kinds.BYTE) for byte in range(256)]
    pieces += [(character, kinds.NORMAL) for character in "▁UserOCR:Aitan"]
    pieces += [(f"▁w{number}", kinds.NORMAL) for number in range(len(pieces), settings["vocab_size"])]
    for piece, kind in pieces:
        proto.pieces.add(piece=piece, type=kind)
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    _write_json(folder / "tokenizer_config.json", {"add_bos_token": False})
    _write_json(folder / "preprocessor_config.json", {"min_pixels": 28 * 28 * 4, "max_pixels": 28 * 28 * 1280})
    (folder / "chat_template.jinja").write_text(_VL_TEMPLATE)


def _write_qwen_tokenizer(folder, settings):
    tokens = [*bytes_to_unicode().values(), *_QWEN_TOKENS, "<|video_pad|>"]
    tokens += [f"w{number}" for number in range(len(tokens), settings["vocab_size"])]
    _write_json(folder / "vocab.json", {token: number for number, token in enumerate(tokens)})
    (folder / "merges.txt").write_text("#version: 0.2\n")
    _write_json(folder / "tokenizer_config.json", {"additional_special_tokens": _QWEN_TOKENS[1:]})


def _write_tiktoken(folder, settings):
    """The host puts 208 tokens of its own after these, and the three added ones come last."""
    count = settings["text_config"]["vocab_size"] - 208 - 3
    tokens = [bytes([byte]) for byte in range(256)] + [b"w%d" % number for number in range(256, count)]
    lines = [f"{base64.b64encode(token).decode()} {rank}" for rank, token in enumerate(tokens)]
    (folder / "qwen.tiktoken").write_text("\n".join(lines))
    added = ("<img>", "</img>", "<imgpad>")
    _write_json(folder / "added_tokens.json", {token: count + 208 + number for number, token in enumerate(added)})


def picture(height, width, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
