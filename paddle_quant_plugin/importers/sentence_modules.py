"""The modules of sentence-transformers that make a text's embedding from an encoder's hidden states."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

from ..checkpoints.weight_files import open_weights
from ..errors import QuantizationError
from ..nn.tensors import to_tensor
from ..runtime.model_folders import read_json
from .companions import DEFAULT_POOLING, MODULES_NAME, read_modules

# It takes the states [batch, tokens, width], and the mask as ones and zeros [batch, tokens, 1].
Pool = Callable[[paddle.Tensor, paddle.Tensor], paddle.Tensor]

_FAR_BELOW = 1e9
_TINY = 1e-12
_ACTIVATIONS = {"Identity": nn.Identity, "Tanh": nn.Tanh, "ReLU": nn.ReLU, "GELU": nn.GELU, "Sigmoid": nn.Sigmoid}


def _weighted_mean(states: paddle.Tensor, weights: paddle.Tensor) -> paddle.Tensor:
    return paddle.matmul(weights, states, transpose_x=True).squeeze(1) / weights.sum(1).clip(_TINY)


def _last_token(states: paddle.Tensor, mask: paddle.Tensor) -> paddle.Tensor:
    is_last = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True)).astype("float32")
    return _weighted_mean(states, is_last)


# The poolings, in the order in which sentence-transformers concatenates their outputs. Each key holds the name of the
# config's flag, and the value of the newer `pooling_mode`.
_POOLS: dict[tuple[str, str], Pool] = {
    ("cls_token", "cls"): lambda states, mask: states[:, 0],
    ("max_tokens", "max"): lambda states, mask: (states + (mask - 1) * _FAR_BELOW).max(1),
    ("mean_tokens", "mean"): _weighted_mean,
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"): lambda states, mask: (
        _weighted_mean(states, mask) * mask.sum(1).sqrt()
    ),
    ("weightedmean_tokens", "weightedmean"): lambda states, mask: _weighted_mean(states, mask * mask.cumsum(1)),
    ("lasttoken", "lasttoken"): _last_token,
}


class _Normalize(nn.Layer):
    def forward(self, vectors: paddle.Tensor) -> paddle.Tensor:
        return vectors / (vectors * vectors).sum(1, keepdim=True).sqrt().clip(_TINY)


class SentenceHead(nn.Layer):
    """A pooling, and the modules after it. It stops before any `unknown_module`, which we cannot compute."""

    def __init__(self, pools: list[Pool]) -> None:
        super().__init__()
        self._pools = pools
        self.steps = nn.LayerList()
        self.unknown_module: str | None = None

    def forward(self, states: paddle.Tensor, attention_mask: paddle.Tensor) -> paddle.Tensor:
        mask = attention_mask.astype("float32").unsqueeze(2)
        vectors = paddle.concat([pool(states, mask) for pool in self._pools], 1)
        for step in self.steps:
            vectors = step(vectors)
        return vectors


class _Dense(nn.Layer):
    def __init__(self, tensors: Mapping[str, np.ndarray], activation: nn.Layer) -> None:
        super().__init__()
        weight = tensors["linear.weight"]
        self.register_buffer("weight", to_tensor(np.ascontiguousarray(weight.T)))
        self.register_buffer("bias", to_tensor(tensors.get("linear.bias", np.zeros(len(weight), np.float32))))
        self.activation = activation

    def forward(self, vectors: paddle.Tensor) -> paddle.Tensor:
        return self.activation(paddle.matmul(vectors, self.weight) + self.bias)


def _read_dense(companions: Mapping[str, Path], folder: str) -> nn.Layer | None:
    files = [companions.get(f"{folder}/{name}") for name in ("model.safetensors", "pytorch_model.bin")]
    weights = next(filter(None, files), None)
    config = companions.get(f"{folder}/config.json")
    if weights is None or config is None:
        return None
    activation = _ACTIVATIONS.get(str(read_json(config).get("activation_function", "Tanh")).rpartition(".")[2])
    tensors = {name: each.read().astype(np.float32) for name, each in open_weights([weights]).tensors.items()}
    is_plain = "linear.weight" in tensors and not read_json(config).get("use_residual")
    return _Dense(tensors, activation()) if activation and is_plain else None


def _read_pools(path: Path) -> list[Pool]:
    settings = read_json(path)
    named = np.ravel(settings.get("pooling_mode") or []).tolist()
    by_name = {name: pool for (_, name), pool in _POOLS.items()}
    pools = [pool for (flag, _), pool in _POOLS.items() if settings.get(f"pooling_mode_{flag}")]
    if not (named or pools) or not all(name in by_name for name in named):
        raise QuantizationError(f"{path} names no pooling that paddle-quant-plugin knows: {', '.join(by_name)}.")
    return [by_name[name] for name in named] or pools


def read_sentence_head(companions: Mapping[str, Path]) -> SentenceHead | None:
    """Returns the modules that a model's files describe, or None if they name no pooling."""
    modules = read_modules(companions) if MODULES_NAME in companions else {DEFAULT_POOLING.partition("/")[0]: "Pooling"}
    pooling = next((folder for folder, kind in modules.items() if kind == "Pooling"), None)
    if f"{pooling}/config.json" not in companions:
        return None
    head = SentenceHead(_read_pools(companions[f"{pooling}/config.json"]))
    for folder, kind in modules.items():
        if kind in ("Transformer", "Dropout") or folder == pooling:
            continue
        step = _Normalize() if kind == "Normalize" else _read_dense(companions, folder) if kind == "Dense" else None
        if step is None:
            head.unknown_module = folder or kind
            break
        head.steps.append(step)
    return head
