"""Runs where transformers and llm-compressor are installed: peers.py run FOLDER... or peers.py compress SCHEME..."""

import sys

import numpy as np
import torch
import transformers


def run(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        np.save(f"{folder}/logits.npy", model(torch.from_numpy(np.load("ids.npy"))).logits.numpy())


def compress(scheme):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    sizes = {"vocab_size": 272, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.08)
    transformers.LlamaForCausalLM(config).save_pretrained("float")
    model = transformers.AutoModelForCausalLM.from_pretrained("float")
    oneshot(model=model, recipe=QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"]))
    model.save_pretrained(scheme, save_compressed=True)
    run(scheme)


if __name__ == "__main__":
    for argument in sys.argv[2:]:
        {"run": run, "compress": compress}[sys.argv[1]](argument)
