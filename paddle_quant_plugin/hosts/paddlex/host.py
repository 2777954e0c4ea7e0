"""PaddleX as a host: its official names, its model folders and its pipelines."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import QuantizationError
from ...graphs.files import PADDLEX_CONFIG, find_graph
from ...host import Host, Location
from ...importers.paddlex_config import name_in
from ...runtime.extras import missing_from, require_extra
from ...workflows.pipeline.config import PIPELINE_CONFIG, whole_pipeline
from ..plain_paddle import graph_at
from .documents.models import host_classes, series_of
from .model_files import no_name_in, official_folder

if TYPE_CHECKING:
    from paddle.nn import Layer

    from ...workflows.backend import StoredModel
    from ...workflows.dynamic.adapter import Adapter


def _may_be_a_name(model: str) -> bool:
    return not ("/" in model or os.path.exists(model) or missing_from("paddlex"))


def _is_pipeline(model: str) -> bool:
    if model.endswith((".yaml", ".yml")):
        return True
    if not _may_be_a_name(model):
        return False
    from paddlex.inference.pipelines import get_pipeline_path

    return bool(get_pipeline_path(model))


def _is_official_model(model: str) -> bool:
    if not _may_be_a_name(model):
        return False
    from paddlex.inference.utils.official_models import ALL_MODELS

    return model in ALL_MODELS or series_of(model) is not None


def _holds_a_pipeline(model: str) -> bool:
    return os.path.isfile(os.path.join(model, PIPELINE_CONFIG))


def _document_model(path: Path) -> StoredModel:
    require_extra("paddlex")
    folder = path if path.is_dir() else path.parent
    name = name_in(folder)
    if name is None:
        raise no_name_in(folder)
    if series_of(name) is None:
        raise QuantizationError(
            f"{path} holds no static model. For a dynamic one, pass quantize= to PaddleX's create_model."
        )
    from .documents.checkpoint import DocumentCheckpoint

    return DocumentCheckpoint(folder, name)


class PaddleXHost(Host):
    """Of its dynamic models, those for documents have a folder and a fused path. The others count as plain layers."""

    name = "paddlex"
    priority = 30

    def claims(self, location: Location) -> bool:
        model = location.model
        if _is_pipeline(model) or _holds_a_pipeline(model) or _is_official_model(model):
            return True
        path = Path(model, location.subfolder).expanduser()
        folder = path if path.is_dir() else path.parent
        if path.exists() and os.path.lexists(folder / PADDLEX_CONFIG):
            return True
        return graph_at(location) is not None and not missing_from(
            "paddlex"
        )  # it may be a PP-OCR model without its config

    def _find(self, location: Location) -> StoredModel:
        model = location.model
        if _is_pipeline(model):
            require_extra("paddlex")
            from .pipeline import StoredPipeline

            return StoredPipeline(model)
        if _holds_a_pipeline(model):
            raise whole_pipeline(model)

        path = official_folder(model) if _is_official_model(model) else Path(model, location.subfolder)
        files = find_graph(path)
        if files is None:
            return _document_model(path.expanduser())
        from .static_model import PaddleXModel

        return PaddleXModel(files)

    def _adapt(self, model: Layer) -> Adapter | None:
        if not host_classes(type(model)):
            return None
        from .documents.adapter import DocumentAdapter

        adapter = DocumentAdapter(model)
        return adapter if adapter.is_known else None
