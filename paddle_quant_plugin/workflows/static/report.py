"""The facts about a quantized static model, and its proof against float."""

import logging
from collections import Counter
from functools import partial
from typing import Any

from ...checkpoints.manifest import GraphManifest, read_manifest
from ...errors import QuantizationError
from ...graphs.files import GraphFiles
from ...graphs.runtimes import runtime_of
from ...marks import MANIFEST_NAME
from ..progress import track
from . import fidelity, speed
from .attempts import RESCUE_PAST
from .data import Data
from .source import SIMPLIFIED, Source
from .speed import fastest
from .tasks import PredictorTask, Task, open_predictor

_log = logging.getLogger(__name__)
_TIMED_SAMPLES, _TIMED_VALUES, _FASTER = 8, 1_000_000, 1.05


def manifest_of(files: GraphFiles) -> GraphManifest:
    if not files.is_quantized:
        raise QuantizationError(f"{files.folder} has no {MANIFEST_NAME}. Give the work-dir of `quantize`.")
    return read_manifest(files.folder / MANIFEST_NAME, GraphManifest)


def facts(files: GraphFiles, manifest: GraphManifest, source: GraphFiles | None = None) -> dict[str, Any]:
    size: dict[str, float] = {"bytes": files.weight_bytes}
    if source:
        size |= {"float_bytes": source.weight_bytes, "ratio": files.weight_bytes / source.weight_bytes}
    kinds = (
        f"int{layer.bits} weights, {'uint8' if layer.activations == 'static' else 'float'} activations"
        for layer in manifest.layers.values()
    )
    return {
        "source": manifest.source.get("name"),
        "recipe": manifest.recipe,
        "calibration": manifest.calibration,
        "engine": manifest.engine,
        "layers": dict(Counter(kinds)),
        "per_layer": {
            name: {"bits": x.bits, "error": manifest.errors.get(name)} for name, x in manifest.layers.items()
        },
        "float_layers": manifest.float_layers,
        "size": size,
        "notes": manifest.notes + (["The result is no smaller than its source."] if size.get("ratio", 0) >= 1 else []),
    }


def _speed_notes(figures: dict[str, Any], weight_only: bool) -> list[str]:
    if weight_only:
        return ["Weight-only storage makes the file smaller, and the model no faster: it still computes in float32."]
    if figures["speedup"] < _FASTER:
        return ["The quantized model is no faster than ONNX Runtime float32 on this machine."]
    if figures["samples_per_second"] < _FASTER * figures["baselines"][SIMPLIFIED]:
        return ["int8 itself makes the model no faster on this machine: the gain comes from simplifying the graph."]
    return []


def prove(
    files: GraphFiles, source: Source, task: Task, data: Data, report: dict[str, Any], timed: bool = True
) -> None:
    """Reloads the files in their stock engine, and adds their figures to the report."""
    samples = data.evaluation
    exact = fastest(source.runnable, task.feed(samples[0]))
    if data.is_made_up:
        try:
            fidelity.squared_error(*[exact(task.feed(samples[0]))] * 2)
        except QuantizationError as error:
            _log.info("%s", error)
            runtime_of(files)
            report["notes"].append(
                "The result loads, but was not compared: the model takes no random input. Give --eval."
            )
            return
    if isinstance(task, PredictorTask):
        open_predictor(files, source.options)
    expected, actual = (partial(task.answer, runtime=each) for each in (exact, fastest(files, task.feed(samples[0]))))
    figures = fidelity.measure(samples, expected, actual, "Comparing with float")
    report["fidelity"] = {"data": data.judged_on, **figures}
    if fidelity.distance(figures) > RESCUE_PAST:
        advice = "noise says little, so check with --eval" if data.is_made_up else "set --max-drop, or use more bits"
        report["notes"].append(f"The result is far from float: {advice}.")
    for _ in track([None] * timed, "Timing"):
        count = max(1, _TIMED_VALUES // max(1, sum(each.size for each in task.feed(samples[0]))))
        feeds = [task.feed(each) for each in samples[: min(count, _TIMED_SAMPLES)]]
        report["speed"] = speed.compare(files, source.runnable, source.onnx_runtimes() if files.is_onnx else {}, feeds)
        report["notes"] += _speed_notes(report["speed"], not any("uint8" in kind for kind in report["layers"]))
