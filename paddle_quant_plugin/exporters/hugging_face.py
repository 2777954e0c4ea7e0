"""Exports to compressed-tensors and awq. Each is a Hugging Face folder, which is verified by loading it again."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from ..checkpoints.encoding import Tensors
from ..checkpoints.foreign import awq, compressed_tensors
from ..checkpoints.foreign.common import ForeignLayer, middle_code
from ..datasets.samples import TokenSample
from ..errors import QuantizationError
from ..evaluation.report import Fidelity
from ..nn.surgery import join_path, sublayer
from ..plugin_api import Export, Location
from ..runtime.model_folders import copy_files, write_json
from ..workflows.dynamic.adapter import get_adapter
from ..workflows.dynamic.view import make_model_view
from ..workflows.lookup import find_checkpoint
from .check import excessive_error, measure_export
from .decoder import EMBEDDING, HEAD, DecoderWeights, split_decoder, write_tensors

_NOISE_TOKENS = 32

_LMDEPLOY_AWQ_GROUPS = (128,)
_LMDEPLOY_GROUPS = (128, 32)
_MARLIN_GROUPS = (32, 64, 128)  # of vLLM's weight-only kernel
_JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # vLLM makes one matrix of each


def write_compressed_tensors(job: Export) -> dict[str, Any]:
    return _write(job, compressed_tensors, dtype="float32")


def write_awq(job: Export) -> dict[str, Any]:
    return _write(job, awq, dtype="float16")


def _hugging_face_name(name: str) -> str:
    return name if name.startswith(HEAD) else f"model.{name}"


def _write(job: Export, format: ModuleType, dtype: str) -> dict[str, Any]:
    """Writes and verifies the folder, and returns the report. `format` is the module that encodes the layers."""
    decoder = split_decoder(job.quantized, format.METHOD)
    if job.quantized.kv_cache:
        raise QuantizationError(f"{format.METHOD} cannot hold an int8 KV cache. Quantize again without +kvint8.")
    _zero_padding_row(job, decoder)
    layers = {_hugging_face_name(name): layer for name, layer in decoder.layers.items()}
    in_float = map(_hugging_face_name, dict.fromkeys([*decoder.float_matrices, HEAD]))
    config = {
        **job.quantized.config,
        "tie_word_embeddings": HEAD not in decoder.float_matrices,
        "torch_dtype": dtype,
        "quantization_config": format.settings(layers, in_float),
    }
    size = write_tensors(job.folder, _tensors(decoder, format), framework="pt")
    write_json(job.folder / "config.json", config)
    copy_files(job.companions, job.folder)

    notes = ["The embedding and the output head are stored in float, as this format's engines expect."]
    if any(layer.activations == "int8" for layer in decoder.layers.values()):
        notes.append(
            "Other engines scale activations by the token, not by 64 values, and lose more. Evaluate it there."
        )
    fidelity = _read_back(job, decoder, format.METHOD)
    warnings = [*_lmdeploy_warnings(decoder, format.METHOD), *_vllm_warnings(decoder)]
    return {"bytes": size, "fidelity": fidelity, "notes": notes, "warnings": warnings}


def _zero_padding_row(job: Export, decoder: DecoderWeights) -> None:
    """Zeroes the embedding's row for the padding id. Paddle looks up zeros there, and other engines the stored row."""
    padding_id = sublayer(job.model, join_path(job.quantized.base_path, EMBEDDING))._padding_idx
    table = decoder.others[f"{EMBEDDING}.weight"]
    if padding_id is None or not table[padding_id].any():
        return
    decoder.float_matrices.setdefault(HEAD, table.T)  # a tied head does read that row
    table = table.copy()
    table[padding_id] = 0
    decoder.others[f"{EMBEDDING}.weight"] = table


def _tensors(decoder: DecoderWeights, format: ModuleType) -> Iterator[Tensors]:
    for name, values in decoder.others.items():
        yield {_hugging_face_name(name): values}
    for name, matrix in decoder.float_matrices.items():
        yield {f"{_hugging_face_name(name)}.weight": matrix.T}
    for name, layer in decoder.layers.items():
        yield {f"{_hugging_face_name(name)}.{suffix}": values for suffix, values in format.write(layer).items()}


