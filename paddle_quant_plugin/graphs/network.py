"""An ONNX graph, in a form that is easy to read and rewrite."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def _read_by(node: NodeProto) -> Iterator[str]:
    """Its inputs, and whatever its sub-graphs take from outside."""
    yield from node.input
    for each in node.attribute:
        for graph in (each.g, *each.graphs):
            yield from (output.name for output in graph.output)
            for inner in graph.node:
                yield from _read_by(inner)


def declared_inputs(model: onnx.ModelProto) -> dict[str, tuple[list[int], str]]:
    constants = {each.name for each in model.graph.initializer}
    tensors = {each.name: each.type.tensor_type for each in model.graph.input if each.name not in constants}
    return {
        name: ([size.dim_value or -1 for size in each.shape.dim], helper.tensor_dtype_to_np_dtype(each.elem_type).name)
        for name, each in tensors.items()
    }


class Network:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.nodes = [copy.copy(node) for node in model.graph.node]
        self.constants = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
        self.inputs = [copy.copy(each) for each in model.graph.input if each.name not in self.constants]
        self._outputs = [copy.copy(each) for each in model.graph.output]
        self.outputs = [each.name for each in self._outputs]
        self._opsets = [copy.copy(each) for each in model.opset_import]
        self._ir_version = max(model.ir_version, 7)
        self.reindex()

    def copy(self) -> "Network":
        other = copy.copy(self)
        other.nodes, other.constants = [copy.copy(node) for node in self.nodes], dict(self.constants)
        other.reindex()
        return other

    def reindex(self) -> None:
        """To be called after an edit."""
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in set(_read_by(node)):
                self.readers[name].append(node)

    def only_reader(self, tensor: str) -> NodeProto | None:
        readers = self.readers[tensor]
        return readers[0] if len(readers) == 1 and tensor not in self.outputs else None

    def add_constant(self, hint: str, value: np.ndarray) -> str:
        """Under a new name, since another node may share the old value."""
        while hint in self.constants or hint in self.producers:
            hint += "'"
        self.constants[hint] = value
        return hint

    def set_operand(self, node: NodeProto, index: int, value: np.ndarray) -> None:
        if index == len(node.input):
            node.input.append("")
        hint = node.input[index] or f"{node.output[0]}.bias"
        node.input[index] = self.add_constant(hint, value.astype(np.float32))

    def constant_operand(self, node: NodeProto) -> tuple[str, np.ndarray] | None:
        """The variable and the float constant of a binary node that has one of each."""
        if len(node.input) == 2:
            for variable, constant in (tuple(node.input), tuple(node.input)[::-1]):
                value = self.constants.get(constant)
                if value is not None and value.dtype == np.float32 and variable not in self.constants:
                    return variable, value
        return None

    def remove(self, node: NodeProto) -> None:
        self.nodes = [each for each in self.nodes if each is not node]
        self.reindex()

    def model(self, outputs: Iterable[str] | None = None) -> onnx.ModelProto:
        """With only the nodes that lead to `outputs`."""
        wanted = self._outputs if outputs is None else list(map(helper.make_empty_tensor_value_info, outputs))
        needed, nodes = {each.name for each in wanted}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(_read_by(node))
                nodes.append(node)
        constants = [numpy_helper.from_array(value, name) for name, value in self.constants.items() if name in needed]
        graph = helper.make_graph(nodes[::-1], "model", self.inputs, wanted, constants)
        added = {node.domain for node in nodes} - {"", *(each.domain for each in self._opsets)}
        opsets = [*self._opsets, *(helper.make_opsetid(domain, 1) for domain in sorted(added))]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=self._ir_version, producer_name="paddle-quant-plugin"
        )
