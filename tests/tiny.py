"""Random two-layer models of every family, built by the real host."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import paddlenlp.transformers as zoo
import tokenizers
from safetensors.numpy import load_file, save_file

FIXTURES = Path(__file__).parent / "fixtures"
VOCABULARY = 272
_SIZE = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZE |= {"intermediate_size": 112, "max_position_embeddings": 512, "pad_token_id": 0, "dtype": "float32"}
_DECODER = {"num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
_FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
FAMILIES = {
    "llama": (zoo.LlamaForCausalLM, _DECODER | {"tie_word_embeddings": True}),
    "llama-fused": (zoo.LlamaForCausalLM, _DECODER | _FUSED),
    "qwen2": (zoo.Qwen2ForCausalLM, _DECODER),
    "qwen2-fused": (zoo.Qwen2ForCausalLM, _DECODER | _FUSED),
    "mistral": (zoo.MistralForCausalLM, _DECODER),
    "gemma": (zoo.GemmaForCausalLM, _DECODER | {"head_dim": 24}),
    "gpt": (zoo.GPTForCausalLM, {"bos_token_id": 1, "eos_token_id": 2}),
    "bert": (zoo.BertForTokenClassification, {"num_labels": 5}),
    "ernie": (zoo.ErnieForSequenceClassification, {"num_labels": 3, "hidden_act": "relu"}),
    "roberta": (zoo.RobertaForQuestionAnswering, {}),
    "distilbert": (zoo.DistilBertForSequenceClassification, {"num_labels": 2}),
    "electra": (zoo.ElectraForSequenceClassification, {"num_labels": 2, "embedding_size": 64}),
    "nezha": (zoo.NeZhaForSequenceClassification, {"num_labels": 2, "use_relative_position": False}),  # no table
}
DECODERS = list(FAMILIES)[:7]
ENCODERS = list(FAMILIES)[7:11]
CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)


def build(family, kind=None, seed=0, **changes):
    usual, settings = FAMILIES[family]
    kind = kind or usual
    return randomized(kind(kind.config_class(**_SIZE | settings | changes)), seed, usual_gain=float(family != "gemma"))


def randomized(model, seed=0, usual_gain=1.0):
    random = np.random.default_rng(seed)
    for name, parameter in model.named_parameters():
        noise = random.standard_normal(parameter.shape, np.float32)
        if parameter.ndim == 1:
            is_gain = ("norm" in name or "ln_" in name) and name.endswith("weight")
            parameter.set_value(0.1 * noise + np.float32(usual_gain * is_gain))
        else:
            parameter.set_value(noise * np.float32(0.1 if "embed" in name else parameter.shape[0] ** -0.5))
    model.eval()
    return model


def save(model, folder, tokenizer=True, **options):
    model.save_pretrained(str(folder), **{"safe_serialization": True} | options)
    if tokenizer:
        save_tokenizer(folder)
    return folder


def save_tokenizer(folder):
    """One token a byte, under a class name that AutoTokenizer does not know."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", *alphabet])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "GPT2Tokenizer", "pad_token": "<pad>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def save_embedder(folder, pooling, modules):
    """Returns the model, and the weight and the bias of its Dense module."""
    model = build("bert", zoo.BertModel)
    save(model, folder)
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(["Pooling", *modules], 1))]
    kinds = (f"sentence_transformers.models.{kind}" for kind in ("Transformer", "Pooling", *modules))
    listed = [{"idx": i, "name": str(i), "path": paths[i], "type": kind} for i, kind in enumerate(kinds)]
    (folder / "modules.json").write_text(json.dumps(listed))
    for name in ("1_Pooling", "2_Dense"):
        (folder / name).mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
    (folder / "2_Dense/config.json").write_text(json.dumps({"activation_function": "torch.nn.modules.activation.Tanh"}))
    weight, bias = (np.random.default_rng(0).normal(0, 0.1, shape).astype("f") for shape in ((24, 64), 24))
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "2_Dense/model.safetensors")
    return model, weight, bias


def ids(batch=2, tokens=20, seed=1):
    return paddle.to_tensor(np.random.default_rng(seed).integers(3, VOCABULARY, (batch, tokens)))


def output(model, input_ids=None, **inputs):
    with paddle.no_grad():
        result = model(input_ids=ids() if input_ids is None else input_ids, **inputs)
    if type(model).__name__.endswith("QuestionAnswering"):
        return np.concatenate([result[0].numpy(), result[1].numpy()])
    return (result[0] if isinstance(result, tuple) else result).numpy()


def error(actual, expected):
    """Relative to the expected values, so that a wrong scale shows."""
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def layer_by_layer(model):
    """A hook that does nothing keeps the model off the fused path."""
    for layer in model.sublayers():
        if "norm" in layer.full_name():
            layer.register_forward_post_hook(lambda *arguments: None)
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def manifest(folder):
    return json.loads((folder / "quantization.json").read_text())


def tensors(folder):
    return load_file(folder / "model.safetensors")


def snapshot(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def python(code, *arguments, **options):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options)
