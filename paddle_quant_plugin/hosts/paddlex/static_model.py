"""Quantizes a static-graph model that has PaddleX's inference.yml, with PaddleX's preprocessing and postprocessing.

A model that is given arrays needs neither step, so this module must import without PaddleX. A `Feed` is the list of a
graph's input arrays, and an `Answer` is a model's output in the form that a metric compares.
"""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ...architectures.ocr import Role
from ...engines.engine import ONNX_RUNTIME, load_graph, stock_engine
from ...errors import QuantizationError
from ...evaluation.tasks import OUTPUT_ERROR, TOP_1, Answer
from ...graphs.files import PADDLEX_CONFIG, STEM, GraphFiles
from ...graphs.sessions import Feed, LoadedGraph
from ...importers import paddlex_config
from ...recipe import Recipe
from ...runtime.extras import explain_missing_converter, first_missing_module, require_extra
from ...runtime.model_folders import copy_files
from ...runtime.staging import scratch_folder
from ...workflows.cache import cached_result
from ...workflows.data import Purpose
from ...workflows.pipeline.answers import Prediction, to_answer
from ...workflows.static.backend import StaticBackend, StaticModel, quantizes_activations, scales_as_it_runs
from ...workflows.static.bare_ocr import DICTIONARY_KEY, InferenceConfig, infer_ocr_config
from ...workflows.static.images import ImageReader, names_no_data, turn_images, wants_built_in_pages
from ...workflows.static.samples import GraphReader, GraphRunner, GraphSample, has_images, rank_classes
from . import catalog
from .catalog import PredictorOptions

_WINDOW_SIZE = 640  # in pixels; a multiple of a text detector's stride
# These options of a predictor say where its model is and how it runs. All other options affect what it computes.
_RUNNING_OPTIONS = (
    "model_dir",
    "device",
    "engine",
    "engine_config",
    "batch_size",
    "decode_batch_size",
    "pp_option",
    "use_hpip",
    "hpi_config",
    "genai_config",
)


def drop_running_options(options: PredictorOptions) -> PredictorOptions:
    """Returns only those options of a predictor that bear on what it computes."""
    return {key: value for key, value in options.items() if key not in _RUNNING_OPTIONS}


def choose_download(name: str, options: PredictorOptions, recipe: Recipe) -> PredictorOptions:
    """Returns options that ask for an official model's ONNX download, if the recipe needs ONNX.

    That is only done if no converter from Paddle to ONNX is installed.
    """
    from paddlex.inference.utils.official_models import ONNX_SUPPORTED_MODELS

    has_onnx_edition = name in ONNX_SUPPORTED_MODELS and not options.get("model_dir")
    runs_on_paddle = options.get("engine") in catalog.STATIC_PADDLE_ENGINES
    if has_onnx_edition and runs_on_paddle and quantizes_activations(recipe) and explain_missing_converter():
        return options | {"engine": "onnxruntime"}
    return options


def require_device(recipe: Recipe, options: PredictorOptions) -> None:
    """Refuses a device that the quantized model cannot run on, before any time is spent on quantizing it."""
    from paddlex.utils.device import get_default_device

    device = str(options.get("device") or get_default_device())
    if device.startswith("cpu") or not quantizes_activations(recipe):
        return
    require_extra("onnx")
    import onnxruntime

    if not device.startswith("gpu") or "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise QuantizationError(
            f"A static model in {recipe.scheme} runs on ONNX Runtime, which cannot use the device {device} here. "
            'Pass device="cpu", or use the scheme w8a16.'
        )


def quantize_into_cache(name: str, files: GraphFiles, recipe: Recipe, options: PredictorOptions) -> Path:
    """Returns the model's quantized folder in the cache, and quantizes the model first if it is not there."""
    require_device(recipe, options)
    with scratch_folder() as scratch:
        return cached_result(PaddleXBackend(files, recipe, scratch, options, name))


