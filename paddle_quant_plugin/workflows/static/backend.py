"""The backend of static models: Paddle programs and ONNX graphs."""

import functools
import glob
import logging
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...engines.engine import ONNX_RUNTIME, Engine, IntegerEngine
from ...errors import QuantizationError
from ...evaluation.fidelity import Reference
from ...evaluation.metrics import require_finite
from ...evaluation.report import Report
from ...evaluation.speed import BRIEFLY, SEVERAL
from ...graphs.files import GraphFiles, UnfitGraph, find_graph, in_onnx
from ...graphs.integrity import graph_identity, manifest_of, manifest_path, verify_graph
from ...manifest import BaseManifest, installed_versions
from ...numerics.schemes import Scheme
from ...recipe import Recipe, has_int8_cache, recipe_record, weight_scheme
from ...runtime.extras import why_no_converter
from ...runtime.model_folders import names_left_out
from ..backend import Backend, NotComparable, StoredModel, Workspace, describe_calibration
from ..data import DataSplits
from .graph import open_float_graph
from .quantizer import GraphQuantizer
from .result import StaticResult, static_facts
from .runner import GraphRunner, Judge
from .samples import GraphReader, GraphSample, has_images
from .solution import StaticSolution
from .trials import Trials
from .weights import WeightOptions, WeightQuantizer

_log = logging.getLogger(__name__)


def static_scheme(recipe: Recipe) -> Scheme:
    """Refuses what only a dynamic graph can do."""
    scheme = weight_scheme(recipe)
    if not scheme or has_int8_cache(recipe) or scheme.weights.bits == 4:
        raise QuantizationError(f"A static model takes the scheme w8a8, w8a16 or w16, not {recipe.scheme}.")
    for name in ("group_size", "bits", "max_size", "rotate"):
        if getattr(recipe, name) not in (None, {}, -1, False):
            raise QuantizationError(f"The option {name} does not apply to a static model. Leave it out.")
    if not _has_integer_kernels(scheme) and recipe.algorithm not in ("auto", "rtn"):
        raise QuantizationError(f"On a static model, {scheme.name} rounds to nearest. Leave the algorithm out.")
    return scheme


def needs_data(recipe: Recipe) -> bool:
    scheme = weight_scheme(recipe)
    return scheme is not None and _has_integer_kernels(scheme)


def require_data(recipe: Recipe, has_own_data: bool) -> None:
    """A host may have data of its own for a model. That can calibrate it, but cannot vouch for a budget."""
    if recipe.calib is None and needs_data(recipe) and not has_own_data:
        raise QuantizationError(
            f"{static_scheme(recipe).name} needs calibration data for a static model. Give calib: a folder of images, "
            "a PDF, a list file or an .npz file. Or use the scheme w8a16, which needs none."
        )
    if recipe.calib is None and recipe.max_drop is not None:
        raise QuantizationError("max_drop needs data to search on. Give calib too.")


def _has_integer_kernels(scheme: Scheme) -> bool:
    return scheme.activations == "int8"