def _signed_codes(layer: ForeignLayer) -> np.ndarray:
    """Returns a layer's integers. With int8 activations, 4-bit ones are stored in bytes, and read back as 8 bits."""
    return layer.weight.codes.astype(np.int16) - middle_code(layer.weight.format.bits)


def _read_back(job: Export, decoder: DecoderWeights, format: str) -> Fidelity:
    """Loads the export, and checks that its integers and its outputs match the quantized model."""
    if job.examples:
        ids = np.asarray(job.examples[0]["input_ids"][0])
    else:
        ids = np.random.default_rng(0).integers(job.quantized.config["vocab_size"], size=_NOISE_TOKENS)
    sample = TokenSample(ids, np.zeros_like(ids))
    reloaded = find_checkpoint(Location(str(job.folder))).load()
    layers = split_decoder(make_model_view(reloaded), format).layers
    has_same_integers = all(
        np.array_equal(_signed_codes(layer), _signed_codes(layers[name])) for name, layer in decoder.layers.items()
    )
    expected, actual = ([get_adapter(model).runner().run([sample])] for model in (job.model, reloaded))
    fidelity = measure_export(expected, actual)
    # The format does not say how a weight-only layer runs, so the reloaded layer may quantize its activations.
    if not has_same_integers or excessive_error(expected, actual, has_int8_activations=True) is not None:
        raise QuantizationError(
            f"The export reads back {fidelity.relative_error:.0%} away from the model, so it was not written. "
            "Please report its config."
        )
    return fidelity


def _lmdeploy_warnings(decoder: DecoderWeights, method: str) -> Iterator[str]:
    """Yields why lmdeploy will not load the export, if it will not, and the options that would fit it."""
    taken = _LMDEPLOY_AWQ_GROUPS if method == awq.METHOD else _LMDEPLOY_GROUPS
    formats = {layer.weight.format for layer in decoder.layers.values()}
    if len(formats) == 1 and all(format.bits == 4 and format.group_size in taken for format in formats):
        return
    widths = {len(layer.weight.codes) for layer in decoder.layers.values()}
    fitting = [size for size in taken if all(width % size == 0 for width in widths)]
    remedy = "This model's widths divide by no such size."
    if fitting:
        remedy = f"For it, quantize with --scheme w4a16 --group-size {fitting[0]}, and no budget."
    sizes = " or ".join(map(str, taken))
    yield f"lmdeploy will not load this: in {method} it takes only 4 bits in groups of {sizes}. {remedy}"


def _vllm_warnings(decoder: DecoderWeights) -> Iterator[str]:
    """Yields why vLLM will not load the export, if it will not, and the options that would fit it."""
    if split := _find_mixed_projections(decoder):
        yield (
            f"vLLM will not load this: it needs one format for {', '.join(split)}. "
            "Give them the same `bits`, and exclude all of them or none."
        )
    grouped = [layer for layer in decoder.layers.values() if len(layer.weight.grid.scales) > 1]
    if any(layer.activations != "float" for layer in grouped):
        yield (
            "vLLM will not load this: it has no int8 activations with weights in groups. "
            "For it, quantize with --group-size -1 and no `bits`, or with --scheme w8a16."
        )
    elif any(layer.activations != "float" and layer.weight.format.bits == 4 for layer in decoder.layers.values()):
        yield "vLLM will not load this: it has no int8 activations with 4-bit weights. For it, quantize without `bits`."
    elif any(layer.weight.format.group_size not in _MARLIN_GROUPS for layer in grouped):
        yield "vLLM will not load this: it takes groups of 32, 64 or 128. For it, quantize with such a --group-size."


def _find_mixed_projections(decoder: DecoderWeights) -> list[str] | None:
    """Returns the first projections that vLLM joins into one matrix, and that are stored in different formats."""
    schemes = {name: (layer.weight.format, layer.activations) for name, layer in decoder.layers.items()}
    names = [*decoder.layers, *(name for name in decoder.float_matrices if name != HEAD)]
    for name in names:
        parent, _, child = name.rpartition(".")
        for children in _JOINED:
            joined = [f"{parent}.{each}" for each in children]
            if child in children and len(set(map(schemes.get, joined))) > 1:
                return joined
    return None
