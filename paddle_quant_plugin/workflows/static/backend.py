"""The backend of static-graph models: Paddle programs and ONNX graphs.

The result is the quantized model's folder. An engine (Paddle Inference or ONNX Runtime) runs a graph. A host is the
library that a model belongs to, such as PaddleX. A stage is one model of a pipeline.
"""

import glob
import logging
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ... import plugins
from ...engines.engine import (
    NATIVE,
    ONNX_RUNTIME,
    Engine,
    FastestGraph,
    IntegerEngine,
    engine_for,
    has_native_kernels,
    stock_engine,
)
from ...errors import QuantizationError
from ...evaluation.estimates import Estimate
from ...evaluation.fidelity import Reference
from ...evaluation.outputs import require_finite
from ...evaluation.report import Report, Runtime, Size, Speed
from ...evaluation.speed import QUICK_ROUNDS, SPEEDUP_THRESHOLD, THOROUGH_ROUNDS, describe_slowdown, samples_per_second
from ...evaluation.tasks import Answer
from ...graphs.files import GraphFiles, UnsupportedGraphError, find_graph, prefer_onnx
from ...graphs.integrity import digest_graph_files, manifest_path, read_graph_manifest, verify_graph
from ...graphs.sessions import Feed, LoadedGraph
from ...kernels.threads import thread_count
from ...manifest import BaseManifest, installed_versions
from ...numerics.schemes import Scheme
from ...recipe import Recipe, has_int8_cache, recipe_record, weight_scheme
from ...runtime.extras import explain_missing_converter
from ...runtime.model_folders import names_left_out
from ..backend import (
    Backend,
    NotComparable,
    ReloadedModel,
    StoredModel,
    Timing,
    Workspace,
    describe_calibration,
    report_from_manifest,
)
from ..data import DataSplits, choose_data
from .graph import FloatGraph, SourceOutputs, read_inputs
from .samples import GraphReader, GraphRunner, GraphSample, has_images
from .solution import GraphQuantizer, ProgramWeightQuantizer, StaticSolution, WeightOptions

_log = logging.getLogger(__name__)
_TIMED_SAMPLES = 8
_TIMED_VALUES = 1_000_000
_ACTIVATIONS = {"float": "float", "static": "uint8", "dynamic": "dynamic uint8"}
_RESULT = "the result"
_SIMPLIFIED = "float32, simplified as the result is"
_NEEDS_US = (
    "It computes in int8 in PaddleX, PaddleOCR and open_session, where this package is installed. "
    "For int8 on ONNX Runtime alone, quantize with --static-activations."
)
_NATIVE_REASON = "convolutions run on our kernels, and other operators on the engine"


def require_static_scheme(recipe: Recipe) -> Scheme:
    """Returns the recipe's scheme, and refuses the options that only a dynamic-graph (eager) model takes."""
    scheme = weight_scheme(recipe)
    if not scheme or has_int8_cache(recipe) or scheme.weights.bits == 4:
        raise QuantizationError(f"A static model takes the scheme w8a8, w8a16 or w16, not {recipe.scheme}.")
    if recipe.export_to:
        raise QuantizationError(
            "A static model needs no export: its result is an ONNX graph in w8a8, and else a Paddle program. "
            "Leave --export-to out, or quantize the dynamic-graph model."
        )
    for name in ("group_size", "bits", "max_size", "rotate"):
        if getattr(recipe, name) not in (None, {}, -1, False):
            raise QuantizationError(f"The option {name} does not apply to a static model. Leave it out.")
    if not quantizes_activations(recipe) and recipe.algorithm not in ("auto", "rtn"):
        raise QuantizationError(f"On a static model, {scheme.name} rounds to nearest. Leave the algorithm out.")
    return scheme


def quantizes_activations(recipe: Recipe) -> bool:
    """Returns whether a recipe quantizes activations, for which a static-graph model needs calibration data."""
    scheme = weight_scheme(recipe)
    return scheme is not None and scheme.activations == "int8"


def scales_as_it_runs(recipe: Recipe) -> bool:
    """Returns whether a convolutional network would run on our kernels, whose activations need no ranges."""
    return quantizes_activations(recipe) and not recipe.static_activations and has_native_kernels()


