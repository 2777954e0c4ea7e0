"""Exports DINOv2-small from transformers, as an ONNX graph from 224 × 224 images to their embeddings."""

import sys

import torch
from transformers import AutoModel

SIDE = 224


class Embedder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="eager")
        embeddings = self.model.embeddings
        tokens = torch.zeros(1, 1 + (SIDE // self.model.config.patch_size) ** 2, self.model.config.hidden_size)
        positions = embeddings.interpolate_pos_encoding(tokens, SIDE, SIDE).detach()
        embeddings.interpolate_pos_encoding = lambda *_: positions  # or the graph would resize them on every call

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(images).pooler_output


if __name__ == "__main__":
    example = torch.zeros(1, 3, SIDE, SIDE)
    axes = {"x": {0: "batch"}}
    torch.onnx.export(Embedder().eval(), (example,), sys.argv[1], input_names=["x"], dynamic_axes=axes, dynamo=False)
    print("{}")
