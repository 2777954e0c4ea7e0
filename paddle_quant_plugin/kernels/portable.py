"""The kernels in NumPy: the fallback without a compiler, and the reference for testing the native kernels."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from ..numerics.activations import fake_quantize_activations
from ..numerics.algebra import current_algebra
from ..numerics.rotation import rotate_inputs
from ..numerics.weight import column_chunks
from .cache import CacheFormat, LayerStore
from .interface import Kernels, PackedBatch, Pass, Stack, Tap
from .operands import Block, Matrix, Norm, SamplingSettings, check_array

_TWICE_SQRT_2_OVER_PI = 1.59576912
_GELU_CUBIC = 0.044715
_MASKED_SCORE = np.float32(-1e30)  # finite, so that a query that sees only padding gives no NaN
_MIN_TOTAL_WEIGHT = 1e-30


def matmul(matrix: Matrix, rows: np.ndarray) -> np.ndarray:
    """Returns float32 `rows` [rows, inputs] times the matrix, plus its bias."""
    check_array("a matmul's input", rows, (len(rows), matrix.inputs))
    if matrix.layout is None:
        output = current_algebra().matmul(rows, matrix.data)
    else:
        output = _quantized_matmul(matrix, rows, matrix.layout.block)
    return output if matrix.bias is None else output + matrix.bias


def normalize(norm: Norm, rows: np.ndarray) -> np.ndarray:
    """Applies the norm along the last axis, into a new array."""
    if norm.centered:
        rows = rows - rows.mean(axis=-1, keepdims=True)
    mean_squares = np.square(rows).mean(axis=-1, keepdims=True)
    rows = rows / np.sqrt(mean_squares + np.float32(norm.epsilon))
    rows *= norm.weight + np.float32(norm.weight_offset)
    return rows if norm.bias is None else rows + norm.bias


class PortableStack(Stack):
    """A stack whose blocks run in NumPy."""

    def _run(self, job: Pass) -> None:
        hidden = job.hidden.reshape(-1, self.width)
        for block, store in zip(self.blocks, job.cache.layers, strict=True):
            _run_block(block, store, job, hidden)
        if job.only_token is not None:
            hidden[: len(job.hidden)] = job.hidden[:, job.only_token].copy()

    def _encode(self, job: PackedBatch) -> None:
        blocks = [replace(block, interleaved_rope=True) for block in self.blocks]
        for sequence, (start, end) in enumerate(pairwise(job.offsets)):
            hidden = job.hidden[start:end]
            mask = None if job.mask is None else job.mask[None, start:end]
            rotary = None if job.rotary is None else job.rotary[None, : len(hidden)]
            bias = None if job.bias is None else job.bias[sequence, :, : len(hidden), : len(hidden)]
            alone = Pass(hidden[None], self.new_cache([CacheFormat()], 1, len(hidden)), rotary=rotary, mask=mask)
            for block in blocks:
                _run_block(block, alone.cache.layers[0], alone, hidden, bias)
        if job.only_first:
            job.hidden[: len(job.lengths)] = job.hidden[job.offsets[:-1]]


def _quantized_matmul(matrix: Matrix, rows: np.ndarray, block: int) -> np.ndarray:
    """Multiplies by a few dequantized columns at a time, so that the float weight never exists whole."""
    output = np.empty((len(rows), matrix.outputs), np.float32)
    if not len(rows):
        return output
    if matrix.rotated:
        rows = rotate_inputs(rows)
    if not matrix.weight_only:
        rows = fake_quantize_activations(rows, matrix.precision, block, matrix.step)
    for chunk in column_chunks((matrix.inputs, matrix.outputs)):
        output[:, chunk] = current_algebra().matmul(rows, matrix.unpack(chunk).dequantize())
    return output


def _run_block(block: Block, store: LayerStore, job: Pass, hidden: np.ndarray, bias: np.ndarray | None = None) -> None:
    """Runs one block on `hidden`, [batch × tokens, width], in place. `bias` is added to attention's scores."""
    sublayers = (
        (block.attention_norm, partial(_attention, block, store, job, bias), Tap.QKV, Tap.ATTENTION_SUM),
        (block.mlp_norm, partial(_mlp, block, job), Tap.UP, Tap.MLP_SUM),
    )
    for norm, sublayer, input_tap, sum_tap in sublayers[1:] if job.starts_at_mlp else sublayers:
        rows = normalize(norm, hidden) if block.pre_norm else hidden
        _record_tap(job, input_tap, rows)
        if job.ends_at_taps and max(job.taps) <= input_tap:
            return
        hidden += sublayer(rows)
        _record_tap(job, sum_tap, hidden)
        if job.ends_at_taps and max(job.taps) <= sum_tap:
            return
        if not block.pre_norm:
            hidden[...] = normalize(norm, hidden)


def _attention(block: Block, store: LayerStore, job: Pass, bias: np.ndarray | None, rows: np.ndarray) -> np.ndarray:
    """Returns the attention sublayer's output for `rows`, and writes their keys and values into the cache."""
    queries, keys, values = _project_heads(block, job, rows)
    if block.head_norms:
        queries = normalize(block.head_norms.query, queries)
        keys = normalize(block.head_norms.key, keys)
    if job.rotary is not None:
        queries = _apply_rope(queries, job.rotary, block.interleaved_rope)
        keys = _apply_rope(keys, job.rotary, block.interleaved_rope)
    store.write(job.past, keys[:, :, :, 0].swapaxes(1, 2), values[:, :, :, 0].swapaxes(1, 2))
    context = _attend(block, store, job, bias, queries)
    _record_tap(job, Tap.OUTPUT, context)
    return matmul(block.output, context)


