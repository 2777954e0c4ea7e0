"""Narrows the range that a tensor's codes must cover: by a factor for each channel, and by what its readers ignore.

The codes of a channel stand for its values over its factor. A layer takes the factors of its input into its weights,
and those of its output into its scales. The steps between two layers cannot, so their tensors share their factors.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import NodeProto
from scipy import sparse
from scipy.sparse import csgraph

from .gates import hard_sigmoid_terms
from .integer_gates import reach_of
from .network import Network
from .steps import IntegerOp, OpKind

_SIGMOID_REACH = 9.0  # beyond it a sigmoid is within 0.0002 of 0 or 1


class ClipLimits(NamedTuple):
    low: float = -np.inf
    high: float = np.inf


@dataclass(frozen=True)
class ChannelGroup:
    """Tensors that share `size` factors. `places` says which of those each channel of each tensor has."""

    places: dict[str, np.ndarray]
    size: int


def _tied_channels(step: IntegerOp, channels: Mapping[str, int]) -> Iterator[tuple[str, np.ndarray]]:
    """Each input whose factors pass through the step, with the output's channel for each of its own."""
    if step.kind in (OpKind.CONVOLUTION, OpKind.AFFINE):
        return
    tied_inputs = step.inputs[:1] if step.kind is OpKind.PRODUCT else step.inputs
    start = 0
    for name in tied_inputs:
        # DepthToSpace deals its input's channels out in turn.
        yield name, (start + np.arange(channels[name])) % channels[step.output]
        if step.kind is OpKind.CONCATENATION:
            start += channels[name]


def _components(count: int, links: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """For each of `count` things, a number that it shares with all that are linked to it."""
    starts, ends = np.hstack([np.empty((2, 0), int), *map(np.array, links)])
    graph = sparse.coo_matrix((np.ones(len(starts)), (starts, ends)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def channel_groups(steps: Sequence[IntegerOp], channels: Mapping[str, int]) -> list[ChannelGroup]:
    """`channels` counts those of each tensor that may have factors. It has every tensor of the `steps`."""
    names = list(channels)
    ends = np.cumsum([channels[name] for name in names])
    numbers = {name: np.arange(end - channels[name], end) for name, end in zip(names, ends, strict=True)}
    channel_links = []
    tensor_links = []
    for step in steps:
        for name, output_channels in _tied_channels(step, channels):
            channel_links.append((numbers[name], numbers[step.output][output_channels]))
            tensor_links.append((np.array([names.index(name)]), np.array([names.index(step.output)])))
    factor_numbers = _components(sum(channels.values()), channel_links)
    members = defaultdict(list)
    for name, group in zip(names, _components(len(names), tensor_links), strict=True):
        members[group].append(name)

    # A clip has the same bounds for all channels, and a product can carry the factors of only one input.
    fixed = {step.output for step in steps if step.is_clipped}
    fixed.update(step.inputs[1] for step in steps if step.kind is OpKind.PRODUCT)
    groups = []
    for tensors in filter(fixed.isdisjoint, members.values()):
        used = np.unique(np.concatenate([factor_numbers[numbers[name]] for name in tensors]))
        places = {name: np.searchsorted(used, factor_numbers[numbers[name]]) for name in tensors}
        groups.append(ChannelGroup(places, len(used)))
    return groups


def _unsaturated(gate: NodeProto) -> ClipLimits:
    """The inputs for which a sigmoid, hard or soft, is neither 0 nor 1. For any other node, all."""
    if gate.op_type == "Sigmoid":
        return ClipLimits(-_SIGMOID_REACH, _SIGMOID_REACH)
    slope, offset = hard_sigmoid_terms(gate)
    if gate.op_type == "HardSigmoid" and slope > 0:
        return ClipLimits(-offset / slope, (1 - offset) / slope)
    return ClipLimits()


def limits_of(network: Network, steps: Sequence[IntegerOp], tensor: str) -> ClipLimits:
    """Beyond these the tensor is clipped, or its readers saturate, so no code needs to be spent there."""
    for step in steps:
        if step.output == tensor and step.is_clipped:  # only the ends of its grid do the clipping
            return ClipLimits(*(network.constants[name].item() for name in step.nodes[-1].input[1:]))
    readers = {reader.output[0] for reader in network.readers[tensor]}
    if tensor in network.outputs or not readers:
        return ClipLimits()
    for step in steps:
        if step.activation and step.inputs == (tensor,) and readers <= {node.output[0] for node in step.nodes}:
            return ClipLimits(low=-reach_of(step.activation.gate))
        if step.kind is OpKind.SELECTION and step.inputs == (tensor,) and len(readers) == 1:
            return limits_of(network, steps, step.output)
    only_reader = network.only_reader(tensor)
    return _unsaturated(only_reader) if only_reader else ClipLimits()
