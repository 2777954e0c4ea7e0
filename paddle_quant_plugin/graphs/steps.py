"""The parts of a convolutional network that ONNX Runtime can run from uint8 to uint8."""

import enum
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from onnx import NodeProto

from .gates import GatedActivation, gated_activations
from .layers import WeightedNode
from .network import Network, attribute

Shapes = Mapping[str, tuple[int, ...]]  # of each float tensor, for one sample
CHANNEL_AXIS = 1


class OpKind(enum.Enum):
    CONVOLUTION = enum.auto()
    GATED = enum.auto()
    AFFINE = enum.auto()  # a factor and an offset for each channel
    SUM = enum.auto()
    PRODUCT = enum.auto()  # of a tensor, and of a second input that may be broadcast to it
    CONCATENATION = enum.auto()
    AVERAGE = enum.auto()
    SELECTION = enum.auto()  # it only picks or moves values, so they keep their grid


@dataclass(frozen=True, eq=False)
class IntegerOp:
    """`inputs` are the computed tensors that it reads. `nodes` end with any ReLU or clip, which saturation does."""

    kind: OpKind
    inputs: tuple[str, ...]
    nodes: tuple[NodeProto, ...]
    layer: WeightedNode | None = None
    activation: GatedActivation | None = None

    @property
    def output(self) -> str:
        return self.nodes[-1].output[0]

    @property
    def is_clipped(self) -> bool:
        return self.nodes[-1].op_type == "Clip"


_SATURATING = (OpKind.CONVOLUTION, OpKind.AFFINE, OpKind.SUM)


def size_of(tensor: str, shapes: Shapes) -> int:
    return math.prod(shapes[tensor])


def _is_clamp(network: Network, node: NodeProto) -> bool:
    """Whether it keeps its input within constant bounds that hold zero, as every grid does."""
    if node.op_type != "Clip":
        return node.op_type == "Relu"
    if len(node.input) != 3 or not all(name in network.constants for name in node.input[1:]):
        return False
    low, high = (network.constants[name] for name in node.input[1:])
    return bool(low <= 0 <= high)


def _with_clamp(network: Network, step: IntegerOp) -> IntegerOp:
    reader = network.only_reader(step.output)
    if step.kind in _SATURATING and reader and _is_clamp(network, reader):
        return replace(step, nodes=(*step.nodes, reader))
    return step


def _selects(node: NodeProto, shapes: Shapes) -> bool:
    if node.op_type == "Resize":
        keeps_channels = shapes[node.input[0]][:2] == shapes[node.output[0]][:2]
        is_cropping = attribute(node, "coordinate_transformation_mode", b"") == b"tf_crop_and_resize"
        return attribute(node, "mode", b"nearest") == b"nearest" and keeps_channels and not is_cropping
    if node.op_type == "DepthToSpace":
        return attribute(node, "mode", b"DCR") == b"DCR"
    return node.op_type == "MaxPool"


def _weightless_step(network: Network, node: NodeProto, shapes: Shapes) -> IntegerOp | None:
    if len(node.output) != 1 or node.output[0] not in shapes or not node.input or node.input[0] not in shapes:
        return None
    first = (node.input[0],)
    if _selects(node, shapes):
        return IntegerOp(OpKind.SELECTION, first, (node,))
    if node.op_type == "GlobalAveragePool" or (node.op_type == "AveragePool" and not attribute(node, "dilations", ())):
        return IntegerOp(OpKind.AVERAGE, first, (node,))
    if is_fixed_batch_norm(network, node):
        return IntegerOp(OpKind.AFFINE, first, (node,))

    shape = shapes[node.output[0]]
    inputs = tuple(node.input)
    if any(len(shapes.get(name, ())) != len(shape) for name in inputs):
        return None
    if node.op_type == "Concat" and attribute(node, "axis", 0) == CHANNEL_AXIS:
        return IntegerOp(OpKind.CONCATENATION, inputs, (node,))
    if node.op_type == "Add" and all(shapes[name][:2] == shape[:2] for name in inputs):
        return IntegerOp(OpKind.SUM, inputs, (node,))
    larger, *others = sorted(inputs, key=lambda name: -size_of(name, shapes))
    if node.op_type == "Mul" and shapes[larger] == shape:
        return IntegerOp(OpKind.PRODUCT, (larger, *others), (node,))
    return None


def steps_of(network: Network, layers: Collection[WeightedNode], shapes: Shapes) -> list[IntegerOp]:
    """In the order in which they run: the convolutions among `layers`, and whatever can follow them in uint8."""
    convolutions = {layer.output: layer for layer in layers if layer.is_convolution}
    activations = {each.nodes[0].output[0]: each for each in gated_activations(network)}
    steps = []
    produced: set[str] = set()
    taken: set[str] = set()
    for node in network.nodes:
        output = node.output[0]
        step: IntegerOp | None
        if output in convolutions:
            step = IntegerOp(OpKind.CONVOLUTION, (node.input[0],), (node,), layer=convolutions[output])
        elif output in taken or produced.isdisjoint(node.input):
            continue
        elif output in activations:
            activation = activations[output]
            step = IntegerOp(OpKind.GATED, (activation.input,), activation.nodes, activation=activation)
        else:
            step = _weightless_step(network, node, shapes)
        if step is None:
            continue
        step = _with_clamp(network, step)
        steps.append(step)
        produced.add(step.output)
        taken.update(each.output[0] for each in step.nodes)
    return steps


def is_fixed_batch_norm(network: Network, node: NodeProto) -> bool:
    return node.op_type == "BatchNormalization" and all(name in network.constants for name in node.input[1:])


def affine_terms(network: Network, batch_norm: NodeProto) -> tuple[np.ndarray, np.ndarray]:
    """The factor and the offset of each channel."""
    scale, shift, mean, variance = (network.constants[name] for name in batch_norm.input[1:])
    factors = scale / np.sqrt(variance + attribute(batch_norm, "epsilon", 1e-5))
    return factors, shift - mean * factors
