"""Folds the scales of AWQ or SmoothQuant into the layer that produces an input, so that the block computes the same."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..architectures.tables import Architecture, BlockInput
from ..checkpoints.encoding import Tensors
from ..numerics.weight import Grid, QuantizedWeight, to_storable_scales

TensorShapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Producer:
    """The norm or linear layer whose output channels make up an input, and which can therefore absorb its scales.

    Channel c of the input is output channel `columns[sources[c]]` of `layer`, up to a linear mix over tokens. Channels
    with the same entry in `sources` must take the same scale. The layer multiplies by (weight + `offset`),
    as Gemma's norms do.
    """

    layer: str
    columns: np.ndarray
    sources: np.ndarray
    offset: float = 0.0


def find_producer(
    input: BlockInput, width: int, shapes: TensorShapes, heads: int | None, table: Architecture
) -> Producer | None:
    """Returns the producer that an architecture table names for an input, or None if none fits the block's `shapes`."""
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
    """Returns the producer of attention's values, under grouped-query attention or in a joint QKV projection.

    If `by_head` is set, the joint projection's columns are grouped by KV head.
    """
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


def folded_tensor_names(readers: Sequence[str], producer: Producer) -> list[str]:
    """Returns the names of the tensors that `fold_scales` changes, if the block has them."""
    return [f"{layer}.weight" for layer in (*readers, producer.layer)] + [f"{producer.layer}.bias"]


def fold_scales(arrays: Tensors, readers: Sequence[str], producer: Producer, scales: np.ndarray) -> None:
    """Multiplies the readers' weights by the scales and divides the producer's outputs by them, in place."""
    for name in readers:
        arrays[f"{name}.weight"] *= scales[:, None]
    weight = arrays[f"{producer.layer}.weight"]
    by_output = output_divisors(weight.shape[-1], producer, scales)
    weight += np.float32(producer.offset)
    weight /= by_output
    weight -= np.float32(producer.offset)
    if f"{producer.layer}.bias" in arrays:
        arrays[f"{producer.layer}.bias"] /= by_output


def fold_into_grid(weight: QuantizedWeight, producer: Producer, scales: np.ndarray) -> QuantizedWeight:
    """Divides the outputs of a producer that is quantized already. Only its scales change, not its integers."""
    divided = weight.grid.scales / output_divisors(weight.codes.shape[1], producer, scales)
    return replace(weight, grid=Grid(to_storable_scales(divided, weight.format), weight.grid.zeros))


def output_divisors(outputs: int, producer: Producer, scales: np.ndarray) -> np.ndarray:
    """Returns what each output of the producer is divided by."""
    by_output = np.ones(outputs, np.float32)
    by_output[producer.columns[producer.sources]] = scales
    return by_output
