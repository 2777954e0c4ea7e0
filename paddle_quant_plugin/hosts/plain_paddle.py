"""Finds the static-graph models (Paddle programs and ONNX files) that no other library, such as PaddleX, claims."""

from pathlib import Path
from typing import Any

from ..graphs.files import GraphFiles, find_graph
from ..plugin_api import Host, Location


def find_graph_at(location: Location) -> GraphFiles | None:
    """Returns the files of the static-graph model at this location, or None if there is none."""
    return find_graph(Path(location.model, location.subfolder))


class PaddleHost(Host):
    """Paddle itself as a host, which is a library whose models we quantize. It has the lowest built-in priority."""

    name = "paddle"
    priority = 10

    def claims(self, location: Location) -> bool:
        return find_graph_at(location) is not None

    def _find(self, location: Location) -> Any:
        """Returns the static-graph model at this location, ready to be quantized or inspected."""
        from ..workflows.static.backend import StaticModel

        files = find_graph_at(location)
        return files and StaticModel(files)
