"""Exact rewrites that leave fewer float operators between the layers."""

from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, compose, helper, numpy_helper

from .gates import Gate, gated_activations
from .layers import WEIGHT, WeightedNode, layers_of
from .network import STANDARD_DOMAIN, Network, Operands, attribute, copy_description
from .other_weights import hoist_weights
from .sessions import onnx_session
from .transposed import rewrite_transposed_convolutions

_PASSES_THAT_CHANGE_WEIGHTS = ("ConvBNFusion", "ConvMulFusion", "MatMul_BatchNormalization_Fusion")
_SMALLEST_DIVISOR = 1e-6
_LARGE_BYTES = 1 << 15
_MOST_GROWTH = 8  # by folding. A cast from 16 bits doubles a weight, and it must stay a constant.
_VANISHING = 2.0**-40  # of the largest weight, and so far below what float32 can add to it


def _per_channel(layer: WeightedNode, node: NodeProto | None, op_type: str) -> Operands | None:
    """The operands of a Mul or Add beside a convolution, if the constant has one value, or one for each channel."""
    if node is None or node.op_type != op_type:
        return None
    operands = layer.network.constant_operand(node)
    if operands is None:
        return None
    constant = operands.constant
    missing_axes = layer.weight.ndim - constant.ndim
    if missing_axes < 0:
        return None
    broadcast_shape = (1,) * missing_axes + constant.shape
    if broadcast_shape[1] != constant.size:
        return None
    return Operands(operands.variable, constant.ravel())


def _fold_following(layer: WeightedNode) -> bool:
    """Folds the Mul or Add after a convolution into it. Returns whether there was one."""
    reader = layer.network.only_reader(layer.output)
    if reader is None:
        return False
    scale = _per_channel(layer, reader, "Mul")
    shift = _per_channel(layer, reader, "Add")
    if scale:
        layer.set(layer.matrix * scale.constant, layer.bias * scale.constant)
    elif shift:
        layer.set(bias=layer.bias + shift.constant)
    else:
        return False
    layer.node.output[0] = reader.output[0]
    layer.network.remove(reader)
    return True


def _fold_scale_past_shift(layer: WeightedNode, add: NodeProto, shift: Operands) -> bool:
    """Rewrites conv(x × a + b) as conv'(x + b / a). Returns whether the Add had such a Mul before it."""
    network = layer.network
    multiply = network.producers.get(shift.variable)
    scale = _per_channel(layer, multiply, "Mul")
    if multiply is None or scale is None or not network.only_reader(shift.variable):
        return False
    if not (np.abs(scale.constant) > _SMALLEST_DIVISOR).all():
        return False
    layer.set(layer.matrix * layer.broadcast_to_matrix(scale.constant))
    offset = layer.along_channels(shift.constant / scale.constant)
    add.input[:] = [scale.variable, network.add_constant(f"{layer.input}.offset", offset)]
    network.remove(multiply)
    return True


def _fold_preceding(layer: WeightedNode) -> bool:
    """Folds the Mul or Add before a convolution into it. Returns whether there was one."""
    network = layer.network
    producer = network.producers.get(layer.input)
    if producer is None or not network.only_reader(layer.input):
        return False
    scale = _per_channel(layer, producer, "Mul")
    shift = _per_channel(layer, producer, "Add")
    if scale:
        layer.set(layer.matrix * layer.broadcast_to_matrix(scale.constant))
        layer.node.input[0] = scale.variable
    elif shift and layer.is_padded:
        # The padding is not shifted, so no bias can stand in for the Add.
        return _fold_scale_past_shift(layer, producer, shift)
    elif shift:
        output_shift = (layer.matrix * layer.broadcast_to_matrix(shift.constant)).sum(0)
        layer.set(bias=layer.bias + output_shift)
        layer.node.input[0] = shift.variable
    else:
        return False
    network.remove(producer)
    return True


def _rewrite_as_batch_norm(layer: WeightedNode) -> None:
    """An Add left before a convolution, and any Mul before that. ONNX Runtime keeps its fast layout across a norm."""
    network = layer.network
    add = network.producers.get(layer.input)
    shift = _per_channel(layer, add, "Add")
    if add is None or shift is None:
        return
    scale = _per_channel(layer, network.producers.get(shift.variable), "Mul")
    if scale is None:
        scale = Operands(shift.variable, np.ones(1))
    mean = np.zeros(1)
    variance = np.ones(1)
    inputs = [scale.variable]
    for term in (scale.constant, shift.constant, mean, variance):
        by_channel = np.broadcast_to(term, layer.input_channels).astype(np.float32)
        inputs.append(network.add_constant(f"{layer.input}.term", by_channel))
    add.CopyFrom(helper.make_node("BatchNormalization", inputs, [layer.input], name=add.name, epsilon=0.0))
    network.reindex()


def folded(model: onnx.ModelProto, scratch: Path, into_weights: bool = True) -> Network:
    """With its constants folded by ONNX Runtime's own passes, as its quantizer prepares a graph.

    `scratch` is a folder to write in. Without `into_weights`, every weight keeps its values.
    """
    path = scratch / "folded.onnx"
    onnx_session(model, fold_into=path, without=() if into_weights else _PASSES_THAT_CHANGE_WEIGHTS)
    result = onnx.load(path)
    copy_description(model, result)
    for declarations in ("input", "output"):  # as the source has them, without what ONNX Runtime has inferred
        result.graph.ClearField(declarations)
        getattr(result.graph, declarations).extend(getattr(model.graph, declarations))

    # ONNX Runtime imports every domain that it knows, used or not.
    domains = {STANDARD_DOMAIN}
    domains.update(node.domain for node in result.graph.node)
    domains.update(each.domain for each in model.opset_import)
    opsets = [each for each in result.opset_import if each.domain in domains]
    result.ClearField("opset_import")
    result.opset_import.extend(opsets)
    network = Network(result)
    _unfold_generated(network, Network(model))
    return network


