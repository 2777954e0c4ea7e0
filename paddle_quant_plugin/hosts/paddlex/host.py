"""Finds the PaddleX model or pipeline behind an official name, a folder or a config file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import QuantizationError
from ...graphs.files import PADDLEX_CONFIG, find_graph
from ...importers.paddlex_config import missing_name_error, read_model_name
from ...plugin_api import Host, Location
from ...result_files import has_manifest
from ...runtime.extras import first_missing_module, require_extra
from ...workflows.pipeline.config import PIPELINE_CONFIG
from ..plain_paddle import find_graph_at
from .catalog import fetch_official_model, find_series, list_document_classes

if TYPE_CHECKING:
    from paddle.nn import Layer

    from ...workflows.backend import StoredModel
    from ...workflows.dynamic.adapter import Adapter


def _may_be_official_name(model: str) -> bool:
    """Returns whether it is worth importing PaddleX to look this name up."""
    return not ("/" in model or os.path.exists(model) or first_missing_module("paddlex"))


def _is_pipeline(model: str) -> bool:
    """Returns whether the name is that of a pipeline's config file, or of one of PaddleX's built-in pipelines."""
    if model.endswith((".yaml", ".yml")):
        return True
    if not _may_be_official_name(model):
        return False
    from paddlex.inference.pipelines import get_pipeline_path

    return bool(get_pipeline_path(model))


def _is_official_model(model: str) -> bool:
    if not _may_be_official_name(model):
        return False
    from paddlex.inference.utils.official_models import ALL_MODELS

    return model in ALL_MODELS or find_series(model) is not None


def _is_quantized_pipeline(model: str) -> bool:
    return os.path.isfile(os.path.join(model, PIPELINE_CONFIG))


def _open_document_model(path: Path) -> StoredModel:
    """Returns the checkpoint of a vision-language model such as PaddleOCR-VL.

    Raises if the folder holds another kind.
    """
    require_extra("paddlex")
    folder = path if path.is_dir() else path.parent
    name = read_model_name(folder)
    if name is None:
        raise missing_name_error(folder)
    if find_series(name) is None:
        raise QuantizationError(
            f"{path} holds no static model. For a dynamic one, pass quantize= to PaddleX's create_model."
        )
    from .documents.checkpoint import DocumentCheckpoint

    return DocumentCheckpoint(folder, name)


class PaddleXHost(Host):
    """PaddleX as a host, which is a library whose models we quantize.

    It covers static-graph models, pipelines, and document models (vision-language models that read pages). PaddleX's
    other dynamic-graph (eager) models are treated as plain Paddle layers.
    """

    name = "paddlex"
    priority = 30

    def claims(self, location: Location) -> bool:
        """Claims pipelines, official names, folders with an inference.yml and, if PaddleX is installed, any graph."""
        model = location.model
        if _is_pipeline(model) or _is_quantized_pipeline(model) or _is_official_model(model):
            return True
        path = Path(model, location.subfolder).expanduser()
        folder = path if path.is_dir() else path.parent
        if path.exists() and os.path.lexists(folder / PADDLEX_CONFIG):
            return True
        # A bare graph may be a PP-OCR model without its config.
        return find_graph_at(location) is not None and not first_missing_module("paddlex")

    def _find(self, location: Location) -> StoredModel:
        """Returns the pipeline or the model at this location. An official model is downloaded if need be."""
        model = location.model
        if _is_pipeline(model) or _is_quantized_pipeline(model):
            require_extra("paddlex")
            from .pipeline import StoredPipeline, StoredPipelineResult

            path = Path(model)
            if path.name == PIPELINE_CONFIG and has_manifest(path.parent):
                return StoredPipelineResult(path.parent)
            return StoredPipeline(model) if _is_pipeline(model) else StoredPipelineResult(path)

        path = fetch_official_model(model) if _is_official_model(model) else Path(model, location.subfolder)
        files = find_graph(path)
        if files is None:
            return _open_document_model(path.expanduser())
        from .static_model import PaddleXModel

        return PaddleXModel(files)

    def _adapt(self, model: Layer) -> Adapter | None:
        """Returns the `Adapter` through which our workflows use a loaded document model, or None for another model."""
        if not list_document_classes(type(model)):
            return None
        from .documents.adapter import DocumentAdapter

        adapter = DocumentAdapter(model)
        return adapter if adapter.decoder_table or adapter.vision_table else None
