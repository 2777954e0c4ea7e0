"""An ONNX graph, in a form that is easy to read and rewrite."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
import onnx
import xxhash
from onnx import NodeProto, helper, numpy_helper

from .program import FREE_SIZE, DeclaredInput

_T = TypeVar("_T")
_OLDEST_IR_VERSION = 7  # the first that has opset 13, and so scales per axis
STANDARD_DOMAIN = ""


class Operands(NamedTuple):
    """Of a binary node that combines a computed tensor with a constant."""

    variable: str
    constant: np.ndarray


def attribute(node: NodeProto, name: str, default: _T) -> _T:
    for each in node.attribute:
        if each.name == name:
            return helper.get_attribute_value(each)
    return default


def subgraphs_of(node: NodeProto) -> Iterator[onnx.GraphProto]:
    for each in node.attribute:
        if each.HasField("g"):
            yield each.g
        yield from each.graphs


def _tensors_read_by(node: NodeProto) -> Iterator[str]:
    """Its inputs, and whatever its sub-graphs take from outside."""
    yield from node.input
    for graph in subgraphs_of(node):
        for output in graph.output:
            yield output.name
        for inner in graph.node:
            yield from _tensors_read_by(inner)


def declared_inputs(model: onnx.ModelProto) -> dict[str, DeclaredInput]:
    """The inputs that a caller must feed. One that has a default is optional."""
    constants = {each.name for each in model.graph.initializer}
    inputs = {}
    for each in model.graph.input:
        if each.name not in constants:
            tensor = each.type.tensor_type
            shape = [size.dim_value or FREE_SIZE for size in tensor.shape.dim]
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            inputs[each.name] = DeclaredInput(shape, dtype.name)
    return inputs


def copy_description(source: onnx.ModelProto, target: onnx.ModelProto) -> None:
    """Copies what a model says about itself. Some loaders find their dictionary or their classes there."""
    for name in ("doc_string", "domain", "model_version"):
        setattr(target, name, getattr(source, name))
    target.graph.name = source.graph.name
    target.graph.doc_string = source.graph.doc_string
    helper.set_model_props(target, metadata_of(source))


def metadata_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


class Network:
    """`nodes` are in the order in which they run. `producers` and `readers` find them by a tensor's name."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self.nodes = [copy.copy(node) for node in graph.node]
        self.inputs = [copy.copy(each) for each in graph.input]
        optional = {each.name for each in graph.input}
        self.constants = {
            each.name: numpy_helper.to_array(each) for each in graph.initializer if each.name not in optional
        }
        self._defaults = [copy.copy(each) for each in graph.initializer if each.name in optional]
        self._description = onnx.ModelProto()
        copy_description(model, self._description)
        self.outputs = [each.name for each in graph.output]
        self._declared_outputs = [copy.copy(each) for each in graph.output]
        self._opsets = [copy.copy(each) for each in model.opset_import]
        self._ir_version = max(model.ir_version, _OLDEST_IR_VERSION)
        self.reindex()

    def copy(self) -> "Network":
        """The copy shares the arrays, since an edit replaces a constant and never writes into it."""
        other = copy.copy(self)
        other.nodes = [copy.copy(node) for node in self.nodes]
        other.constants = dict(self.constants)
        other.reindex()
        return other

    def reindex(self) -> None:
        """To be called after an edit."""
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in set(_tensors_read_by(node)):
                self.readers[name].append(node)

    def only_reader(self, tensor: str) -> NodeProto | None:
        """The node that reads the tensor, if nothing else does and it is no output of the graph."""
        readers = self.readers[tensor]
        if len(readers) != 1 or tensor in self.outputs:
            return None
        return readers[0]

    def add_constant(self, hint: str, value: np.ndarray) -> str:
        """Returns a new name that begins with `hint`. Another node may share the value under the old one."""
        name = hint
        while name in self.constants or name in self.producers:
            name += "'"
        self.constants[name] = value
        return name

    def share_equal_weights(self) -> None:
        """Lets the nodes read one copy of the matrices that have the same values."""
        firsts: dict[object, str] = {}
        same = {
            name: firsts.setdefault((value.shape, value.dtype, xxhash.xxh3_128_digest(value.tobytes())), name)
            for name, value in self.constants.items()
            if value.ndim > 1
        }
        for node in self.nodes:
            node.input[:] = [same.get(name, name) for name in node.input]
        self.reindex()

    def set_operand(self, node: NodeProto, index: int, value: np.ndarray) -> None:
        """Makes `value` the node's input at `index`, which may be a bias that it lacked."""
        if index == len(node.input):
            node.input.append("")
        hint = node.input[index] or f"{node.output[0]}.bias"
        node.input[index] = self.add_constant(hint, value.astype(np.float32))

    def constant_operand(self, node: NodeProto) -> Operands | None:
        """The variable and the float constant of a binary node that has one of each."""
        variables = [name for name in node.input if name not in self.constants]
        constants = [self.constants[name] for name in node.input if name in self.constants]
        if len(variables) != 1 or len(constants) != 1 or constants[0].dtype != np.float32:
            return None
        return Operands(variables[0], constants[0])

    def insert_before(self, successor: NodeProto, node: NodeProto) -> None:
        position = next(index for index, each in enumerate(self.nodes) if each is successor)
        self.nodes.insert(position, node)
        self.reindex()

    def remove(self, node: NodeProto) -> None:
        self.nodes = [each for each in self.nodes if each is not node]
        self.reindex()

    def model(self, outputs: Iterable[str] | None = None) -> onnx.ModelProto:
        """With only the nodes that lead to `outputs`, which may name any tensors. By default, the graph's own."""
        if outputs is None:
            declared_outputs = self._declared_outputs
        else:
            declared_outputs = [helper.make_empty_tensor_value_info(name) for name in outputs]

        needed = {each.name for each in declared_outputs}
        nodes = []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(_tensors_read_by(node))
                nodes.append(node)
        nodes.reverse()

        constants = [numpy_helper.from_array(value, name) for name, value in self.constants.items() if name in needed]
        graph = helper.make_graph(nodes, "model", self.inputs, declared_outputs, constants + self._defaults)
        model = helper.make_model(
            graph,
            opset_imports=self._opsets_for(nodes),
            ir_version=self._ir_version,
            producer_name="paddle-quant-plugin",
        )
        copy_description(self._description, model)
        return model

    def add_metadata(self, entries: Mapping[str, str]) -> None:
        """The model's own entries stay."""
        helper.set_model_props(self._description, {**entries, **metadata_of(self._description)})

    def _opsets_for(self, nodes: list[NodeProto]) -> list[onnx.OperatorSetIdProto]:
        """The source's, and version 1 of each domain that an edit has brought in."""
        imported = {each.domain for each in self._opsets} | {STANDARD_DOMAIN}
        added = {node.domain for node in nodes} - imported
        return self._opsets + [helper.make_opsetid(domain, 1) for domain in sorted(added)]
