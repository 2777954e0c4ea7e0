"""ONNX Runtime, which has integer kernels for convolutions and matmuls."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..graphs.files import GraphFiles
from ..graphs.sessions import Feed, LoadedGraph, explaining_bad_input, inputs_by_name, onnx_session
from ..manifest import EngineName

if TYPE_CHECKING:
    import onnx

    from ..graphs.kernel_plan import KernelPlan, Shapes
    from ..graphs.layers import WeightedNode
    from ..graphs.network import Network


def load_onnx(model: Path | onnx.ModelProto) -> LoadedGraph:
    """Loads a model in ONNX Runtime, on the CPU."""
    session = onnx_session(model)
    input_names = [each.name for each in session.get_inputs()]
    output_names = [each.name for each in session.get_outputs()]

    def run(feed: Feed) -> list[np.ndarray]:
        with explaining_bad_input():
            inputs = inputs_by_name(input_names, feed)
            outputs = session.run(None, inputs)
            # Some versions hand an input back as a view of memory that they do not keep alive.
            return [inputs.get(name, values) for name, values in zip(output_names, outputs, strict=True)]

    return run


class OnnxRuntime:
    """ONNX Runtime, which has integer kernels for convolutions and matmuls."""

    name: EngineName = "onnxruntime"
    title = "ONNX Runtime"

    def load(self, files: GraphFiles) -> LoadedGraph:
        return load_onnx(files.program)

    def load_fastest(self, files: GraphFiles, feed: Feed, allows_onednn: bool) -> tuple[str, LoadedGraph]:
        return f"{self.title} float32", self.load(files)

    def check_default_settings(self, result: GraphFiles, source: GraphFiles, feed: Feed) -> list[str]:
        return []  # `load` uses the default optimizations

    def load_model(self, model: onnx.ModelProto) -> LoadedGraph:
        return load_onnx(model)

    def plan_kernels(
        self, network: Network, layers: Sequence[WeightedNode], shapes: Shapes, takes_all: bool
    ) -> KernelPlan:
        from ..graphs.kernel_plan import KernelPlan  # it needs the extra `onnx`

        return KernelPlan.fastest(network, layers, shapes, takes_all)
