"""What the workflows ask of an engine that runs static graphs, and which engine runs which file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

from ..graphs.files import GraphFiles
from ..graphs.sessions import Feed, LoadedGraph
from ..manifest import EngineName
from .onnx_runtime import OnnxRuntime
from .paddle_inference import PaddleInference

if TYPE_CHECKING:
    import onnx

    from ..graphs.kernel_plan import KernelPlan, Shapes
    from ..graphs.layers import WeightedNode
    from ..graphs.network import Network


class Engine(Protocol):
    """What runs static graphs. Its `name` is for manifests and PaddleX's configs, and its `title` for reports."""

    name: EngineName
    title: str

    def load(self, files: GraphFiles) -> LoadedGraph:
        """Loads a graph with the settings that are least likely to fail on it."""

    def load_fastest(self, files: GraphFiles, feed: Feed, allows_onednn: bool) -> tuple[str, LoadedGraph]:
        """Loads a graph with the fastest settings that work on `feed`. Returns their title too."""

    def check_default_settings(self, result: GraphFiles, source: GraphFiles, feed: Feed) -> list[str]:
        """Runs a result as a user's own code would. A fault that the source shares is a note, and any other raises."""


@runtime_checkable
class IntegerEngine(Engine, Protocol):
    """An engine that runs ONNX graphs, and computes some of their layers in integers."""

    def load_model(self, model: onnx.ModelProto) -> LoadedGraph:
        """Loads a graph that is in memory."""

    def plan_kernels(
        self, network: Network, layers: Sequence[WeightedNode], shapes: Shapes, takes_all: bool
    ) -> KernelPlan:
        """Returns which layers it would compute in integers, and what that saves.

        Unless `takes_all` is set, it leaves out a layer that would cost more than in float.
        """


ONNX_RUNTIME: IntegerEngine = OnnxRuntime()
PADDLE_INFERENCE: Engine = PaddleInference()


def engine_for(files: GraphFiles) -> Engine:
    return ONNX_RUNTIME if files.format == "onnx" else PADDLE_INFERENCE


def load_graph(files: GraphFiles) -> LoadedGraph:
    return engine_for(files).load(files)


class FastestGraph:
    """A graph that is loaded at its first call, with the fastest settings that work on that input."""

    def __init__(self, files: GraphFiles, allows_onednn: bool) -> None:
        self._files = files
        self._allows_onednn = allows_onednn
        self._graph: LoadedGraph | None = None

    def __call__(self, feed: Feed) -> list[np.ndarray]:
        if self._graph is None:
            _, self._graph = engine_for(self._files).load_fastest(self._files, feed, self._allows_onednn)
        return self._graph(feed)
