"""Exports a quantized model, in memory or in a folder, to another format."""

import logging
import os
from collections import Counter
from pathlib import Path
from typing import Any

import paddle
import pydantic
from paddle.nn import Layer

from .. import plugins
from ..errors import QuantizationError
from ..evaluation.report import ExportReport, LayerReport, Size
from ..nn.copying import copy_model
from ..nn.layers import QuantizedLayer
from ..nn.state import find_state, is_being_prepared
from ..plugin_api import Export, Location, ModelView
from ..recipe import Recipe, describe_invalid, make_recipe
from ..result_files import redact_data_paths
from ..runtime.devices import default_device
from ..runtime.staging import Staging
from ..runtime.threads import compute_context
from .data import Purpose, read_samples
from .dynamic.adapter import get_adapter
from .dynamic.backend import PluginCheckpoint
from .dynamic.source import Checkpoint
from .dynamic.text_runner import TextRunner
from .dynamic.view import make_model_view
from .lookup import find_checkpoint

_log = logging.getLogger(__name__)
_CHECKED_SAMPLES = 32
_CHECKED_TOKENS = 128  # in each sample
_BATCH_SIZE = 4


def export(
    model: Layer | str | os.PathLike,
    work_dir: str | os.PathLike,
    format: str = "paddle",
    input_spec: Any = None,
    *,
    examples: Any = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Writes a quantized model in another format. Returns how the export compares with the model.

    Args:
        model: A quantized model, or its folder.
        work_dir: The folder to write.
        format: "paddle", "paddle-int8", "onnx", "gguf", "compressed-tensors", "awq", "paddlenlp", or a plugin's.
        input_spec: For a graph, an `InputSpec` or a tensor for each input. A PaddleNLP encoder needs none, nor does
            a model with `examples`.
        examples: Batches to check the export on. By default, it is checked on built-in text or on noise.
        overwrite: Replaces an earlier output in `work_dir`.
    """
    if not isinstance(model, Layer | str | os.PathLike):
        raise QuantizationError(f"Expected a quantized layer or folder, not a {type(model).__name__}.")
    source = _to_cpu_float32(model) if isinstance(model, Layer) else Location(os.fspath(model))
    with compute_context():
        report = export_to_folder(source, Path(work_dir), overwrite, format, input_spec, examples)
    for warning in report.warnings:
        _log.warning(warning)
    return report.as_json()


def _quantized_layers(model: Layer) -> list[QuantizedLayer]:
    return [layer for layer in model.sublayers(include_self=True) if isinstance(layer, QuantizedLayer)]


def _to_cpu_float32(model: Layer) -> Layer:
    """Returns the model if it is on the CPU in float32, and else a copy that is."""
    layers = _quantized_layers(model)
    is_moved = any(layer.is_accelerated for layer in layers)
    is_cast = any(layer.float_type != "float32" for layer in layers)
    floats = [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
    is_plain = all(tensor.place.is_cpu_place() and tensor.dtype == paddle.float32 for tensor in floats)
    if is_plain and not (is_moved or is_cast):
        return model
    return copy_model(model).to("cpu").float()


def export_to_folder(
    source: Layer | Location,
    work_dir: Path,
    overwrite: bool,
    format: str,
    input_spec: Any = None,
    examples: Any = None,
    recipe: Recipe | None = None,
) -> ExportReport:
    """Runs an exporter in a hidden folder, and moves its files into `work_dir` once it has succeeded.

    If `source` is a folder and there are no `examples`, `recipe` names the text to check the export on.
    """
    staging = Staging(work_dir, overwrite)
    exporter = plugins.lookup("exporters", format)
    staging.check()
    with default_device("cpu"):
        model: Layer = source
        if isinstance(source, Location):
            refusal = " already. For ONNX with integer kernels, quantize its source to w8a8."
            checkpoint = find_checkpoint(source, refusal)
            staging.refuse_source(checkpoint.weights)
            model = checkpoint.load()
            if isinstance(checkpoint, PluginCheckpoint) and recipe and recipe.eval:
                examples = checkpoint.read_batches(recipe.eval)
            elif examples is None:
                examples = _read_text_batches(model, checkpoint, recipe or Recipe())
        if is_being_prepared(model):
            raise QuantizationError("The model is still being calibrated or trained. Call convert(model) first.")
        view = make_model_view(model)
        exporter.check(model, view.layers)
        if any(layer.spec.rotated for layer in _quantized_layers(model)):
            raise QuantizationError(
                f"The model's weights are rotated, and the format {format} cannot rotate their inputs. "
                "Quantize it again without --rotate."
            )

        state = find_state(model)
        companions = {name: path for name, path in state.companions.items() if path.exists()} if state else {}
        with staging.publishing() as folder:
            findings = exporter.write(Export(model, folder, companions, input_spec, examples, view))
            report = _make_report(findings, view, format)
    report.work_dir = str(staging.target)
    return report


def default_export_folder(result: Path, format: str) -> Path:
    """Returns the folder for the export of a quantized folder, beside that."""
    return Path(f"{os.path.normpath(result if result.name not in ('', '..') else result.resolve())}-{format}")


def _make_report(findings: dict[str, Any], view: ModelView, format: str) -> ExportReport:
    """Completes the report fields that an exporter has returned (`findings`) with facts about the model."""
    layers = {name: layer for name, layer in view.layers.items() if name not in findings.get("float_layers", ())}
    facts: dict[str, Any] = {
        "format": format,
        "source": None,
        "recipe": redact_data_paths(view.recipe),
        "calibration": None,
        "layers": Counter(f"int{layer.format.bits}" for layer in layers.values()),
        "per_layer": {name: LayerReport(bits=layer.format.bits, error=None) for name, layer in layers.items()},
        "float_layers": {},
        "size": Size(bytes=findings.get("bytes", 0)),
        "notes": [],
        "warnings": [],
    }
    try:
        report = ExportReport.model_validate(facts | findings)
    except pydantic.ValidationError as error:
        raise QuantizationError(describe_invalid(error, f"report of the exporter {format}")) from None
    report.notes = report.warnings + [note for note in report.notes if note not in report.warnings]
    report.speedup = report.speed.speedup if report.speed else report.speedup
    return report


def _read_text_batches(model: Layer, checkpoint: Checkpoint, recipe: Recipe) -> list[dict[str, Any]] | None:
    """Returns padded batches of the evaluation text, or None unless this is a text model and there is such text."""
    runner = get_adapter(model).runner()
    reader = runner.reader(make_recipe(recipe, eval_seqlen=_CHECKED_TOKENS), checkpoint.tokenizer())
    if not isinstance(runner, TextRunner) or reader.data(Purpose.EVALUATION) is None:
        return None
    samples = read_samples(reader, Purpose.EVALUATION, None)[:_CHECKED_SAMPLES]
    return [runner.padded(samples[start : start + _BATCH_SIZE]) for start in range(0, len(samples), _BATCH_SIZE)]
