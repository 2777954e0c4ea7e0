"""Moves an input's scales into the layer that produces it, so that the block computes what it did."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..architectures.tables import Architecture, BlockInput
from ..checkpoints.encoding import Tensors
from ..numerics.rounding import storable
from ..numerics.weight import Grid, QuantizedWeight

TensorShapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Producer:
    """Channel c of an input is output channel `columns[sources[c]]` of `layer`, up to a linear mix over tokens.

    Channels with the same entry in `sources` must take the same scale. The layer adds `offset` to its weight.
    """

    layer: str
    columns: np.ndarray
    sources: np.ndarray
    offset: float = 0.0


def producer_of(
    input: BlockInput, width: int, shapes: TensorShapes, heads: int | None, table: Architecture
) -> Producer | None:
    """None if the block has no such source, or its shape does not fit. `shapes` are those of the block's tensors."""
    candidates = (input.source,) if isinstance(input.source, str) else input.source
    layer = next((name for name in candidates if f"{name}.weight" in shapes), None)
    if layer is None:
        return None
    shape = shapes[f"{layer}.weight"]
    outputs = shape[-1]
    if input.through_attention and outputs != width:
        return _value_producer(layer, outputs, width, heads, table.packed_by_head)
    if outputs < width:
        return None
    channels = np.arange(width)
    is_norm = len(shape) == 1
    return Producer(layer, channels + outputs - width, channels, table.norm_offset if is_norm else 0.0)


def _value_producer(layer: str, outputs: int, width: int, heads: int | None, by_head: bool) -> Producer | None:
    """For values that several query heads share, or that are packed with the queries and keys."""
    if not heads or width % heads:
        return None
    head_dim = width // heads
    is_packed = outputs > width
    value_heads, rest = divmod(outputs - width, 2 * head_dim) if is_packed else divmod(outputs, head_dim)
    if rest or heads % value_heads:
        return None
    queries_per_value = heads // value_heads

    # The values come last: in each value head's share of the columns, or else in the whole.
    shares = np.arange(outputs).reshape(value_heads if by_head else 1, -1)
    values_per_share = value_heads * head_dim // len(shares)
    value_columns = shares[:, -values_per_share:].ravel()
    value_channels = np.arange(value_heads * head_dim).reshape(value_heads, head_dim)
    return Producer(layer, value_columns, value_channels.repeat(queries_per_value, 0).ravel())


def folded_names(readers: Sequence[str], producer: Producer) -> list[str]:
    """The tensors that `fold` changes, if the block has them."""
    return [f"{layer}.weight" for layer in (*readers, producer.layer)] + [f"{producer.layer}.bias"]


def fold(arrays: Tensors, readers: Sequence[str], producer: Producer, scales: np.ndarray) -> None:
    """In place: the readers' weights grow by the scales, and the producer's outputs shrink by them."""
    for name in readers:
        arrays[f"{name}.weight"] *= scales[:, None]
    weight = arrays[f"{producer.layer}.weight"]
    by_output = divisors(weight.shape[-1], producer, scales)
    weight += np.float32(producer.offset)
    weight /= by_output
    weight -= np.float32(producer.offset)
    if f"{producer.layer}.bias" in arrays:
        arrays[f"{producer.layer}.bias"] /= by_output


def fold_into_grid(weight: QuantizedWeight, producer: Producer, scales: np.ndarray) -> QuantizedWeight:
    """For a producer that has been rounded already. Each output has a grid of its own, so its codes stay."""
    divided = weight.grid.scales / divisors(weight.codes.shape[1], producer, scales)
    return replace(weight, grid=Grid(storable(divided, weight.format), weight.grid.zeros))


def divisors(outputs: int, producer: Producer, scales: np.ndarray) -> np.ndarray:
    """What each output of the producer is divided by."""
    by_output = np.ones(outputs, np.float32)
    by_output[producer.columns[producer.sources]] = scales
    return by_output
