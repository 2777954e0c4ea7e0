"""A solved static model: tried with ever more layers promoted, and then written."""

import functools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from ...engines.engine import engine_for, load_graph
from ...evaluation.fidelity import Reference
from ...evaluation.tasks import FAR_FROM_FLOAT, Answer
from ...graphs.files import NotConvertible
from ...manifest import BaseManifest, GraphManifest
from ...runtime.model_folders import copy_files
from ..backend import Promotable
from .quantizer import GraphQuantizer, Ranking
from .runner import Judge
from .samples import GraphSample
from .trials import Trials

_STAGE_TOLERANCE = 2.0  # the errors of a pipeline's stages compound


class StaticSolution(Promotable[GraphSample]):
    """`record` says how it was made. At least one layer always stays quantized."""

    def __init__(
        self,
        quantizer: GraphQuantizer,
        judge: Judge,
        record: BaseManifest,
        companions: Mapping[str, Path],
        is_stage: bool,
        trials: Trials | None,
    ) -> None:
        self._quantizer = quantizer
        self._judge = judge
        self._record = record
        self._companions = companions
        self._trials = trials
        self._promoted: list[str] = []
        self.tries_none_first = is_stage  # a pipeline has many models to rank
        self.tolerance = _STAGE_TOLERANCE if is_stage else FAR_FROM_FLOAT

    @functools.cached_property
    def _ranking(self) -> Ranking:
        return self._quantizer.ranking()

    @functools.cached_property
    def counts(self) -> range:  # type: ignore[override]
        return range(self._ranking.harmful, len(self._ranking.layers))

    def promote(self, count: int) -> list[str]:
        self._promoted = self._ranking.layers[:count] if count else []
        return self._promoted

    def _quantized(self) -> list[str]:
        return [name for name in self._quantizer.layers if name not in self._promoted]

    def trial(self) -> Callable[[GraphSample], Answer]:
        return partial(self._judge.answer, self._quantizer.runtime(self._quantized()))

    def reference(self, samples: Sequence[GraphSample]) -> Reference[GraphSample]:
        """The graph with every layer promoted runs on the trials' own engine."""
        return self._judge.reference(samples, partial(self._quantizer.runtime, ()))

    def write(self, folder: Path) -> None:
        quantizer = self._quantizer
        files = quantizer.write(folder, self._quantized())
        fault = self._trials and self._trials.fault_of(load_graph(files), quantizer.selects, is_rounded=True)
        if fault:
            raise NotConvertible(f"{self._record.source['name']} is quantized wrongly: {fault}", "Try another scheme.")
        copy_files(self._companions, folder)

        manifest = GraphManifest(
            **self._record.model_dump(),
            engine=engine_for(files).name,
            layers=quantizer.layers,
            fingerprint=files.fingerprint(),
        )
        manifest.float_layers = dict(quantizer.float_layers)
        manifest.errors = {name: float(f"{quantizer.errors[name]:.4g}") for name in self._quantized()}
        manifest.notes += quantizer.notes
        for name in self._promoted:
            if wider := quantizer.promoted_form(name):
                manifest.layers[name] = wider
            else:
                del manifest.layers[name]
                manifest.float_layers[name] = "quantizing it moves the output too far"
        manifest.write(folder)
