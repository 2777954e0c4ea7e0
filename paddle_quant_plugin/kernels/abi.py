"""The structs of csrc/api.h, and how operands become them. A struct is valid while its operand lives."""

import ctypes
from ctypes import c_double, c_int64, c_void_p

import numpy as np

from ..numerics.activations import PRECISIONS
from . import cache, interface, operands


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "data bias"),
        *_fields(c_int64, "in out bits group block precision"),
        ("step", c_double),
    ]


class Norm(ctypes.Structure):
    _fields_ = [*_fields(c_void_p, "weight bias"), ("centered", c_int64), *_fields(c_double, "epsilon weight_offset")]


class Block(ctypes.Structure):
    _fields_ = [
        *_fields(Norm, "attention_norm mlp_norm"),
        ("qkv", Matrix * 3),
        ("output", Matrix),
        ("up", Matrix * 2),
        ("down", Matrix),
        *_fields(c_int64, "qkv_count up_count gated activation pre_norm causal heads kv_heads head_dim"),
    ]


class Cache(ctypes.Structure):
    _fields_ = [*_fields(c_void_p, "keys values key_scales value_scales steps"), ("capacity", c_int64)]


class Pass(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "hidden rotary mask"),
        ("taps", c_void_p * 4),
        *_fields(c_int64, "batch tokens past only_token"),
    ]


def address(array: np.ndarray | None) -> int | None:
    return None if array is None else array.ctypes.data


def of_matrix(matrix: operands.Matrix) -> Matrix:
    layout = matrix.layout
    packing = (layout.format.bits, layout.group, layout.block) if layout else (32, 0, 0)
    pointers = address(matrix.data), address(matrix.bias)
    return Matrix(*pointers, matrix.inputs, matrix.outputs, *packing, PRECISIONS.index(matrix.precision), matrix.step)


def _of_norm(norm: operands.Norm) -> Norm:
    return Norm(address(norm.weight), address(norm.bias), norm.centered, norm.epsilon, norm.weight_offset)


def of_block(block: operands.Block) -> Block:
    return Block(
        attention_norm=_of_norm(block.attention_norm),
        mlp_norm=_of_norm(block.mlp_norm),
        qkv=tuple(map(of_matrix, block.qkv)),
        output=of_matrix(block.output),
        up=tuple(map(of_matrix, block.up)),
        down=of_matrix(block.down),
        qkv_count=len(block.qkv),
        up_count=len(block.up),
        gated=block.gated,
        activation=operands.ACTIVATIONS.index(block.activation),
        pre_norm=block.pre_norm,
        causal=block.causal,
        heads=block.heads,
        kv_heads=block.kv_heads,
        head_dim=block.head_dim,
    )


def of_cache(store: cache.CacheStore) -> ctypes.Array:
    def of_layer(layer: cache.LayerStore) -> Cache:
        scales = (None, None) if layer.scales is None else layer.scales
        return Cache(*map(address, (layer.keys, layer.values, *scales, layer.steps)), store.capacity)

    structs = {layer: of_layer(layer) for layer in set(store.layers)}
    return (Cache * len(store.layers))(*(structs[layer] for layer in store.layers))


def of_pass(job: interface.Pass) -> Pass:
    pointers = map(address, (job.hidden, job.rotary, job.mask))
    return Pass(
        *pointers,
        tuple(map(address, job.taps)),
        *job.hidden.shape[:2],
        job.past,
        -1 if job.only_token is None else job.only_token,
    )
