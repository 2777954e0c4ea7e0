"""The command `paddle-quant`, with a table for Llama that says only which layer feeds which."""

import paddle_quant_plugin as pq
from paddle_quant_plugin import plugins
from paddle_quant_plugin.cli.app import script

# No plugin may take a built-in family's name, so this goes behind the hook.
plugins.registry("architectures")["llama"] = pq.Architecture(
    name="llama",
    blocks="layers",
    inputs={
        "attention": pq.BlockInput(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "input_layernorm"),
        "attention output": pq.BlockInput(("self_attn.o_proj",), "self_attn.v_proj", through_attention=True),
        "MLP": pq.BlockInput(("mlp.gate_proj", "mlp.up_proj"), "post_attention_layernorm"),
        "MLP output": pq.BlockInput(("mlp.down_proj",), "mlp.up_proj"),
    },
)
script()