def _project_heads(block: Block, job: Pass, rows: np.ndarray) -> list[np.ndarray]:
    """Returns the queries, keys and values, each as [batch, tokens, kv_heads, heads that share a key, head_dim]."""
    batch, tokens, _ = job.hidden.shape
    shape = (batch, tokens, block.kv_heads, -1, block.head_dim)
    joined = np.hstack([matmul(matrix, rows) for matrix in block.qkv])
    if len(block.qkv) == 1 and block.packed_by_head:
        return np.split(joined.reshape(shape), [-2, -1], axis=3)
    first_key = block.heads * block.head_dim
    first_value = first_key + block.kv_heads * block.head_dim
    return [section.reshape(shape) for section in np.split(joined, [first_key, first_value], axis=1)]


def _apply_rope(heads: np.ndarray, rotary: np.ndarray, interleaved: bool) -> np.ndarray:
    if interleaved:
        evens_then_odds = np.r_[0 : heads.shape[-1] : 2, 1 : heads.shape[-1] : 2]
        return _apply_rope(heads[..., evens_then_odds], rotary, interleaved=False)[..., evens_then_odds.argsort()]
    x, y = np.split(heads, 2, axis=-1)
    cosine, sine = np.split(rotary[:, :, None, None], 2, axis=-1)
    return np.concatenate([x * cosine - y * sine, y * cosine + x * sine], axis=-1)


def _attend(block: Block, store: LayerStore, job: Pass, bias: np.ndarray | None, queries: np.ndarray) -> np.ndarray:
    """Returns each query's weighted mean of the cached values, as [batch × tokens, heads × head_dim]."""
    batch, tokens, _ = job.hidden.shape
    length = job.past + tokens
    visible = np.tri(tokens, length, job.past, dtype=bool) if block.causal else np.ones((tokens, length), bool)
    if block.window:
        visible &= ~np.tri(tokens, length, job.past - block.window, dtype=bool)
    if job.mask is not None:
        visible = visible & job.mask[:, None, None, None]

    keys, values = store.read(length)
    queries = queries.transpose(0, 2, 3, 1, 4)  # [batch, kv_heads, group, tokens, head_dim]
    scores = queries @ keys[:, :, None].swapaxes(3, 4) / np.float32(block.head_dim**0.5)
    if bias is not None:
        scores += bias.reshape(scores.shape[1:])
    scores = np.where(visible, scores, _MASKED_SCORE)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True)) * visible
    weights /= np.maximum(weights.sum(axis=-1, keepdims=True), _MIN_TOTAL_WEIGHT)
    context = weights @ values[:, :, None]
    return np.ascontiguousarray(context.transpose(0, 3, 1, 2, 4)).reshape(batch * tokens, -1)


def _mlp(block: Block, job: Pass, rows: np.ndarray) -> np.ndarray:
    up = np.hstack([matmul(matrix, rows) for matrix in block.up])
    inner = _activate(block.activation, up[:, : block.down.inputs])
    if block.gated:
        inner = inner * up[:, block.down.inputs :]
    _record_tap(job, Tap.DOWN, inner)
    return matmul(block.down, inner)


def _activate(activation: str, x: np.ndarray) -> np.ndarray:
    from scipy.special import expit, ndtr  # a model on the native kernels never needs SciPy

    if activation == "silu":
        return x * expit(x)
    if activation == "gelu":
        return x * ndtr(x)
    if activation == "gelu_tanh":  # (1 + tanh(u)) / 2 is expit(2u)
        return x * expit(_TWICE_SQRT_2_OVER_PI * (x + _GELU_CUBIC * x**3))
    return np.maximum(x, 0)


def _record_tap(job: Pass, tap: Tap, rows: np.ndarray) -> None:
    """Copies the rows into the job's array for this tap, if the job asks for the tap."""
    if tap in job.taps:
        job.taps[tap][...] = rows


PORTABLE = Kernels("portable", 0, matmul, PortableStack, _rotates=True)


def sample(sampling: SamplingSettings, logits: np.ndarray, draws: np.ndarray) -> None:
    """Draws a token from each row of the float32 `logits`, and writes it into that row's entry of `draws`."""
    for row, draw in zip(logits.astype(np.float64), draws, strict=True):
        if not np.isfinite(row.max()):
            draw["token"] = -1
            continue
        gaps = row - row.max()
        weights = np.exp(gaps / sampling.temperature)
        falling = np.sort(weights)[::-1][: sampling.top_k or None]
        likelier = falling.cumsum() - falling
        least = falling[likelier <= sampling.top_p * weights.sum()][-1]
        bounds = np.where(weights >= least, weights, 0).cumsum()
        draw["token"] = np.searchsorted(bounds, draw["uniform"] * bounds[-1], side="right")
        draw["log_probability"] = gaps[draw["token"]] - np.log(np.exp(gaps).sum())
