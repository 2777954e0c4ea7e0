"""A quantized static model, reloaded in its stock engine to be proved."""

from collections.abc import Sequence

from ...engines.engine import FastestGraph, engine_for
from ...evaluation.report import Report, Size, Speed
from ...evaluation.speed import NO_FASTER, SEVERAL, Rounds, samples_per_second, slowness
from ...evaluation.tasks import Answer
from ...graphs.files import GraphFiles
from ...graphs.integrity import manifest_of, verify_graph
from ...graphs.sessions import LoadedGraph
from ...kernels.threads import thread_count
from ..backend import ReloadedModel, Timing, facts_of
from .graph import FloatGraph, simplified_title
from .runner import GraphRunner
from .samples import GraphSample

_TIMED_SAMPLES = 8
_TIMED_VALUES = 1_000_000
_ACTIVATIONS = {"float": "float", "static": "uint8", "dynamic": "dynamic uint8"}
_RESULT = "the result"


def static_facts(files: GraphFiles, float_bytes: int | None = None) -> Report:
    manifest = manifest_of(files)
    kinds = {
        name: f"int{layer.bits} weights, {_ACTIVATIONS[layer.activations]} activations"
        for name, layer in manifest.layers.items()
    }
    bits = {name: layer.bits for name, layer in manifest.layers.items()}
    report = facts_of(manifest, Size.of(files.weight_bytes, float_bytes), kinds, bits)
    report.engine = manifest.engine
    return report


class StaticResult(ReloadedModel[GraphSample]):
    _runtime: LoadedGraph

    def __init__(self, files: GraphFiles, source: FloatGraph, runner: GraphRunner, rounds: Rounds = SEVERAL) -> None:
        self._rounds = rounds
        self.files = files
        self._engine = engine_for(files)
        self._source = source
        self._runner = runner

    def facts(self) -> Report:
        return static_facts(self.files, self._source.files.weight_bytes)

    def load(self) -> None:
        verify_graph(self.files)
        self._runner.check_opens(self.files)
        self._engine.load(self.files)  # the fastest settings are chosen only once there is an input
        self._runtime = FastestGraph(self.files, self._source.allows_onednn)

    def answer(self, sample: GraphSample) -> Answer:
        return self._runner.answer(self._runtime, sample)

    def time(self, samples: Sequence[GraphSample]) -> Timing:
        """`speedup` is over float on the result's own engine."""
        del self._runtime
        values_per_sample = sum(array.size for array in self._runner.feed(samples[0]))
        count = min(_TIMED_SAMPLES, max(1, _TIMED_VALUES // max(1, values_per_sample)))
        feeds = [self._runner.feed(sample) for sample in samples[:count]]
        source = self._source
        graphs = source.baselines(self._engine, feeds[0])
        _, graphs[_RESULT] = self._engine.load_fastest(self.files, feeds[0], source.allows_onednn)
        baselines = samples_per_second(graphs, feeds, self._rounds)
        del graphs
        if source.engine is not self._engine:
            baselines |= samples_per_second(source.baselines(source.engine, feeds[0]), feeds, self._rounds)
        rate = baselines.pop(_RESULT)
        baseline = next(iter(baselines))
        speed = Speed.of_samples(thread_count(), baseline, rate, baselines[baseline])
        speed.sample_shape = list(max(feeds[0], key=lambda array: array.size).shape)
        speed.baselines = baselines
        notes = self._speed_notes(speed, rate)
        notes += self._engine.check_default_settings(self.files, source.runnable, feeds[0])
        return Timing(speed, notes)

    def _speed_notes(self, speed: Speed, rate: float) -> list[str]:
        if all(layer.activations == "float" for layer in manifest_of(self.files).layers.values()):
            return [
                "Weight-only storage makes the file smaller, and the model no faster: it still computes in float32."
            ]
        if slow := slowness(speed.speedup, f"{self._engine.title} float32"):
            return [slow]
        if rate < NO_FASTER * speed.baselines[simplified_title(self._engine)]:
            return ["int8 itself makes the model no faster on this machine: the gain comes from simplifying the graph."]
        return []
