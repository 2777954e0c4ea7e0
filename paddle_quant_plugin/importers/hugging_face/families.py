"""The families whose Hugging Face checkpoints we read, and every setting of their configs that we understand.

A test changes each setting in turn, and compares what we then compute with transformers.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Family:
    """The config settings of one model type.

    We support any value of a `free` setting, and the listed values of a `limited` one.
    """

    free: frozenset[str]
    limited: Mapping[str, tuple[object, ...]] = field(default_factory=dict)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These bear on training, on speed or on a head that PaddleNLP lacks, and never on the model's output.
IRRELEVANT_SETTINGS = _names(
    """
    architectures model_type dtype torch_dtype transformers_version task_specific_params finetuning_task
    quantization_config attn_implementation chunk_size_feed_forward gradient_checkpointing pretraining_tp
    use_cache output_past reorder_and_upcast_attn slow_but_exact initializer_factor init_std embed_init_std
    initializer_std layerdrop encoder_layerdrop decoder_layerdrop directionality pooler_type pooler_fc_size
    pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head n_ctx tie_weights_ start_n_top end_n_top
    summary_type summary_use_proj summary_activation summary_proj_to_labels is_llama_config
    sbert_ce_default_activation_function
    """
)

_SIZES = _names("vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads")
_ENCODER = _SIZES | _names("max_position_embeddings type_vocab_size layer_norm_eps")
_DECODER = _SIZES | _names(
    "max_position_embeddings num_key_value_heads head_dim rms_norm_eps rope_theta rope_scaling rope_parameters"
)
_WINDOW = _names("sliding_window use_sliding_window max_window_layers layer_types")

_OFF = (False, None)
_ON = (True,)
_ACTIVATIONS = ("gelu", "relu", "silu", "swish")
# The exact GELU and its tanh form differ by under 0.0005, so we treat them as the same.
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")

_PLAIN_ENCODER: dict[str, tuple[object, ...]] = {
    "hidden_act": _ACTIVATIONS,
    "is_decoder": _OFF,
    "add_cross_attention": _OFF,
    "position_embedding_type": ("absolute", None),
    "pruned_heads": ({}, None),
}
_PLAIN_DECODER: dict[str, tuple[object, ...]] = {
    "hidden_act": _ACTIVATIONS,
    "attention_bias": _OFF,
    "mlp_bias": _OFF,
    "partial_rotary_factor": (1, None),
    "is_causal": (True, None),
}
_AS_LLAMA = _PLAIN_DECODER | {"hidden_act": ("silu", "swish")}

_BERT = Family(_ENCODER, _PLAIN_ENCODER)
_DEBERTA = Family(
    _ENCODER
    | _names(
        """
        embedding_size pooler_hidden_size relative_attention max_relative_positions position_biased_input pos_att_type
        position_buckets norm_rel_ebd share_att_key conv_kernel_size conv_act legacy
        """
    ),
    {"hidden_act": ("gelu",), "pooler_hidden_act": ("gelu",), "talking_head": _OFF},
)
_T5 = Family(
    _names(
        """
        vocab_size d_model d_kv d_ff num_layers num_decoder_layers num_heads n_positions layer_norm_epsilon
        relative_attention_num_buckets is_decoder is_gated_act dense_act_fn scale_decoder_outputs
        """
    ),
    {
        "feed_forward_proj": ("relu", "gated-gelu", "gated-silu"),
        "relative_attention_max_distance": (128,),
        "is_encoder_decoder": _ON,
    },
)

FAMILIES = {
    "llama": Family(_DECODER, _AS_LLAMA),
    "qwen3": Family(_DECODER | _WINDOW, _AS_LLAMA),
    "ernie4_5": Family(_DECODER, _AS_LLAMA | {"use_bias": _OFF}),
    "qwen2": Family(_DECODER | _WINDOW, _PLAIN_DECODER | {"attention_bias": (True, False, None)}),
    "mistral": Family(_DECODER | _WINDOW, _PLAIN_DECODER),
    "gemma": Family(
        _DECODER,
        _PLAIN_DECODER
        | {"hidden_act": _GELUS, "hidden_activation": (*_GELUS, None), "use_bidirectional_attention": _OFF},
    ),
    "gpt2": Family(
        _SIZES | _names("n_embd n_inner n_layer n_head n_positions layer_norm_epsilon"),
        {
            "activation_function": _GELUS,
            "scale_attn_weights": _ON,
            "scale_attn_by_inverse_layer_idx": _OFF,
            "add_cross_attention": _OFF,
            "pruned_heads": ({}, None),
        },
    ),
    "bloom": Family(
        _SIZES | _names("n_embed n_layer n_head layer_norm_epsilon apply_residual_connection_post_layernorm")
    ),
    "opt": Family(
        _SIZES | _names("ffn_dim max_position_embeddings word_embed_proj_dim"),
        {
            "activation_function": _ACTIVATIONS,
            "do_layer_norm_before": _ON,
            "_remove_final_layer_norm": _OFF,
            "enable_bias": _ON,
            "layer_norm_elementwise_affine": _ON,
        },
    ),
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": Family(_ENCODER | {"is_decoder"}, _PLAIN_ENCODER | {"is_decoder": (True, False)}),
    "ernie": Family(_ENCODER | _names("use_task_id task_type_vocab_size"), _PLAIN_ENCODER),
    "distilbert": Family(
        _names("vocab_size dim hidden_dim n_layers n_heads max_position_embeddings sinusoidal_pos_embds"),
        {"activation": _ACTIVATIONS, "pruned_heads": ({}, None)},
    ),
    "electra": Family(_ENCODER | {"embedding_size"}, _PLAIN_ENCODER | {"hidden_act": ("gelu",)}),
    "albert": Family(
        _ENCODER | _names("embedding_size num_hidden_groups down_scale_factor gap_size net_structure_type"),
        _PLAIN_ENCODER | {"hidden_act": (*_ACTIVATIONS, "gelu_new"), "inner_group_num": (1,)},
    ),
    "deberta": _DEBERTA,
    "deberta-v2": _DEBERTA,
    "nystromformer": Family(
        _ENCODER | _names("num_landmarks segment_means_seq_len conv_kernel_size"),
        {"hidden_act": (*_ACTIVATIONS, "gelu_new"), "inv_coeff_init_option": _OFF},
    ),
    "squeezebert": Family(
        _ENCODER
        | _names("embedding_size q_groups k_groups v_groups post_attention_groups intermediate_groups output_groups"),
        {"hidden_act": (*_ACTIVATIONS, "gelu_new"), "layer_norm_eps": (1e-12,)},
    ),
    "funnel": Family(
        _names(
            """
            vocab_size d_model d_head d_inner n_head block_sizes block_repeats num_decoder_layers layer_norm_eps
            pool_q_only pooling_type separate_cls
            """
        ),
        {"hidden_act": (*_ACTIVATIONS, "gelu_new"), "attention_type": ("relative_shift",), "truncate_seq": _ON},
    ),
    "xlm": Family(
        _names(
            """
            vocab_size emb_dim n_layers n_heads n_langs use_lang_emb causal max_position_embeddings layer_norm_eps
            bos_index eos_index pad_index unk_index mask_index lang_id id2lang lang2id
            """
        ),
        {"gelu_activation": _ON, "sinusoidal_embeddings": _OFF, "is_encoder": _ON, "asm": _OFF},
    ),
    "bart": Family(
        _names(
            """
            vocab_size d_model encoder_layers decoder_layers encoder_attention_heads decoder_attention_heads
            encoder_ffn_dim decoder_ffn_dim num_hidden_layers max_position_embeddings scale_embedding is_decoder
            """
        ),
        {
            "activation_function": _ACTIVATIONS,
            "tie_word_embeddings": _ON,
            "normalize_before": _OFF,
            "add_final_layer_norm": _OFF,
        },
    ),
    "mpnet": Family(
        _SIZES | _names("max_position_embeddings layer_norm_eps"),
        {"hidden_act": _ACTIVATIONS, "relative_attention_num_buckets": (32,), "pad_token_id": (1,)},
    ),
    "t5": _T5,
    "mt5": _T5,
}
