"""A static model with PaddleX's inference.yml, which says how to preprocess images and what its outputs mean."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import QuantizationError
from ...graphs.files import GraphFiles
from ...recipe import Recipe
from ...runtime.extras import missing_from, require_extra
from ...workflows.static.backend import StaticBackend, StaticModel, needs_data
from ...workflows.static.quantizer import Quantizer
from ...workflows.static.runner import GraphRunner, Judge
from ...workflows.static.samples import GraphReader, has_images, is_arrays
from . import kinds
from .images import ImageReader
from .model_files import name_in, name_mismatch, no_name_in
from .predictor import PredictorRunner


def wants_built_in_pages(recipe: Recipe) -> bool:
    return recipe.calib is None and needs_data(recipe) and not is_arrays(recipe.eval)


class PaddleXBackend(StaticBackend):
    """`options` are those of its predictor. A pipeline may give its stage a `page_judge`."""

    page_judge: Judge | None = None
    uses_built_in_pages = False

    def __init__(
        self,
        files: GraphFiles,
        recipe: Recipe,
        scratch: Path,
        options: Mapping[str, Any] | None = None,
        is_stage: bool = False,
    ) -> None:
        super().__init__(files, recipe, scratch)
        self.is_stage = is_stage
        self._options = options or {}

    @functools.cached_property
    def _name(self) -> str | None:
        """Arrays need neither PaddleX nor a name."""
        return None if missing_from("paddlex") else name_in(self.files.folder)

    @property
    def role(self) -> kinds.Role:
        return kinds.role_of(self._name) if self._name else kinds.Role.OTHER

    @property
    def _reads_images(self) -> bool:
        return self.uses_built_in_pages or has_images(self.recipe)

    def require_name(self, name: str) -> None:
        """PaddleX would refuse the result too, but only after the work."""
        if self._name not in (None, name):
            raise name_mismatch(self.files.folder, self._name, name)

    def has_own_data(self) -> bool:
        return wants_built_in_pages(self.recipe) and self.role.suits_built_in_pages

    def plan(self) -> None:
        if needs_data(self.recipe) and self._name and kinds.needs_paddle_engine(self._name):
            raise QuantizationError(
                f"{self._name} has CUDA operators of its own, which ONNX Runtime lacks, so it cannot run in "
                f"{self.recipe.scheme}. Use the scheme w8a16, which stays a Paddle program."
            )
        super().plan()
        self.uses_built_in_pages = self.has_own_data()

    def reader(self, result_folder: Path | None = None) -> GraphReader:
        if not self._reads_images:
            return super().reader()
        inputs = self.graph.inputs
        require_extra("paddlex")
        other_input = kinds.input_besides_images(self._name) if self._name else None
        if other_input:
            raise QuantizationError(
                f"{self._name} reads {other_input}, and only plain images are preprocessed for you. Give an .npz file "
                f"with the inputs of its graph ({', '.join(inputs)}), or use the scheme w8a16, which needs no data."
            )
        return ImageReader(self.recipe, inputs, self.role, self.uses_built_in_pages)

    def open_runner(self) -> GraphRunner:
        if not self._reads_images:
            return GraphRunner()
        if self._name is None:
            raise no_name_in(self.files.folder)
        takes_any_size = all(min(shape[2:], default=0) < 0 for shape, _ in self.graph.inputs.values())
        takes_windows = takes_any_size and self.role is kinds.Role.TEXT_DETECTION
        return PredictorRunner(self._name, self.files, self._options, self.is_stage, takes_windows)

    def judge(self, quantizer: Quantizer) -> Judge:
        """A few pages cannot show that no line will ever change. Only a good gain in speed is worth that risk."""
        return self.page_judge if self.page_judge and quantizer.is_much_faster else super().judge(quantizer)


class PaddleXModel(StaticModel):
    def open(self, recipe: Recipe, scratch: Path) -> PaddleXBackend:
        return PaddleXBackend(self.files, recipe, scratch)
