"""Paddle itself, as the host of a static model that no other host claims."""

from pathlib import Path
from typing import Any

from ..graphs.files import GraphFiles, find_graph
from ..plugin_api import Host, Location


def find_graph_at(location: Location) -> GraphFiles | None:
    """Returns the files of the static model at this location, or None if there is none."""
    return find_graph(Path(location.model, location.subfolder))


class PaddleHost(Host):
    name = "paddle"
    priority = 10

    def claims(self, location: Location) -> bool:
        return find_graph_at(location) is not None

    def _find(self, location: Location) -> Any:
        from ..workflows.static.backend import StaticModel

        files = find_graph_at(location)
        return files and StaticModel(files)