def open_predictor(name: str, files: GraphFiles, options: PredictorOptions) -> Any:
    """Has PaddleX build a predictor for these files, on the CPU and without oneDNN."""
    from paddlex import create_predictor

    def explain(error: Exception) -> str:
        cause = " ".join(str(error).split())[:400]
        return (
            f"PaddleX cannot open {name} in {files.folder}: {cause} "
            "Mend that, or give the graph's inputs as an .npz file."
        )

    engine_options: PredictorOptions = {"engine_config": {"run_mode": "paddle"}}
    if stock_engine(files) is ONNX_RUNTIME:
        catalog.bind_onnx_runtime(name)
        engine_options = {"engine": "onnxruntime"}
    with catalog.explaining_errors(explain), paddlex_config.opening_as_data(files.folder):
        return create_predictor(name, model_dir=str(files.folder), device="cpu", **engine_options, **options)


def replace_engine(predictor: Any, graph: LoadedGraph) -> None:
    """Makes a predictor run this graph. A predictor passes the inputs as `x`, and some pass a lone array."""
    predictor.runner = lambda x: graph([x] if isinstance(x, np.ndarray) else x)


class _FeedCaptured(BaseException):
    """A signal that aborts a predictor as soon as it has preprocessed a sample. It carries the graph's inputs."""


@dataclass(eq=False)
class PredictorRunner(GraphRunner):
    """A runner that puts a PaddleX predictor's preprocessing and postprocessing around any graph of its model.

    Attributes:
        takes_windows: Whether the model computes the same on a part of a page as on the whole.
        has_config: Whether the model came with an inference.yml. Without one, PaddleX cannot open its quantized folder.
    """

    name: str
    files: GraphFiles
    options: PredictorOptions
    takes_windows: bool
    has_config: bool

    def __post_init__(self) -> None:
        self._predictor = open_predictor(self.name, self.files, self.options)
        self._float_engine = self._predictor.runner

    def _predict(self, sample: GraphSample, graph: LoadedGraph) -> Prediction:
        def explain(error: Exception) -> str:
            if isinstance(error, ImportError):
                return f"PaddleX needs another package for {self.name}: {error}. Install it."
            return f"PaddleX fails on {sample.where}: {error!r}. Remove it, or give the graph's inputs as an .npz file."

        replace_engine(self._predictor, graph)
        with catalog.explaining_errors(explain):
            return next(iter(self._predictor.apply([sample.load()], **sample.options)))

    def feed(self, sample: GraphSample) -> Feed:
        """Returns the graph's inputs, as the predictor makes them from a sample."""

        def capture(feed: Feed) -> list[np.ndarray]:
            raise _FeedCaptured(feed)

        try:
            self._predict(sample, capture)
        except _FeedCaptured as captured:
            return captured.args[0]
        raise QuantizationError(f"PaddleX never ran the model on {sample.where}. Give its inputs as an .npz file.")

    def calibration_feed(self, sample: GraphSample) -> Feed:
        """Returns the graph's inputs, cut to a random window of the page if the model allows, to save memory."""
        feed = self.feed(sample)
        if not self.takes_windows:
            return feed
        (page,) = feed
        random = np.random.default_rng(list(sample.key.encode()))
        top, left = (random.integers(max(0, length - _WINDOW_SIZE) + 1) for length in page.shape[2:])
        return [page[:, :, top : top + _WINDOW_SIZE, left : left + _WINDOW_SIZE]]

    def answer(self, runtime: LoadedGraph, sample: GraphSample) -> Answer:
        """Returns the predictor's postprocessed output or, if we have no metric for that, the graph's raw outputs."""
        outputs: list[np.ndarray] = []

        def run_and_record(feed: Feed) -> list[np.ndarray]:
            outputs[:] = runtime(feed)
            return [output.copy() for output in outputs]  # postprocessing may work in place

        answer = to_answer(self._predict(sample, run_and_record), sample) or Answer(OUTPUT_ERROR, outputs)
        if answer.task is TOP_1:  # the config's `topk` may hide how sure the model was
            return replace(answer, value=rank_classes(outputs[0].ravel()))
        return answer

    def check_processing(self, sample: GraphSample) -> None:
        """Raises, before calibration starts, if PaddleX's preprocessing or postprocessing fails on a sample."""
        self._predict(sample, self._float_engine)

    def check_opens(self, files: GraphFiles) -> None:
        """Raises unless PaddleX can open these quantized files. A model without an inference.yml is not checked."""
        if self.has_config:
            open_predictor(self.name, files, self.options)


