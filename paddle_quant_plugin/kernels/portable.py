"""The kernels in NumPy: the slow path, and the oracle of the native ones."""

import numpy as np

from ..numerics.activations import round_activations
from ..numerics.algebra import algebra
from ..numerics.weight import column_chunks
from .cache import LayerStore
from .interface import Kernels, Pass, Stack
from .operands import Block, Matrix, Norm, check_array


def matmul(matrix: Matrix, rows: np.ndarray) -> np.ndarray:
    check_array("a matmul's input", rows, (len(rows), matrix.inputs))
    if matrix.layout is None:
        output = algebra().matmul(rows, matrix.data)
    else:
        output = np.empty((len(rows), matrix.outputs), np.float32)
        if len(rows):
            rounded = (
                rows
                if matrix.weight_only
                else round_activations(rows, matrix.precision, matrix.layout.block, matrix.step)
            )
            for chunk in column_chunks((matrix.inputs, matrix.outputs)):
                output[:, chunk] = algebra().matmul(rounded, matrix.unpack(chunk).dequantize())
    return output if matrix.bias is None else output + matrix.bias


def normalize(norm: Norm, rows: np.ndarray) -> np.ndarray:
    if norm.centered:
        rows = rows - rows.mean(-1, keepdims=True)
    rows = rows / np.sqrt(np.square(rows).mean(-1, keepdims=True) + np.float32(norm.epsilon))
    rows *= norm.weight + np.float32(norm.weight_offset)
    return rows if norm.bias is None else rows + norm.bias


def _activate(kind: str, x: np.ndarray) -> np.ndarray:
    from scipy.special import expit, ndtr

    if kind == "gelu_tanh":
        return x * expit(1.59576912 * (x + 0.044715 * x**3))
    return np.maximum(x, 0) if kind == "relu" else x * {"silu": expit, "gelu": ndtr}[kind](x)


def _rotate(heads: np.ndarray, rotary: np.ndarray) -> np.ndarray:
    (x, y), (cosine, sine) = np.split(heads, 2, -1), np.split(rotary[:, :, None, None], 2, -1)
    return np.concatenate([x * cosine - y * sine, y * cosine + x * sine], -1)


def _attend(block: Block, store: LayerStore, job: Pass, projected: list[np.ndarray]) -> np.ndarray:
    batch, tokens, _ = job.hidden.shape
    parts = [part.reshape(batch, tokens, block.kv_heads, -1, block.head_dim) for part in projected]
    queries, keys, values = parts if len(parts) == 3 else np.split(parts[0], [-2, -1], axis=3)
    if job.rotary is not None:
        queries, keys = _rotate(queries, job.rotary), _rotate(keys, job.rotary)
    store.write(job.past, keys[:, :, :, 0].swapaxes(1, 2), values[:, :, :, 0].swapaxes(1, 2))
    keys, values = store.read(job.past + tokens)
    scores = queries.transpose(0, 2, 3, 1, 4) @ keys[:, :, None].swapaxes(3, 4) / np.float32(block.head_dim**0.5)
    visible = np.tri(tokens, job.past + tokens, job.past if block.causal else job.past + tokens, dtype=bool)
    if job.mask is not None:
        visible = visible & job.mask[:, None, None, None]
    scores = np.where(visible, scores, np.float32(-1e30))
    weights = np.exp(scores - scores.max(-1, keepdims=True)) * visible
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-30)
    return np.ascontiguousarray((weights @ values[:, :, None]).transpose(0, 3, 1, 2, 4)).reshape(batch * tokens, -1)


class PortableStack(Stack):
    def _run(self, job: Pass) -> None:
        hidden = job.hidden.reshape(-1, self.width)

        def project(site: int, matrices: tuple[Matrix, ...], rows: np.ndarray) -> list[np.ndarray]:
            if job.taps:
                job.taps[site][...] = rows
            return [matmul(matrix, rows) for matrix in matrices]

        for block, store in zip(self.blocks, job.cache.layers, strict=True):
            qkv = project(0, block.qkv, normalize(block.attention_norm, hidden) if block.pre_norm else hidden)
            hidden += project(1, (block.output,), _attend(block, store, job, qkv))[0]
            if not block.pre_norm:
                hidden[...] = normalize(block.attention_norm, hidden)
            up = np.hstack(project(2, block.up, normalize(block.mlp_norm, hidden) if block.pre_norm else hidden))
            inner = _activate(block.activation, up[:, : block.down.inputs])
            hidden += project(3, (block.down,), inner * up[:, block.down.inputs :] if block.gated else inner)[0]
            if not block.pre_norm:
                hidden[...] = normalize(block.mlp_norm, hidden)
        if job.only_token is not None:
            hidden[: len(job.hidden)] = job.hidden[:, job.only_token].copy()


PORTABLE = Kernels("portable", 0, matmul, PortableStack)