def _unfold_generated(network: Network, source: Network) -> None:
    """Gives a large constant back the nodes that made it from little, as a causal mask is made."""
    for name, value in list(network.constants.items()):
        if name not in source.producers or value.nbytes < _LARGE_BYTES:
            continue
        recipe = source.model([name]).graph
        is_closed = {each.name for each in source.inputs}.isdisjoint(
            name for node in recipe.node for name in node.input
        )
        if is_closed and recipe.ByteSize() * _MOST_GROWTH < value.nbytes:
            recipe = compose.add_prefix_graph(recipe, f"{name}.")
            del network.constants[name]
            network.constants |= {each.name: numpy_helper.to_array(each) for each in recipe.initializer}
            network.nodes[:0] = [*recipe.node, helper.make_node("Identity", [recipe.output[0].name], [name])]
    network.reindex()


def _flush_vanishing(network: Network) -> None:
    """Weight decay leaves dead channels at values so small that Intel's CPUs take a slow path to multiply them."""
    for layer in layers_of(network):
        for name in filter(None, layer.node.input[WEIGHT:]):
            values = network.constants[name]
            magnitudes = np.abs(values)
            is_vanishing = magnitudes < _VANISHING * min(1, magnitudes.max(initial=0))
            if values[is_vanishing].any():
                network.constants[name] = np.where(is_vanishing, np.float32(0), values)


def _rewrite_spatial_means(network: Network, convolutions: list[WeightedNode]) -> None:
    """As pools, which have an integer kernel, and keep ONNX Runtime's fast layout in float."""
    ranks = {layer.input: layer.weight.ndim for layer in convolutions}
    for node in network.nodes:
        if node.op_type != "ReduceMean" or node.output[0] not in ranks or not attribute(node, "keepdims", 1):
            continue
        rank = ranks[node.output[0]]
        has_axes_input = len(node.input) > 1  # from opset 18 on
        axes = network.constants.get(node.input[1], ()) if has_axes_input else attribute(node, "axes", ())
        if sorted(axis % rank for axis in axes) == list(range(2, rank)):
            node.CopyFrom(helper.make_node("GlobalAveragePool", node.input[:1], list(node.output), name=node.name))
    network.reindex()


def _fold_residual_gate(network: Network, add: NodeProto) -> None:
    """Rewrites x + x × gate as x × (gate + 1), where the gate is a squeeze-and-excitation's, and so is small."""
    for skipped, gated in (add.input, add.input[::-1]):
        product = network.producers.get(gated)
        if product is None or product.op_type != "Mul" or skipped not in product.input:
            continue
        gate = product.input[1] if product.input[0] == skipped else product.input[0]
        is_gate = gate in network.producers and network.producers[gate].op_type in ("HardSigmoid", "Sigmoid")
        if is_gate and network.only_reader(gated):
            one = network.add_constant(f"{gated}.one", np.ones((), np.float32))
            product.CopyFrom(helper.make_node("Add", [gate, one], [gated], name=product.name))
            add.CopyFrom(helper.make_node("Mul", [skipped, gated], list(add.output), name=add.name))
            network.reindex()
            return


def _fold_matmul_factor(layer: WeightedNode) -> None:
    """Folds the factor for each output that follows a matmul and its bias, as a transformer's layer scale does."""
    network = layer.network
    add = network.only_reader(layer.output)
    if add is None or add.op_type != "Add":
        return
    multiply = network.only_reader(add.output[0])
    if multiply is None or multiply.op_type != "Mul":
        return
    shift = network.constant_operand(add)
    scale = network.constant_operand(multiply)
    if shift is None or scale is None or scale.constant.shape != layer.matrix.shape[1:]:
        return
    layer.set(layer.matrix * scale.constant)
    add.input[:] = [shift.variable, network.add_constant(f"{layer.output}.bias", shift.constant * scale.constant)]
    add.output[0] = multiply.output[0]
    network.remove(multiply)


def simplified(model: onnx.ModelProto, scratch: Path) -> Network:
    """Folded, and with the constant factors and offsets around each layer moved into its weights."""
    network = folded(model, scratch)
    hoist_weights(network)
    rewrite_transposed_convolutions(network)
    convolutions = [layer for layer in layers_of(network) if layer.is_convolution]
    # ONNX Runtime fuses GELU's operators into one only if it finds them all, the last factor of a half too.
    gelu_outputs = {each.output for each in gated_activations(network) if each.gate is Gate.NORMAL}
    for layer in convolutions:
        while _fold_following(layer):
            pass
    for layer in convolutions:
        while layer.input not in gelu_outputs and _fold_preceding(layer):
            pass
    for layer in convolutions:
        _rewrite_as_batch_norm(layer)
    for layer in list(layers_of(network)):
        if layer.node.op_type == "MatMul":
            _fold_matmul_factor(layer)
    _rewrite_spatial_means(network, convolutions)
    for node in network.nodes:
        if node.op_type == "Add":
            _fold_residual_gate(network, node)
    _flush_vanishing(network)
    return Network(network.model())  # without the nodes that nothing reads any more
