"""A static model with PaddleX's inference.yml, which says how to preprocess images and what its outputs mean."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ...engines.engine import load_graph
from ...errors import QuantizationError
from ...graphs.files import PADDLEX_CONFIG, STEM, GraphFiles
from ...importers.paddlex_config import dictionary_of, model_name, read_config
from ...recipe import Recipe
from ...runtime.extras import missing_from, require_extra
from ...runtime.model_folders import copy_files
from ...workflows.data import Purpose
from ...workflows.static.backend import StaticBackend, StaticModel, needs_data
from ...workflows.static.bare_ocr import DICTIONARY_KEY, InferenceConfig, recognized_config
from ...workflows.static.images import ImageReader, turned, wants_built_in_pages
from ...workflows.static.runner import GraphRunner
from ...workflows.static.samples import GraphReader, GraphSample, has_images
from . import catalog
from .model_files import name_mismatch, no_name_in
from .predictor import PredictorRunner


class PaddleXBackend(StaticBackend):
    """`options` are those of its predictor."""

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
        self._scratch = scratch
        self._is_bare = PADDLEX_CONFIG not in self.files.companions
        self._config = self._recognized_config() if self._is_bare else read_config(self.files.folder)
        self._name = None if missing_from("paddlex") else model_name(self._config)  # arrays need neither
        if self._name:
            self.graph.allows_onednn = catalog.allows_onednn(self._name)

    def _recognized_config(self) -> InferenceConfig | None:
        """Only a user who gives images shows that a bare graph is meant to read them."""
        if not has_images(self.recipe):
            return None
        inputs = self.graph.inputs
        metadata = self.graph.metadata()
        return recognized_config(inputs, load_graph(self.graph.runnable), metadata)

    def metadata(self) -> dict[str, str]:
        """RapidOCR takes a recognizer's dictionary from there."""
        characters = None if self._is_bare else dictionary_of(self._config)
        return {DICTIONARY_KEY: "\n".join(characters)} if characters else {}

    @property
    def role(self) -> catalog.Role:
        return catalog.role_of(self._name) if self._name else catalog.Role.OTHER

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
        if needs_data(self.recipe) and self._name and catalog.needs_paddle_engine(self._name):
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
        if self._is_bare and self._name is None:
            raise QuantizationError(
                f"{self.files.program} has no inference.yml that says how to preprocess images, and its inputs and "
                f"outputs are not those of a PP-OCR model. Give an .npz file with the inputs: {', '.join(inputs)}."
            )
        other_input = catalog.input_besides_images(self._name) if self._name else None
        if other_input:
            raise QuantizationError(
                f"{self._name} reads {other_input}, and only plain images are preprocessed for you. Give an .npz file "
                f"with the inputs of its graph ({', '.join(inputs)}), or use the scheme w8a16, which needs no data."
            )
        reader = ImageReader(self.recipe, inputs, self.role, self.uses_built_in_pages)
        if self._is_bare:
            task = self.role.name.lower().replace("_", " ")
            reader.notes.append(f"It has no inference.yml, so its images were prepared as PP-OCR does for {task}.")
            if self.role is catalog.Role.TEXT_RECOGNITION and DICTIONARY_KEY not in self.graph.metadata():
                reader.notes.append("It holds no dictionary, so its answers are shown in stand-in characters.")
        return reader

    def open_runner(self) -> GraphRunner:
        if not self._reads_images:
            return GraphRunner()
        if self._name is None:
            raise no_name_in(self.files.folder)
        takes_any_size = all(min(shape[2:], default=0) < 0 for shape, _ in self.graph.inputs.values())
        takes_windows = takes_any_size and self.role is catalog.Role.TEXT_DETECTION
        files = self._as_paddlex_folder()
        return PredictorRunner(self._name, files, self._options, self.is_stage, takes_windows, not self._is_bare)

    def _as_paddlex_folder(self) -> GraphFiles:
        """PaddleX opens only files that are named inference.*, and not every old program as it stands."""
        files = self.files
        if files.program.stem == STEM and files.format != "legacy" and not self._is_bare:
            return files
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        copy_files(files.companions, folder)
        if self._is_bare:
            (folder / PADDLEX_CONFIG).write_text(yaml.safe_dump(self._config), "utf-8")
        return self.graph.save(folder)

    def select_inputs(self, inputs: list[GraphSample], purpose: Purpose) -> list[GraphSample]:
        return turned(inputs, self.role)

    def source_identity(self) -> object:
        return [super().source_identity(), self._options if self.reader().calibrates() else None]


class PaddleXModel(StaticModel):
    def open(self, recipe: Recipe, scratch: Path) -> PaddleXBackend:
        return PaddleXBackend(self.files, recipe, scratch)