def require_data(recipe: Recipe, has_built_in_data: bool) -> None:
    """Refuses a recipe that lacks the data that it needs. `has_built_in_data` says that the host has built-in data.

    Built-in data can calibrate a model, but cannot show that `max_drop` is met.
    """
    if recipe.calib is None and quantizes_activations(recipe) and not has_built_in_data:
        asked = require_static_scheme(recipe).name + " with static activations" * recipe.static_activations
        raise QuantizationError(
            f"{asked} needs calibration data for a static model. Give calib: "
            "a folder of images, a PDF, a list file or an .npz file. Or use the scheme w8a16, which needs none."
        )
    if recipe.calib is None and recipe.eval is None and recipe.max_drop is not None:
        raise QuantizationError("max_drop needs your data to measure the loss on. Give eval or calib too.")


class StaticBackend(Backend[GraphSample]):
    """The backend of a static-graph model whose data is arrays.

    A host that knows the model's preprocessing overrides `reader` and `open_runner`.
    """

    is_stage = False
    has_typical_data = True  # a host clears it if its built-in data is unlike the model's real inputs

    def __init__(self, files: GraphFiles, recipe: Recipe, scratch: Path) -> None:
        self.files = prefer_onnx(files) if quantizes_activations(recipe) and explain_missing_converter() else files
        self.recipe = recipe
        self.graph = FloatGraph(self.files, scratch)

    def source_files(self) -> Iterable[Path]:
        return [self.files.program]

    def owns_its_folder(self) -> bool:
        return not self.files.is_loose

    def files_left_out(self) -> list[str]:
        files = self.files
        if files.is_loose:
            return []
        own = files.folder.glob(f"{glob.escape(files.program.stem)}.*")
        return names_left_out(files.folder, [files.program, *own, *files.weights, *files.companions.values()])

    def output_names(self) -> Iterable[str]:
        return [name.partition("/")[0] for name in self.files.companions]

    def has_built_in_data(self) -> bool:
        """Returns whether the host has built-in calibration data for this model."""
        return False

    def plan(self) -> None:
        require_static_scheme(self.recipe)
        require_data(self.recipe, self.has_built_in_data())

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
        """Returns the object that turns samples into the graph's inputs, and its outputs into what is compared."""
        return GraphRunner()

    @cached_property
    def runner(self) -> GraphRunner:
        return self.open_runner()

    def solve(self, data: DataSplits[GraphSample], workspace: Workspace) -> StaticSolution:
        """Checks any conversion to ONNX against the source, and quantizes the graph."""
        if data.calibration and not self.is_stage:  # a pipeline has run its stages already
            self.runner.check_processing(data.calibration[0])
        is_rewritten = isinstance(self.engine, IntegerEngine)
        source = self._record_source_outputs(data) if is_rewritten or workspace.job.verify else None
        if source and is_rewritten:
            self.graph.check_network(source)
        quantizer = self.quantizer(data.calibration)
        if not quantizer.layers:
            reason = next(iter(quantizer.float_layers.values()), "it has no convolution, matmul or embedding weight")
            cause = f"{self.files.program} has nothing to quantize ({reason})"
            raise UnsupportedGraphError(cause, "Check the model and the patterns.")
        record = BaseManifest(
            recipe=self.recorded_recipe(),
            notes=data.notes,
            source={"name": str(self.files.program), "fingerprint": self.fingerprint()},
            calibration=describe_calibration(data.calibration),
            versions=installed_versions(),
        )
        return StaticSolution(
            quantizer, self.runner, record, self.files.companions, self.is_stage, source, self.graph.scratch
        )

    @property
    def engine(self) -> Engine:
        """Returns the stock engine that runs the result."""
        return ONNX_RUNTIME if quantizes_activations(self.recipe) else self.graph.engine

    def _record_source_outputs(self, data: DataSplits[GraphSample]) -> SourceOutputs | None:
        """Runs the float model on one sample, to check rewritten graphs against. Returns None without a sample."""
        samples = data.calibration or data.evaluation or GraphReader(self.recipe, self.graph.inputs).noise()
        if not samples:
            return None
        feed = samples[0].load() if samples[0].is_noise else self.runner.calibration_feed(samples[0])
        return SourceOutputs(self.graph, feed)

    def metadata(self) -> dict[str, str]:
        """Returns the metadata that a result in ONNX gets, besides the metadata of its source."""
        return {}

    def quantizer(self, samples: Sequence[GraphSample]) -> GraphQuantizer:
        """Quantizes the graph: in ONNX if the engine has integer kernels, and else a Paddle program's weights alone."""
        bits = require_static_scheme(self.recipe).weights.bits
        if not isinstance(self.engine, IntegerEngine):
            return ProgramWeightQuantizer(self.graph, self.recipe, WeightOptions(bits))
        network = self.graph.network
        network.metadata = self.metadata() | network.metadata
        # These need the extra `onnx`, which `network` has just checked for.
        from ...calibration.static.calibrate import measure_shapes
        from .integers import IntegerQuantizer
        from .native import NativeQuantizer, suits_our_kernels

        feeds = [
            partial(self.runner.calibration_feed, sample) for sample in samples if quantizes_activations(self.recipe)
        ]
        shapes = measure_shapes(network, feeds[0]()) if feeds else {}
        arguments = (network, shapes, self.recipe, bits, feeds, self.is_stage)
        mismatch = None
        if feeds and scales_as_it_runs(self.recipe) and suits_our_kernels(network, shapes):
            native = NativeQuantizer(*arguments)
            mismatch = native.find_mismatch(feeds[0]())
            if mismatch is None:
                native.notes += [] if self.is_stage else [_NEEDS_US]
                return native
        if not self.has_typical_data:
            raise UnsupportedGraphError("its activations need ranges from your own pages", "Give calib.")
        quantizer = IntegerQuantizer(*arguments)
        if mismatch:
            quantizer.notes.append(f"It runs on ONNX Runtime, since our kernels compute it wrongly: {mismatch}.")
        return quantizer

    def recorded_recipe(self) -> dict[str, Any]:
        """Returns the recipe as the manifest records it. A weight-only graph is always rounded to nearest."""
        record = recipe_record(self.recipe)
        return record if quantizes_activations(self.recipe) else record | {"algorithm": "rtn"}

    def reload(self, folder: Path) -> "StaticResult":
        files = find_graph(folder)
        assert files
        return StaticResult(files, self)

    def reference(self, samples: Sequence[GraphSample], scratch: Path | None) -> Reference[GraphSample]:
        runtime = FastestGraph(self.graph.runnable, self.graph.allows_onednn)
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
        return [digest_graph_files(self.files), scales_as_it_runs(self.recipe)]