class PaddleXBackend(StaticBackend):
    """The backend (the steps that quantize and evaluate) of a static-graph model that reads images through PaddleX.

    A bare graph, which has no inference.yml, gets PP-OCR's config if its inputs and outputs are those of a PP-OCR
    model.

    Args:
        options: The options of the model's predictor.
        expected_name: The name under which the caller asked for the model. PaddleX would also refuse a folder with
            another name, but only after it has been quantized.
    """

    uses_built_in_pages = False

    def __init__(
        self,
        files: GraphFiles,
        recipe: Recipe,
        scratch: Path,
        options: PredictorOptions,
        expected_name: str | None = None,
    ) -> None:
        super().__init__(files, recipe, scratch)
        self._options = drop_running_options(options)
        self._scratch = scratch
        self._is_bare = PADDLEX_CONFIG not in self.files.companions
        self._config = self._infer_config() if self._is_bare else paddlex_config.read_config(self.files.folder)
        self._name = None if first_missing_module("paddlex") else paddlex_config.get_model_name(self._config)
        if self._name and expected_name:
            paddlex_config.require_model_name(self.files.folder, self._name, expected_name)
        self._role = catalog.get_role(self._name) if self._name else Role.OTHER
        if self._name:
            self.graph.allows_onednn = catalog.allows_onednn(self._name)

    def _infer_config(self) -> InferenceConfig | None:
        """Returns PP-OCR's config for a bare graph. The graph is known to read images only if the user gives some."""
        if not has_images(self.recipe):
            return None
        inputs = self.graph.inputs
        metadata = self.graph.metadata()
        return infer_ocr_config(inputs, load_graph(self.graph.runnable), metadata)

    def metadata(self) -> dict[str, str]:
        """Returns a recognizer's dictionary for the quantized graph's ONNX metadata, where RapidOCR looks."""
        characters = None if self._is_bare else paddlex_config.get_dictionary(self._config)
        return {DICTIONARY_KEY: "\n".join(characters)} if characters else {}

    @property
    def _reads_images(self) -> bool:
        return self._reads_built_in_pages or has_images(self.recipe)

    @property
    def _reads_built_in_pages(self) -> bool:
        """Returns whether the built-in pages calibrate the model or, for want of any data, check it."""
        return self.uses_built_in_pages or (names_no_data(self.recipe) and self._role.suits_built_in_pages(False))

    def has_built_in_data(self) -> bool:
        """Returns whether the recipe needs calibration images but names none, and our built-in pages suit the model."""
        return wants_built_in_pages(self.recipe) and self._role.suits_built_in_pages(scales_as_it_runs(self.recipe))

    def plan(self) -> None:
        """Checks that the recipe suits the model, and decides whether to calibrate on the built-in pages."""
        if quantizes_activations(self.recipe) and self._name and catalog.needs_paddle_engine(self._name):
            raise QuantizationError(
                f"{self._name} has CUDA operators of its own, which ONNX Runtime lacks, so it cannot run in "
                f"{self.recipe.scheme}. Use the scheme w8a16, which stays a Paddle program."
            )
        super().plan()
        self.uses_built_in_pages = self.has_built_in_data()
        self.has_typical_data = not self.uses_built_in_pages or self._role.suits_built_in_pages(False)

    def reader(self, result_folder: Path | None = None) -> GraphReader:
        """Returns the reader of the calibration and evaluation data: of images if there are any, and else of arrays."""
        if not self._reads_images:
            return super().reader()
        inputs = self.graph.inputs
        require_extra("paddlex")
        if self._is_bare and self._name is None:
            raise QuantizationError(
                f"{self.files.program} has no inference.yml that says how to preprocess images, and its inputs and "
                f"outputs are not those of a PP-OCR model. Give an .npz file with the inputs: {', '.join(inputs)}."
            )
        other_input = self._name and catalog.INPUT_BY_TASK.get(catalog.get_task(self._name))
        if other_input:
            raise QuantizationError(
                f"{self._name} reads {other_input}, and only plain images are preprocessed for you. Give an .npz file "
                f"with the inputs of its graph ({', '.join(inputs)}), or use the scheme w8a16, which needs no data."
            )
        reader = ImageReader(self.recipe, inputs, self._role, self._reads_built_in_pages)
        reader.enough_samples = catalog.count_enough_samples(self._name or "")
        if self._is_bare:
            task = self._role.name.lower().replace("_", " ")
            reader.notes.append(f"It has no inference.yml, so its images were prepared as PP-OCR does for {task}.")
            if self._role is Role.TEXT_RECOGNITION and DICTIONARY_KEY not in self.graph.metadata():
                reader.notes.append("It holds no dictionary, so its answers are shown in stand-in characters.")
        return reader

    def open_runner(self) -> GraphRunner:
        """Returns the object that runs a graph on samples.

        For images, it adds PaddleX's processing around the graph.
        """
        if not self._reads_images:
            return GraphRunner()
        if self._name is None:
            raise paddlex_config.missing_name_error(self.files.folder)
        takes_any_size = all(min(shape[2:], default=0) < 0 for shape, _ in self.graph.inputs.values())
        takes_windows = takes_any_size and self._role is Role.TEXT_DETECTION
        files = self._prepare_files()
        return PredictorRunner(self._name, files, self._options, takes_windows, not self._is_bare)

    def _prepare_files(self) -> GraphFiles:
        """Returns the model's files, or a copy that PaddleX can open.

        PaddleX opens only files that are named inference.*, and not every legacy program as it stands.
        """
        if self.files.program.stem == STEM and self.files.format != "legacy" and not self._is_bare:
            return self.files
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        copy_files(self.files.companions, folder)
        if self._is_bare:
            (folder / PADDLEX_CONFIG).write_text(yaml.safe_dump(self._config), "utf-8")
        return self.graph.save(folder)

    def select_inputs(self, inputs: list[GraphSample], purpose: Purpose) -> list[GraphSample]:
        """Returns the inputs that reached this model in a pipeline, rotated if it classifies orientations."""
        return turn_images(inputs, self._role)

    def source_identity(self) -> object:
        """Returns the source's part of the cache key. The predictor's options count only if the job calibrates."""
        return [super().source_identity(), self._options if self.reader().calibrates() else None]


class PaddleXModel(StaticModel):
    """A static-graph model's files, which are quantized with the default options of its PaddleX predictor."""

    def open(self, recipe: Recipe, scratch: Path) -> PaddleXBackend:
        return PaddleXBackend(self.files, recipe, scratch, options={})

    def open_timing(self, recipe: Recipe) -> tuple[GraphReader, GraphRunner]:
        name = None if first_missing_module("paddlex") else paddlex_config.read_model_name(self.files.folder)
        role = catalog.get_role(name) if name else Role.OTHER
        uses_built_in_pages = names_no_data(recipe) and role.suits_built_in_pages(False)
        if not (name and (has_images(recipe) or uses_built_in_pages)):
            return super().open_timing(recipe)
        runner = PredictorRunner(name, self.files, {}, takes_windows=False, has_config=True)
        return ImageReader(recipe, {}, role, uses_built_in_pages), runner
