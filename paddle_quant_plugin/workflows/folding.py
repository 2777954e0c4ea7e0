"""Moves an input's scales into the layer that produces it, so that the block computes what it did."""

from dataclasses import dataclass

import numpy as np

from ..nn.family import Family


@dataclass(frozen=True)
class Producer:
    """Input channel c of a site is output channel `columns[sources[c]]` of `layer`, up to a linear mix over tokens."""

    layer: str
    columns: np.ndarray
    sources: np.ndarray
    offset: float = 0.0


def producer_of(family: Family, site: int, arrays: dict[str, np.ndarray]) -> Producer | None:
    """None where no exact fold exists: after a norm that also feeds the residual, and after an ungated GELU."""
    architecture = family.architecture
    qkv, _, up, _ = family.sites
    channels = np.arange(len(arrays[f"{family.sites[site][0]}.weight"]))
    if site in (0, 2):
        norm = architecture.mlp_norm if site else architecture.attention_norm
        return Producer(norm, channels, channels, architecture.norm_offset) if architecture.pre_norm else None
    if site == 1:
        group, dim = family.heads // family.kv_heads, len(channels) // family.heads
        values = np.arange(family.kv_heads * dim)
        columns = values if len(qkv) == 3 else (values // dim * (group + 2) + group + 1) * dim + values % dim
        return Producer(qkv[-1], columns, channels // (group * dim) * dim + channels % dim)
    last = arrays[f"{up[-1]}.weight"].shape[1]
    is_linear = len(up) == 2 or last == 2 * len(channels) or family.activation == "relu"
    return Producer(up[-1], channels + last - len(channels), channels) if is_linear else None


def fold(arrays: dict[str, np.ndarray], readers: tuple[str, ...], producer: Producer, scales: np.ndarray) -> None:
    for name in readers:
        arrays[f"{name}.weight"] *= scales[:, None]
    weight, bias = arrays[f"{producer.layer}.weight"], arrays.get(f"{producer.layer}.bias")
    divisors = np.ones(weight.shape[-1], np.float32)
    divisors[producer.columns[producer.sources]] = scales
    weight += np.float32(producer.offset)
    weight /= divisors
    weight -= np.float32(producer.offset)
    if bias is not None:
        bias /= divisors
