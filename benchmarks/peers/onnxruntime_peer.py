"""ONNX Runtime's dynamic int8, after its own transformer optimizer: mean milliseconds a sentence, printed as JSON."""

import argparse
import json
import math
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

INPUTS = ["input_ids", "attention_mask"]


def attention(hidden: torch.Tensor, mask: torch.Tensor, projections: list[torch.nn.Linear], heads: int) -> torch.Tensor:
    """In the form that the optimizer looks for. It does not know that of transformers 5, and leaves it unfused."""
    width = projections[0].out_features
    split_shape = (*hidden.size()[:-1], heads, width // heads)
    queries, keys, values = (layer(hidden).view(split_shape).permute(0, 2, 1, 3) for layer in projections)
    scores = queries @ keys.transpose(-1, -2) / math.sqrt(width // heads) + mask
    context = (scores.softmax(-1) @ values).permute(0, 2, 1, 3)
    return context.reshape(*context.size()[:-2], width)


class Exported(torch.nn.Module):
    """A BERT that gives its hidden states, or a DistilBERT classifier."""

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


def export(folder: str, int8_file: Path) -> None:
    config = AutoConfig.from_pretrained(folder)
    loader = AutoModel if config.model_type == "bert" else AutoModelForSequenceClassification
    model = loader.from_pretrained(folder).eval()
    example = (torch.arange(100, 116).reshape(2, 8), torch.tensor([[1] * 8, [1] * 5 + [0] * 3]))
    exported = Exported(model).eval()
    torch.testing.assert_close(exported(*example), model(*example)[0], atol=1e-3, rtol=1e-3)

    float_file = int8_file.with_suffix(".float.onnx")
    axes = {name: {0: "batch", 1: "tokens"} for name in INPUTS}
    torch.onnx.export(exported, example, float_file, input_names=INPUTS, dynamic_axes=axes, dynamo=False)
    optimized = optimize_model(str(float_file), "bert", config.num_attention_heads, config.hidden_size)
    if optimized.get_fused_operator_statistics()["Attention"] != config.num_hidden_layers:
        raise SystemExit("The optimizer left attention unfused, so this would be a weak peer.")
    optimized.save_model_to_file(str(float_file))
    quantize_dynamic(
        float_file,
        int8_file,
        per_channel=True,
        reduce_range=True,
        weight_type=QuantType.QInt8,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("folder")
    arguments.add_argument("tsv", type=Path, help="sentences and their labels, under a header")
    arguments.add_argument("onnx", type=Path, help="the int8 file, which is reused")
    arguments.add_argument("threads", type=int)
    arguments.add_argument("batch", type=int, help="the sentences in a padded batch")
    options = arguments.parse_args()

    if not options.onnx.exists():
        export(options.folder, options.onnx)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    session = onnxruntime.InferenceSession(options.onnx, settings)

    tokenizer = AutoTokenizer.from_pretrained(options.folder)
    rows = [line.split("\t") for line in options.tsv.read_text("utf-8").splitlines()[1:]]
    sentences = [sentence for sentence, _ in rows]
    feeds = []
    for start in range(0, len(sentences), options.batch):
        encoded = tokenizer(sentences[start : start + options.batch], padding=True, return_tensors="np")
        feeds.append({name: encoded[name] for name in INPUTS})

    session.run(None, feeds[0])
    start_time = time.perf_counter()
    outputs = [session.run(None, feed)[0] for feed in feeds]
    figures = {"ms": 1e3 * (time.perf_counter() - start_time) / len(sentences)}
    if outputs[0].ndim == 2:
        labels = np.array([int(label) for _, label in rows])
        figures["accuracy"] = np.mean(labels == np.concatenate(outputs).argmax(1))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
