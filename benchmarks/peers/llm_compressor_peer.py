"""llm-compressor's 4-bit GPTQ, asymmetric in groups of 64, on 32 windows of 512 tokens. The caller times it.

usage: llm_compressor_peer.py MODEL_FOLDER TEXT OUTPUT_FOLDER THREADS
"""

import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

if __name__ == "__main__":
    folder, text, output, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(Path(text).read_text("utf-8")[:200_000], add_special_tokens=False)["input_ids"]
    windows = Dataset.from_list(
        [{"input_ids": ids[at : at + 512], "attention_mask": [1] * 512} for at in range(0, 32 * 512, 512)]
    )
    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 64}
    recipe = GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])
    # float32, since most CPUs only emulate the checkpoint's bfloat16.
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=windows,
        recipe=recipe,
        max_seq_length=512,
        num_calibration_samples=32,
        output_dir=output,
    )
    print("\n{}")