class StaticBackend(Backend[GraphSample]):
    """It reads arrays. A host that knows the model's preprocessing overrides `reader` and `open_runner`."""

    is_stage = False
    page_judge: Judge | None = None  # a pipeline may have a stage judged by what is read from whole pages

    def __init__(self, files: GraphFiles, recipe: Recipe, scratch: Path) -> None:
        self.files = in_onnx(files) if needs_data(recipe) and why_no_converter() else files
        self.recipe = recipe
        self.graph = open_float_graph(self.files, scratch)

    def source_files(self) -> Iterable[Path]:
        return [self.files.program]

    def owns_its_folder(self) -> bool:
        return not self.files.is_loose

    def files_left_out(self) -> list[str]:
        if self.files.is_loose:
            return []
        own = self.files.folder.glob(f"{glob.escape(self.files.program.stem)}.*")
        return names_left_out(
            self.files.folder, [self.files.program, *own, *self.files.weights, *self.files.companions.values()]
        )

    def output_names(self) -> Iterable[str]:
        return [name.partition("/")[0] for name in self.files.companions]

    def has_own_data(self) -> bool:
        return False

    def plan(self) -> None:
        static_scheme(self.recipe)
        require_data(self.recipe, self.has_own_data())

    def reader(self, result_folder: Path | None = None) -> GraphReader:
        inputs = self.graph.inputs
        if has_images(self.recipe):
            raise QuantizationError(
                f"{self.files.folder} has no inference.yml that says how to preprocess images. "
                f"Give an .npz file with the inputs: {', '.join(inputs)}. "
                "For a PP-OCR model, install the extra paddlex."
            )
        return GraphReader(self.recipe, inputs)

    def open_runner(self) -> GraphRunner:
        return GraphRunner()

    @functools.cached_property
    def runner(self) -> GraphRunner:
        return self.open_runner()

    def solve(self, data: DataSplits[GraphSample], workspace: Workspace) -> StaticSolution:
        if data.calibration and not self.is_stage:  # a pipeline has run its stages already
            self.runner.try_on(data.calibration[0])
        trials = self._trials(data, workspace)
        if trials and isinstance(self.engine, IntegerEngine):
            self.graph.check_network(trials)
        quantizer = self.quantizer(data.calibration)
        if not quantizer.layers:
            reason = next(iter(quantizer.float_layers.values()), "it has no convolution, matmul or embedding weight")
            raise UnfitGraph(
                f"{self.files.program} has nothing to quantize ({reason})", "Check the model and the patterns."
            )
        record = BaseManifest(
            recipe=self.recorded_recipe(),
            notes=data.notes,
            source={"name": str(self.files.program), "fingerprint": self.fingerprint()},
            calibration=describe_calibration(data.calibration),
            versions=installed_versions(),
        )
        # A few pages cannot show that no line will ever change. Only a good gain in speed is worth that risk.
        judge = self.page_judge if self.page_judge and quantizer.is_much_faster else self.runner
        return StaticSolution(quantizer, judge, record, self.files.companions, self.is_stage, trials)

    @property
    def engine(self) -> Engine:
        """The engine that the result is for."""
        return ONNX_RUNTIME if needs_data(self.recipe) else self.graph.engine

    def _trials(self, data: DataSplits[GraphSample], workspace: Workspace) -> Trials | None:
        if not (isinstance(self.engine, IntegerEngine) or workspace.job.verify):
            return None
        samples = data.calibration or data.evaluation or GraphReader(self.recipe, self.graph.inputs).noise()
        if not samples:
            return None
        return self.graph.trials(samples[0].load() if samples[0].is_noise else self.runner.calibration_feed(samples[0]))

    def metadata(self) -> dict[str, str]:
        """What a result in ONNX should say about itself, besides all that its source says."""
        return {}

    def quantizer(self, samples: Sequence[GraphSample]) -> GraphQuantizer:
        scheme = static_scheme(self.recipe)
        if not isinstance(self.engine, IntegerEngine):
            return WeightQuantizer(self.graph, self.recipe, WeightOptions(scheme.weights.bits))
        network = self.graph.network
        network.add_metadata(self.metadata())
        from .integers import IntegerQuantizer  # needs the extra that `network` has just asked for

        feeds = [partial(self.runner.calibration_feed, sample) for sample in samples if _has_integer_kernels(scheme)]
        return IntegerQuantizer(self.engine, network, self.recipe, scheme.weights.bits, feeds, self.is_stage)

    def recorded_recipe(self) -> dict[str, Any]:
        record = recipe_record(self.recipe)
        return record if _has_integer_kernels(static_scheme(self.recipe)) else record | {"algorithm": "rtn"}

    def reload(self, folder: Path) -> StaticResult:
        files = find_graph(folder)
        assert files
        return StaticResult(files, self.graph, self.runner, BRIEFLY if self.is_stage else SEVERAL)

    def reference(self, samples: Sequence[GraphSample], scratch: Path | None) -> Reference[GraphSample]:
        runtime = self.graph.load()
        if samples[0].is_noise:
            try:
                require_finite(runtime(self.runner.feed(samples[0])))
            except QuantizationError as error:
                _log.info("%s", error)
                raise NotComparable(
                    "The result loads, but was not compared: the model takes no random input. Give --eval."
                ) from None
        return Reference(samples, partial(self.runner.answer, runtime))

    def fingerprint(self) -> str:
        return self.files.fingerprint()

    def source_identity(self) -> object:
        return graph_identity(self.files)


class StaticModel(StoredModel):
    def __init__(self, files: GraphFiles) -> None:
        self.files = files
        self.name = str(files.folder)

    def open(self, recipe: Recipe, scratch: Path) -> StaticBackend:
        return StaticBackend(self.files, recipe, scratch)

    def manifest_path(self) -> Path:
        return manifest_path(self.files)

    def inspect(self) -> Report:
        verify_graph(self.files)
        report = static_facts(self.files)
        report.format_version = manifest_of(self.files).format_version
        return report
