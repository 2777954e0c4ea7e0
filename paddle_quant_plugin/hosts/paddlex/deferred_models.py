"""Builds the models that a pipeline would build only at its first use."""

from collections.abc import Callable
from typing import Any

from paddlex.inference.pipelines.base import BasePipeline

from .pipeline_config import Config

# The table pipelines' attributes: each part, the config that waits for it, and the method that builds it.
_OF_TABLES = (
    ("table_orientation_classify_model", "table_orientation_classify_config", "create_model"),
    ("general_ocr_pipeline", "general_ocr_config_bak", "create_pipeline"),
)


def build_deferred(pipeline: Any, is_wanted: Callable[[Config], bool] = lambda config: True) -> None:
    """Builds those whose config `is_wanted`, in the sub-pipelines too."""
    state = vars(pipeline)
    # PP-DocTranslation and PP-ChatOCR. The method's name is spelt so in the host.
    if state.get("layout_parsing_pipeline", False) is None and is_wanted(pipeline.config):
        pipeline.inintial_visual_predictor(pipeline.config)
    for part, config, method in _OF_TABLES:
        if state.get(part, False) is None and state.get(config) and is_wanted(state[config]):
            state[part] = getattr(pipeline, method)(state[config])
    for value in [*state.values(), *state.get("_pipelines", ())]:
        if isinstance(value, BasePipeline):
            build_deferred(value, is_wanted)
