"""Narrows the range that a uint8 activation must cover: equalizes channels, and drops values that readers ignore.

Each channel is divided by its factor before it is quantized. A layer folds its input's factors into its weights, and
its output's factors into its scales. The weightless ops between two layers cannot, so their tensors share factors.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ...algorithms.problem import Algorithm, Problem, find_scales, sample_columns
from ...errors import QuantizationError
from ...graphs.gates import hard_sigmoid_terms
from ...graphs.kernel_plan import IntegerOp, OpKind
from ...graphs.layers import WeightedNode
from ...graphs.network import Network
from ...numerics.patches import sample_rows
from ...numerics.weight import GraphFormat

Bounds = tuple[float, float]
NO_LIMITS = (-np.inf, np.inf)
# Without VNNI, ONNX Runtime adds pairs of u8 × s8 products in 16 bits, which only 7-bit weights cannot overflow.
SEVEN_BIT_FORMAT = GraphFormat(7)

_SIGMOID_REACH = 9.0  # beyond it a sigmoid is within 0.0002 of 0 or 1
_ROWS_PER_SAMPLE = 256
# A channel's factor is this power of its peak. A power of 1 would leave a quiet channel no headroom for other data.
_STRENGTH = 0.5
_MIN_PEAK = 0.01  # of the largest peak
# Equalizing may add an operator, and takes headroom away, so it must cut the quantization noise by these ratios.
_MIN_GAIN_IN_GROUP = 2.0
_MIN_GAIN_FOR_MATMUL = 4.0
_MIN_GAIN_ON_FEW_ROWS = 16.0


def find_limits(network: Network, ops: Sequence[IntegerOp], tensor: str) -> Bounds:
    """Returns the values beyond which a tensor is clipped or its readers saturate, so that its range can end there."""
    for op in ops:
        if op.output == tensor and op.is_clipped:  # only saturation does the clipping
            return network.clamp_bounds(op.nodes[-1]) or NO_LIMITS
    readers = {reader.output[0] for reader in network.readers[tensor]}
    if tensor in network.outputs or not readers:
        return NO_LIMITS
    for op in ops:
        if op.activation and op.inputs == (tensor,) and readers <= {node.output[0] for node in op.nodes}:
            return -op.activation.gate.reach, np.inf
        if op.kind is OpKind.DATA_MOVEMENT and op.inputs == (tensor,) and len(readers) == 1:
            return find_limits(network, ops, op.output)
    if network.only_reader(tensor, "Sigmoid"):
        return -_SIGMOID_REACH, _SIGMOID_REACH
    if gate := network.only_reader(tensor, "HardSigmoid"):
        slope, offset = hard_sigmoid_terms(gate)
        if slope > 0:
            return -offset / slope, (1 - offset) / slope
    return NO_LIMITS


class Activation:
    """A tensor that is to be quantized, with its channels along `axis`.

    Attributes:
        peaks: The largest magnitude of each channel that `add` has seen, within the `limits`.
        squares: The sum of each channel's squares over the `rows` that `add` has drawn.
        factors: What each channel is divided by, once the tensor is equalized.
        is_dynamic: The tensor has a dynamic scale and zero point, so it needs no calibrated range.
    """

    def __init__(self, tensor: str, shape: Sequence[int], axis: int, limits: Bounds, is_dynamic: bool = False) -> None:
        self.tensor = tensor
        self.limits = limits
        self.is_dynamic = is_dynamic
        self.peaks = np.zeros(shape[axis], np.float32)
        self.squares = np.zeros(shape[axis])
        self.rows = 0
        self.factors: np.ndarray | None = None
        self._axis = axis
        self._axes_after = len(shape) - 1 - axis

    @property
    def broadcast_factors(self) -> np.ndarray | None:
        return None if self.factors is None else self.factors.reshape(-1, *[1] * self._axes_after)

    def add(self, values: np.ndarray) -> None:
        """Updates `peaks`, `squares` and `rows` with one sample's values."""
        if not values.size:
            return
        others = tuple(axis for axis in range(values.ndim) if axis != self._axis)
        extremes = np.abs(np.clip([values.min(others), values.max(others)], *self.limits))
        if not np.isfinite(extremes).all():
            raise QuantizationError(f"{self.tensor} is NaN or overflows on the calibration data. Check both.")
        self.peaks = np.maximum(self.peaks, extremes.max(0), dtype=np.float32)
        rows = sample_rows(np.moveaxis(values, self._axis, -1), _ROWS_PER_SAMPLE, np.random.default_rng(self.rows))
        self.squares += np.square(rows.clip(*self.limits), dtype=np.float64).sum(0)
        self.rows += len(rows)