def _describe_result(files: GraphFiles, float_bytes: int | None = None) -> Report:
    """Returns the part of the report that a result's files give."""
    manifest = read_graph_manifest(files)
    activations = _ACTIVATIONS | ({"dynamic": "dynamic int8"} if manifest.native else {})
    kinds = {
        name: f"int{layer.bits} weights, {activations[layer.activations]} activations"
        for name, layer in manifest.layers.items()
    }
    bits = {name: layer.bits for name, layer in manifest.layers.items()}
    report = report_from_manifest(manifest, Size.from_bytes(files.weight_bytes, float_bytes), kinds, bits)
    report.engine = manifest.engine
    return report


def _describe_runtime(engine: Engine) -> Runtime | None:
    if engine is not NATIVE:
        return None
    return Runtime(kernels=plugins.describe_kernels(), path="fused", reason=_NATIVE_REASON)


def _choose_feeds(runner: GraphRunner, samples: Sequence[GraphSample]) -> list[Feed]:
    """Returns the inputs to time a graph on: fewer, if they are large."""
    values_per_sample = sum(array.size for array in runner.feed(samples[0]))
    count = min(_TIMED_SAMPLES, max(1, _TIMED_VALUES // max(1, values_per_sample)))
    return [runner.feed(sample) for sample in samples[:count]]


def _describe_speed(rate: Estimate, feeds: Sequence[Feed]) -> Speed:
    speed = Speed.of_samples(thread_count(), rate)
    speed.sample_shape = list(max(feeds[0], key=lambda array: array.size).shape)
    return speed


class StaticResult(ReloadedModel[GraphSample]):
    """A quantized static-graph model, reloaded in its stock engine to be evaluated."""

    def __init__(self, files: GraphFiles, backend: StaticBackend) -> None:
        self.files = files
        self._engine = engine_for(files)
        self._stock_engine = stock_engine(files)
        self._source = backend.graph
        self._runner = backend.runner
        self._rounds = QUICK_ROUNDS if backend.is_stage else THOROUGH_ROUNDS

    def facts(self) -> Report:
        return _describe_result(self.files, self._source.files.weight_bytes)

    def load(self) -> Runtime | None:
        verify_graph(self.files)
        self._runner.check_opens(self.files)
        self._engine.load(self.files)  # the fastest settings are chosen only once there is an input
        self._runtime = FastestGraph(self.files, self._source.allows_onednn)
        return _describe_runtime(self._engine)

    def answer(self, sample: GraphSample) -> Answer:
        return self._runner.answer(self._runtime, sample)

    def time(self, samples: Sequence[GraphSample]) -> Timing:
        """Times the result against the float model on the same engine, and on the source's engine if that differs."""
        del self._runtime
        feeds = _choose_feeds(self._runner, samples)
        source = self._source
        graphs = self._load_baselines(self._stock_engine, feeds[0])
        _, graphs[_RESULT] = self._engine.load_fastest(self.files, feeds[0], source.allows_onednn)
        baselines = samples_per_second(graphs, feeds, self._rounds)
        del graphs
        if source.engine is not self._stock_engine:
            baselines |= samples_per_second(self._load_baselines(source.engine, feeds[0]), feeds, self._rounds)
        rate = baselines.pop(_RESULT)
        baseline = next(iter(baselines))
        speed = _describe_speed(rate, feeds).compare_with(baseline, _describe_speed(baselines[baseline], feeds))
        speed.baselines = {title: each.value for title, each in baselines.items()}
        notes = self._speed_notes(speed, rate.value)
        notes += self._engine.check_default_settings(self.files, source.runnable, feeds[0])
        return Timing(speed, notes)

    def _load_baselines(self, engine: Engine, feed: Feed) -> dict[str, LoadedGraph]:
        """Returns the float graphs to time on an engine, by their titles."""
        source = self._source
        graphs = {}
        if engine is source.engine:
            title, graph = engine.load_fastest(source.runnable, feed, source.allows_onednn)
            graphs[title] = graph
        if isinstance(engine, IntegerEngine):
            graphs = graphs or {f"{engine.title} float32": engine.load_model(source.converted)}
        if isinstance(engine, IntegerEngine) and self._engine is not NATIVE:
            graphs[f"{engine.title} {_SIMPLIFIED}"] = engine.load_model(source.network.model())
        return graphs

    def _speed_notes(self, speed: Speed, rate: float) -> list[str]:
        if all(layer.activations == "float" for layer in read_graph_manifest(self.files).layers.values()):
            return [
                "Weight-only storage makes the file smaller, and the model no faster: it still computes in float32."
            ]
        if slow := describe_slowdown(speed, f"{self._stock_engine.title} float32"):
            return [slow]
        if rate < SPEEDUP_THRESHOLD * speed.baselines.get(f"{self._stock_engine.title} {_SIMPLIFIED}", 0):
            return ["int8 itself makes the model no faster on this machine: the gain comes from simplifying the graph."]
        return []


class StaticModel(StoredModel):
    """A static-graph model on disk, float or quantized."""

    def __init__(self, files: GraphFiles) -> None:
        self.files = files
        self.name = str(files.folder)

    def open(self, recipe: Recipe, scratch: Path) -> StaticBackend:
        return StaticBackend(self.files, recipe, scratch)

    def manifest_path(self) -> Path:
        return manifest_path(self.files)

    def inspect(self) -> Report:
        verify_graph(self.files)
        report = _describe_result(self.files)
        report.runtime = _describe_runtime(engine_for(self.files))
        report.format_version = read_graph_manifest(self.files).format_version
        return report

    def open_timing(self, recipe: Recipe) -> tuple[GraphReader, GraphRunner]:
        """Returns what makes a quantized model's inputs from the recipe's data."""
        if has_images(recipe):
            raise QuantizationError(f"{self.name} has no inference.yml that says how to preprocess images.")
        return GraphReader(recipe, read_inputs(self.files)), GraphRunner()

    def time_alone(self, recipe: Recipe) -> Speed:
        reader, runner = self.open_timing(recipe)
        feeds = _choose_feeds(runner, choose_data(reader, verify=True, calibrate=False).evaluation)
        graphs = {_RESULT: FastestGraph(self.files, allows_onednn=True)}
        return _describe_speed(samples_per_second(graphs, feeds, THOROUGH_ROUNDS)[_RESULT], feeds)
