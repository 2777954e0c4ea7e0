"""What the formats paddle, paddle-int8 and onnx share: the checks of a graph, and the rest of its folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from ..engines.engine import ONNX_RUNTIME, stock_engine
from ..errors import QuantizationError
from ..evaluation.report import Speed
from ..evaluation.speed import QUICK_ROUNDS, describe_slowdown, samples_per_second
from ..graphs.files import GraphFiles
from ..graphs.sessions import Feed, LoadedGraph
from ..kernels.threads import thread_count
from ..manifest import GraphLayer, GraphManifest, installed_versions
from ..nn.layers import QuantizedLayer
from ..nn.state import find_state
from ..plugin_api import Export, LayerView
from ..runtime.model_folders import copy_files, read_json, write_json
from .check import Outputs, excessive_error, measure_embedder, measure_export
from .tracing import GraphModel

_TIMED_BATCHES = 2


def has_int8_activations(job: Export) -> bool:
    """Returns whether the model quantizes any activation to 8 bits, as our kernels may in a weight-only layer too."""
    view = job.quantized
    if view.kv_cache or any(layer.activations != "float" for layer in view.layers.values()):
        return True
    layers = job.model.sublayers(include_self=True)
    return any(isinstance(layer, QuantizedLayer) and layer.spec.activations != "int16" for layer in layers)


def require_same_outputs(expected: Outputs, exported: Outputs, has_int8_activations: bool) -> None:
    if len(exported[0]) != len(expected[0]):
        raise QuantizationError(
            f"The export has {len(exported[0])} outputs, not {len(expected[0])}. Return only tensors."
        )
    error = excessive_error(expected, exported, has_int8_activations)
    if error is not None:
        raise QuantizationError(
            f"The exported model is {error:.0%} away from the quantized one, so it was not written. "
            "Give real batches as examples=, and check that the forward pass does not branch on values in Python."
        )


def finish_folder(
    job: Export,
    graph: GraphModel,
    files: GraphFiles,
    expected: Outputs,
    exported: Outputs,
    float_layers: Mapping[str, str],
) -> dict[str, Any]:
    """Adds the tokenizer, the config and the manifest to the written `files`, and returns the report.

    `float_layers` gives the reason for each of the model's quantized layers that the export holds in float.
    """
    copy_files(job.companions, job.folder)
    _set_token_limit(job.folder)
    if job.quantized.config:
        write_json(job.folder / "config.json", dict(job.quantized.config))
    state = find_state(job.model)
    layers = job.quantized.layers
    engine = stock_engine(files)
    GraphManifest(
        engine=engine.name,
        recipe=dict(job.quantized.recipe),
        layers={
            name: _describe_layer(layer, engine is ONNX_RUNTIME)
            for name, layer in layers.items()
            if name not in float_layers
        },
        float_layers={**(state.manifest.float_layers if state else {}), **float_layers},
        versions=installed_versions(),
        fingerprint=files.fingerprint(),
    ).write(job.folder)
    return {
        "inputs": graph.input_names,
        "bytes": files.weight_bytes,
        "engine": engine.name,
        "fidelity": (measure_embedder if graph.is_embedder else measure_export)(expected, exported),
        "float_layers": dict(float_layers),
        "notes": [],
        "warnings": list(graph.warnings),
    }


def _describe_layer(layer: LayerView, has_integer_matmuls: bool) -> GraphLayer:
    described = GraphLayer(operator=layer.kind, bits=layer.format.bits)
    if layer.activations == "static":
        described.activations = "static"
    elif layer.activations == "int8" and has_integer_matmuls and layer.kind != "embedding":
        described.activations = "dynamic"
    return described


def _set_token_limit(folder: Path) -> None:
    """Gives tokenizer.json the embedder's own limit. It often has a lower one, which only its library overrides."""
    settings, tokenizer_file = folder / "sentence_bert_config.json", folder / "tokenizer.json"
    if settings.exists() and tokenizer_file.exists() and (limit := read_json(settings).get("max_seq_length")):
        tokenizer = Tokenizer.from_str(tokenizer_file.read_text("utf-8-sig"))
        tokenizer.enable_truncation(int(limit))
        tokenizer.no_padding()
        tokenizer.save(str(tokenizer_file))


def add_speed(
    report: dict[str, Any], export: LoadedGraph, in_float: LoadedGraph, baseline: str, feed: Feed, remedy: str = ""
) -> None:
    """Times an export against the same graph in float, whose title is `baseline`, and warns if it is no faster."""
    shape = list(max(feed, key=np.size).shape)
    batch_size = shape[0] if shape else 1
    rates = samples_per_second({"float": in_float, "export": export}, [feed] * _TIMED_BATCHES, QUICK_ROUNDS)
    speed, float_speed = (
        Speed.of_samples(thread_count(), rates[name].times(batch_size)) for name in ("export", "float")
    )
    speed.batch_size = batch_size
    speed.sample_shape = shape
    report["speed"] = speed.compare_with(baseline, float_speed)
    if slowdown := describe_slowdown(report["speed"], baseline):
        report["warnings"].append(slowdown + remedy)
