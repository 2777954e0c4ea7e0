"""Writes an encoder for ONNX Runtime, after its own transformer optimizer, in float and in dynamic int8."""

import math
from pathlib import Path

import onnx
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

INPUTS = ["input_ids", "attention_mask"]


def attention(hidden: torch.Tensor, mask: torch.Tensor, projections: list[torch.nn.Linear], heads: int) -> torch.Tensor:
    """Computes attention in the form that the optimizer fuses, which is not that of transformers 5."""
    width = projections[0].out_features
    split_shape = (*hidden.size()[:-1], heads, width // heads)
    queries, keys, values = (layer(hidden).view(split_shape).permute(0, 2, 1, 3) for layer in projections)
    scores = queries @ keys.transpose(-1, -2) / math.sqrt(width // heads) + mask
    context = (scores.softmax(-1) @ values).permute(0, 2, 1, 3)
    return context.reshape(*context.size()[:-2], width)


class Exported(torch.nn.Module):
    """Gives a BERT's hidden states, or a DistilBERT classifier's logits."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        mask = (1.0 - attention_mask[:, None, None, :].float()) * -10000.0
        if self.model.config.model_type == "bert":
            return self.bert(input_ids, mask)
        return self.distilbert(input_ids, mask)

    def bert(self, input_ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        hidden = self.model.embeddings(input_ids, torch.zeros_like(input_ids))
        for block in self.model.encoder.layer:
            own = block.attention.self
            context = attention(hidden, mask, [own.query, own.key, own.value], self.model.config.num_attention_heads)
            hidden = block.attention.output(context, hidden)
            hidden = block.output(block.intermediate(hidden), hidden)
        return hidden

    def distilbert(self, input_ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        base = self.model.distilbert
        hidden = base.embeddings(input_ids)
        for block in base.transformer.layer:
            own = block.attention
            context = attention(hidden, mask, [own.q_lin, own.k_lin, own.v_lin], self.model.config.n_heads)
            hidden = block.sa_layer_norm(own.out_lin(context) + hidden)
            hidden = block.output_layer_norm(block.ffn(hidden) + hidden)
        return self.model.classifier(self.model.pre_classifier(hidden[:, 0]).relu())


def export(source: Path, folder: Path) -> tuple[Path, Path]:
    config = AutoConfig.from_pretrained(source)
    loader = AutoModel if config.model_type == "bert" else AutoModelForSequenceClassification
    model = loader.from_pretrained(source).eval()
    example = (torch.arange(100, 116).reshape(2, 8), torch.tensor([[1] * 8, [1] * 5 + [0] * 3]))
    exported = Exported(model).eval()
    torch.testing.assert_close(exported(*example), model(*example)[0], atol=1e-3, rtol=1e-3)

    float_file = folder / "float.onnx"
    axes = {name: {0: "batch", 1: "tokens"} for name in INPUTS}
    torch.onnx.export(exported, example, float_file, input_names=INPUTS, dynamic_axes=axes, dynamo=False)
    optimized = optimize_model(str(float_file), "bert", config.num_attention_heads, config.hidden_size)
    if optimized.get_fused_operator_statistics()["Attention"] != config.num_hidden_layers:
        raise SystemExit("The optimizer left attention unfused, so this would be a weak peer.")
    optimized.save_model_to_file(str(float_file))

    int8_file = folder / "int8.onnx"
    options = {"per_channel": True, "reduce_range": True, "weight_type": QuantType.QInt8}
    quantize_dynamic(float_file, int8_file, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT}, **options)
    return float_file, int8_file
