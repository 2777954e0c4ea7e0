"""The structs of csrc/api.h, and how operands become them. A struct is valid while its operand lives."""

import ctypes
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p

import numpy as np

from ..numerics.activations import PRECISIONS
from . import cache, interface, operands

FLOAT_BITS = 32
EVERY_TOKEN = -1
_PAST_TAPS = len(interface.Tap)


class Matrix(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("bias", c_void_p),
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("bits", c_int64),
        ("group", c_int64),
        ("block", c_int64),
        ("precision", c_int64),
        ("static_scale", c_double),
        ("rotated", c_int64),
    )


class Norm(ctypes.Structure):
    _fields_ = (
        ("weight", c_void_p),
        ("bias", c_void_p),
        ("centered", c_int64),
        ("epsilon", c_double),
        ("weight_offset", c_double),
    )


class Block(ctypes.Structure):
    _fields_ = (
        ("attention_norm", Norm),
        ("mlp_norm", Norm),
        ("query_norm", Norm),
        ("key_norm", Norm),
        ("qkv", Matrix * 3),
        ("output", Matrix),
        ("up", Matrix * 2),
        ("down", Matrix),
        ("qkv_count", c_int64),
        ("packed_by_head", c_int64),
        ("up_count", c_int64),
        ("gated", c_int64),
        ("activation", c_int64),
        ("pre_norm", c_int64),
        ("causal", c_int64),
        ("window", c_int64),
        ("interleaved_rope", c_int64),
        ("heads", c_int64),
        ("kv_heads", c_int64),
        ("head_dim", c_int64),
    )


class Cache(ctypes.Structure):
    _fields_ = (
        ("keys", c_void_p),
        ("values", c_void_p),
        ("key_scales", c_void_p),
        ("value_scales", c_void_p),
        ("static_scales", c_void_p),
        ("capacity", c_int64),
    )


class ScoreBias(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("sequence_stride", c_int64),
        ("head_stride", c_int64),
        ("query_stride", c_int64),
    )


class Pass(ctypes.Structure):
    _fields_ = (
        ("hidden", c_void_p),
        ("rotary", c_void_p),
        ("mask", c_void_p),
        ("pasts", c_void_p),
        ("offsets", c_void_p),
        ("bias", ScoreBias),
        ("taps", c_void_p * len(interface.Tap)),
        ("last_tap", c_int64),
        ("starts_at_mlp", c_int64),
        ("batch", c_int64),
        ("tokens", c_int64),
        ("past", c_int64),
        ("only_token", c_int64),
    )


class Sampling(ctypes.Structure):
    _fields_ = (("temperature", c_double), ("top_k", c_int64), ("top_p", c_double))


def of_matrix(matrix: operands.Matrix) -> Matrix:
    layout = matrix.layout
    return Matrix(
        data=_address(matrix.data),
        bias=_address(matrix.bias),
        inputs=matrix.inputs,
        outputs=matrix.outputs,
        bits=layout.format.bits if layout else FLOAT_BITS,
        group=layout.group if layout else 0,
        block=layout.block if layout else 0,
        precision=PRECISIONS.index(matrix.precision),
        static_scale=matrix.step,
        rotated=matrix.rotated,
    )


def of_blocks(blocks: tuple[operands.Block, ...]) -> ctypes.Array[Block]:
    structs = [_of_block(block) for block in blocks]
    return (Block * len(structs))(*structs)


def of_cache(store: cache.CacheStore) -> ctypes.Array[Cache]:
    # The layers of a transient store are mostly one and the same.
    struct_of = {layer: _of_layer(layer, store.capacity) for layer in set(store.layers)}
    structs = [struct_of[layer] for layer in store.layers]
    return (Cache * len(structs))(*structs)


def by_block(of_sequences: Sequence[ctypes.Array[Cache]]) -> ctypes.Array[Cache]:
    """The caches of several sequences, as [blocks][sequences]."""
    if len(of_sequences) == 1:
        return of_sequences[0]
    structs = np.stack([np.frombuffer(each, f"V{ctypes.sizeof(Cache)}") for each in map(bytes, of_sequences)], axis=1)
    return (Cache * structs.size).from_buffer_copy(structs.tobytes())


def of_step(step: interface.DecodeStep) -> Pass:
    return Pass(
        hidden=_address(step.hidden),
        rotary=_address(step.rotary),
        pasts=_address(step.pasts),
        last_tap=_PAST_TAPS,
        batch=len(step.hidden),
        tokens=1,
        only_token=EVERY_TOKEN,
    )


def of_pass(job: interface.Pass) -> Pass:
    batch, tokens, _ = job.hidden.shape
    return Pass(
        hidden=_address(job.hidden),
        rotary=_address(job.rotary),
        mask=_address(job.mask),
        taps=tuple(_address(job.taps.get(tap)) for tap in interface.Tap) if job.taps else (),
        last_tap=max(job.taps) if job.ends_at_taps else _PAST_TAPS,
        starts_at_mlp=job.starts_at_mlp,
        batch=batch,
        tokens=tokens,
        past=job.past,
        only_token=EVERY_TOKEN if job.only_token is None else job.only_token,
    )


def of_packed(job: interface.Packed) -> Pass:
    return Pass(
        hidden=_address(job.hidden),
        mask=_address(job.mask),
        rotary=_address(job.rotary),
        offsets=_address(job.offsets),
        bias=_of_bias(job.bias),
        last_tap=_PAST_TAPS,
        batch=len(job.lengths),
        tokens=job.longest,
        only_token=0 if job.only_first else EVERY_TOKEN,
    )


def _of_bias(bias: np.ndarray | None) -> ScoreBias:
    if bias is None:
        return ScoreBias()
    return ScoreBias(_address(bias), *(stride // bias.itemsize for stride in bias.strides[:3]))


def _of_block(block: operands.Block) -> Block:
    return Block(
        attention_norm=of_norm(block.attention_norm),
        mlp_norm=of_norm(block.mlp_norm),
        query_norm=of_norm(block.head_norms.query) if block.head_norms else Norm(),
        key_norm=of_norm(block.head_norms.key) if block.head_norms else Norm(),
        qkv=tuple(of_matrix(matrix) for matrix in block.qkv),
        output=of_matrix(block.output),
        up=tuple(of_matrix(matrix) for matrix in block.up),
        down=of_matrix(block.down),
        qkv_count=len(block.qkv),
        packed_by_head=block.packed_by_head,
        up_count=len(block.up),
        gated=block.gated,
        activation=operands.ACTIVATIONS.index(block.activation),
        pre_norm=block.pre_norm,
        causal=block.causal,
        window=block.window or 0,
        interleaved_rope=block.interleaved_rope,
        heads=block.heads,
        kv_heads=block.kv_heads,
        head_dim=block.head_dim,
    )


def of_norm(norm: operands.Norm) -> Norm:
    return Norm(
        weight=_address(norm.weight),
        bias=_address(norm.bias),
        centered=norm.centered,
        epsilon=norm.epsilon,
        weight_offset=norm.weight_offset,
    )


def _of_layer(layer: cache.LayerStore, capacity: int) -> Cache:
    return Cache(
        keys=_address(layer.keys),
        values=_address(layer.values),
        key_scales=_address(layer.key_scales),
        value_scales=_address(layer.value_scales),
        static_scales=_address(layer.steps),
        capacity=capacity,
    )


def _address(array: np.ndarray | None) -> int | None:
    return None if array is None else array.ctypes.data