def _tied_channels(op: IntegerOp, channels: Mapping[str, int]) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each input whose factors pass through an op, with the output channel of each input channel."""
    if op.kind in (OpKind.CONVOLUTION, OpKind.AFFINE):
        return
    start = 0
    for name in op.inputs[:1] if op.kind is OpKind.PRODUCT else op.inputs:
        # DepthToSpace maps its input's channels to the output's cyclically, hence the modulo.
        yield name, (start + np.arange(channels[name])) % channels[op.output]
        if op.kind is OpKind.CONCATENATION:
            start += channels[name]


def _label_components(count: int, links: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Returns, for each of `count` vertices, a label that it shares with all that are linked to it."""
    starts, ends = np.hstack([np.empty((2, 0), int), *map(np.array, links)])
    graph = sparse.coo_matrix((np.ones(len(starts)), (starts, ends)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def find_channel_groups(ops: Sequence[IntegerOp], channels: Mapping[str, int]) -> Iterator[dict[str, np.ndarray]]:
    """Yields each group of tensors that share factors, with a label for each channel. Equal labels share a factor.

    `channels` has the number of channels of every tensor of the `ops`.
    """
    names = list(channels)
    ends = np.cumsum(list(channels.values()))
    indices = {name: np.arange(end - channels[name], end) for name, end in zip(names, ends, strict=True)}
    channel_links = []
    tensor_links = []
    for op in ops:
        for name, output_channels in _tied_channels(op, channels):
            channel_links.append((indices[name], indices[op.output][output_channels]))
            tensor_links.append((np.array([names.index(name)]), np.array([names.index(op.output)])))
    channel_labels = _label_components(sum(channels.values()), channel_links)
    groups: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
    for name, label in zip(names, _label_components(len(names), tensor_links), strict=True):
        groups[label][name] = channel_labels[indices[name]]

    # A clip has the same bounds for all channels, and a product can carry the factors of only one input.
    fixed = {op.output for op in ops if op.is_clipped} | {op.inputs[1] for op in ops if op.kind is OpKind.PRODUCT}
    return filter(fixed.isdisjoint, groups.values())


def _noise_reduction(peaks: np.ndarray, factors: np.ndarray, costs: np.ndarray) -> float:
    """Returns the quantization error under one per-tensor scale without the `factors`, over the error with them.

    `costs` is the output error per unit of noise in each channel.
    """

    def noise(factors: np.ndarray) -> float:
        return float(np.square(peaks / factors).max() * (costs @ np.square(factors)))

    return noise(np.ones_like(factors)) / max(noise(factors), 1e-30)


def equalize_group(group: Mapping[str, np.ndarray], activations: Mapping[str, Activation]) -> None:
    """Sets the factors of a group from `find_channel_groups`, unless they would barely reduce the noise.

    The factors depend on the peaks alone, since a group has many readers, and depthwise ones absorb any factors freely.
    """
    labels = np.unique(np.concatenate(list(group.values())))
    indices = {name: np.searchsorted(labels, own_labels) for name, own_labels in group.items()}
    peaks = np.zeros(len(labels), np.float32)
    for name in group:
        np.maximum.at(peaks, indices[name], activations[name].peaks)
    if not peaks.any():
        return
    factors = np.maximum(peaks / peaks.max(), _MIN_PEAK) ** np.float32(_STRENGTH)
    has_few_rows = max(activations[name].rows for name in group) <= len(labels)
    gain = _noise_reduction(peaks, factors, np.ones_like(peaks))
    if gain > (_MIN_GAIN_ON_FEW_ROWS if has_few_rows else _MIN_GAIN_IN_GROUP):
        for name in group:
            activations[name].factors = factors[indices[name]]


def equalize_matmul_input(input: Activation, readers: Sequence[WeightedNode], chain: Sequence[Algorithm]) -> None:
    """Sets the factors of the input that these layers share, unless they would barely reduce the noise.

    The recipe's algorithms (`chain`) choose the factors, from the diagonal of the input's Gram matrix.
    """
    weight = np.hstack([layer.matrix[:, sample_columns(layer.matrix.shape[1])] for layer in readers])
    mean_squares = (input.squares / max(input.rows, 1)).astype(np.float32)
    factors = find_scales(
        chain, Problem(weight, SEVEN_BIT_FORMAT, np.diag(mean_squares), input.peaks, input.rows, "static")
    )
    gain = _noise_reduction(input.peaks, factors, np.square(weight).sum(1))
    if gain > (_MIN_GAIN_ON_FEW_ROWS if input.rows <= len(factors) else _MIN_GAIN_FOR_MATMUL):
        input.factors = factors
