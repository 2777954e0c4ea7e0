"""Runs where transformers is installed: peer_settings.py CLASS...

For each class it saves a tiny random model as `CLASS/usual`, and one more for each setting of its config with another
value, as `CLASS/SETTING=VALUE`. Beside each lies the output that transformers computes.
"""

import inspect
import sys

import numpy as np
import torch
import transformers

SIZES = {
    64: "vocab_size",
    16: "hidden_size d_model dim n_embd emb_dim embedding_size word_embed_proj_dim pooler_hidden_size",
    24: "intermediate_size hidden_dim d_ff d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers num_heads "
    "num_attention_heads n_head n_heads num_key_value_heads encoder_attention_heads decoder_attention_heads",
    8: "d_kv d_head head_dim",
    48: "max_position_embeddings n_positions",
}
# For the settings whose usual value does not show what else they take.
OTHER_VALUES = {
    "sliding_window": [4],
    "n_inner": [24],
    "head_dim": [4],
    "num_key_value_heads": [1],
    "pad_token_id": [7],
    "pos_att_type": [["c2p", "p2c"]],
    "layer_types": [["sliding_attention", "full_attention"]],
    "feed_forward_proj": ["gated-gelu", "gated-silu", "relu", "gelu"],
    "pooling_type": ["max"],
    "attention_type": ["factorized"],
    "rope_parameters": [
        {"rope_type": "default", "rope_theta": 50.0},
        {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5},
        {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0},
        {"rope_type": "dynamic", "rope_theta": 50.0, "factor": 2.0},
        {"rope_type": "yarn", "rope_theta": 50.0, "factor": 2.0},
        {
            "rope_type": "llama3",
            "rope_theta": 50.0,
            "factor": 4.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        },
    ],
}
# Some settings act only along with others, and the published models have these.
COMPANY = {
    "Qwen2": {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 6},
    "Qwen3": {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 6},
    "Deberta": {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_biased_input": False},
    "DebertaV2": {
        "relative_attention": True,
        "pos_att_type": ["c2p", "p2c"],
        "position_biased_input": False,
        "position_buckets": 8,
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
    },
}
ACTIVATIONS = ["relu", "gelu", "gelu_new", "silu"]
OF_THE_OUTPUT = ("return_dict", "output_attentions", "output_hidden_states")
IDS = np.random.default_rng(0).integers(5, 64, (1, 20))
IDS[0, 3] = 7


def other_values(name, value):
    if name in OTHER_VALUES:
        return OTHER_VALUES[name]
    if name in OF_THE_OUTPUT or name.endswith(("_id", "_index")):
        return []
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, float):
        return [1e-3, 0.3]
    if isinstance(value, int):
        return [2 * value if value > 0 else 4]
    return ACTIVATIONS if isinstance(value, str) and "act" in name else []


def save(kind, settings, folder, ids=IDS, mask=None):
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    ids = torch.from_numpy(ids)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids) if mask is None else torch.from_numpy(mask)}
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = ids
    with torch.no_grad():
        output = model(**inputs)[0]
    model.save_pretrained(folder)
    np.savez(f"{folder}/run.npz", output=output.numpy(), **inputs)


def usual_settings(kind):
    defaults = kind.config_class().to_dict()
    usual = {key: size for size, keys in SIZES.items() for key in keys.split() if key in defaults}
    usual |= {key: 2 for key in ("pad_token_id", "bos_token_id", "eos_token_id") if (defaults.get(key) or 0) >= 64}
    return usual | COMPANY.get(kind.config_class.__name__.removesuffix("Config"), {})


def save_variants(name):
    kind = getattr(transformers, name)
    usual = usual_settings(kind)
    save(kind, usual, f"{name}/usual")
    for key, value in kind.config_class(**usual).to_dict().items():
        for number, other in enumerate(other_values(key, value)):
            try:
                if other != value:
                    label = other if isinstance(other, bool | int | float | str) else number
                    save(kind, usual | {key: other}, f"{name}/{key}={label}")
            except Exception:  # transformers takes no such model
                continue


def be_quiet():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)


if __name__ == "__main__":
    be_quiet()
    for argument in sys.argv[1:]:
        save_variants(argument)
