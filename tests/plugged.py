"""Adds plugins within this process, and shows what an algorithm is given."""

import contextlib
import importlib.util
from pathlib import Path

import numpy as np
import paddle

import paddle_quant_plugin as pq
from paddle_quant_plugin import plugins

EXAMPLE = Path(__file__).parents[1] / "examples/paddle-quant-example/paddle_quant_example.py"


def _forget():
    for cached in (plugins.manager, plugins.registry, plugins._choose_kernels):
        cached.cache_clear()


def example_plugin():
    spec = importlib.util.spec_from_file_location(EXAMPLE.stem, EXAMPLE)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def offering(kind, *items):
    return type("Plugin", (), {f"paddle_quant_{kind}": pq.hookimpl(lambda self: items)})()


@contextlib.contextmanager
def installed(*modules):
    _forget()
    try:
        for module in modules:
            plugins.manager().register(module)
        yield
    finally:
        _forget()


@contextlib.contextmanager
def with_table(table):
    """In place of the built-in table of that name, which no plugin may replace."""
    plugins.registry("architectures")[table.name] = table
    try:
        yield
    finally:
        _forget()


class Witness:
    """The algorithm "witness" rounds to nearest, and keeps each problem: its weight has the scales folded in."""

    def __init__(self):
        self.solved = []
        self.plugin = offering("algorithms", pq.Algorithm("witness", round=self._round))

    def _round(self, problem, grid):
        weight = problem.rounded(problem.weight, grid)
        self.solved.append((problem, weight))
        return weight

    def problem_of(self, layer):
        """The problem that a quantized layer was part of, and its columns there."""
        codes = layer.matrix().unpack().codes
        for problem, weight in self.solved:
            for start in range(weight.codes.shape[1]):
                columns = slice(start, start + codes.shape[1])
                if np.array_equal(weight.codes[:, columns], codes):
                    return problem, columns
        raise LookupError(layer)

    def unrounded(self, exact, quantized):
        """Gives the float model the weights that were about to be rounded. Returns the tensors that this changed."""
        values = {name: tensor.numpy() for name, tensor in quantized.state_dict().items()}
        for name, layer in quantized.named_sublayers():
            with contextlib.suppress(AttributeError, LookupError):
                problem, columns = self.problem_of(layer)
                values[f"{name}.weight"] = problem.weight[:, columns]
        changed = set()
        for name, tensor in exact.state_dict().items():
            if name in values and not np.array_equal(values[name], tensor.numpy()):
                tensor.set_value(paddle.to_tensor(np.ascontiguousarray(values[name])))
                changed.add(name)
        return changed
