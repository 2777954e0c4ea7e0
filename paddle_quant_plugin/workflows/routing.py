"""Sends a verb to the workflow of its model: a dynamic checkpoint, a static program or a PaddleX pipeline."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import QuantizationError
from ..graphs.files import GraphFiles, find_graph
from ..recipe import Recipe
from .extras import missing_from, require_extra

if TYPE_CHECKING:
    from ..checkpoints.locate import ModelFiles


@dataclass(frozen=True)
class Where:
    model: str
    subfolder: str = ""
    hub: str = "auto"

    def files(self) -> "ModelFiles":
        from ..checkpoints.locate import locate

        return locate(self.model, self.subfolder, self.hub)

    def _may_be_paddlex_name(self) -> bool:
        return not ("/" in self.model or os.path.exists(self.model) or missing_from("paddlex"))

    def graph(self) -> GraphFiles | None:
        if os.path.isfile(os.path.join(self.model, "pipeline.yaml")):
            raise QuantizationError(f"{self.model} holds a whole pipeline. Give the folder of one of its stages.")
        if not self._may_be_paddlex_name():
            return find_graph(Path(self.model, self.subfolder))
        from paddlex.inference.utils.official_models import ALL_MODELS

        from .static.commands import official_folder

        return find_graph(official_folder(self.model)) if self.model in ALL_MODELS else None

    def pipeline(self) -> dict[str, Any] | None:
        is_file = self.model.endswith((".yaml", ".yml"))
        if not (is_file or self._may_be_paddlex_name()):
            return None
        require_extra("paddlex")
        from paddlex.inference.pipelines import get_pipeline_path, load_pipeline_config

        from .static.pipeline_config import checked

        if not (is_file or get_pipeline_path(self.model)):
            return None
        try:
            config = load_pipeline_config(self.model)
            config["pipeline_name"]
        except Exception as error:  # whatever a file makes the host's reader raise
            raise QuantizationError(
                f"{self.model} is no PaddleX pipeline config ({error!r}). For one model, give its folder."
            ) from None
        return checked(config, self.model)


def quantize(
    where: Where, recipe: Recipe, work_dir: Path, overwrite: bool, verify: bool, log: Callable[[], str]
) -> dict[str, Any] | None:
    if config := where.pipeline():
        from .static import pipeline
        from .static.pipeline_config import recipe_of

        recipe = (recipe == Recipe() and recipe_of(config)) or recipe  # without options, the config's own key holds
        return pipeline.quantize_to_folder(config, recipe, work_dir, overwrite, verify, log)
    if files := where.graph():
        from .static import commands as static

        return static.quantize_to_folder(files, recipe, work_dir, overwrite, verify, log)
    from . import commands

    return commands.quantize_to_folder(where, recipe, work_dir, overwrite, verify, log)


def evaluate(where: Where, float_model: str | None, recipe: Recipe) -> dict[str, Any]:
    if files := where.graph():
        from .static import commands as static

        return static.evaluate(files, float_model, recipe)
    from . import commands

    return commands.evaluate(where, float_model, recipe)


def inspect(where: Where) -> dict[str, Any]:
    if files := where.graph():
        from .static import commands as static

        return static.inspect(files)
    from . import commands

    return commands.inspect(where)
