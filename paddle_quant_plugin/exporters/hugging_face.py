"""The formats compressed-tensors and awq: a Hugging Face folder, which is read back before it counts as done."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from ..checkpoints.encoding import Tensors
from ..checkpoints.foreign import awq, compressed_tensors
from ..datasets.samples import TokenSample
from ..errors import QuantizationError
from ..exporter import Export
from ..nn.surgery import join_path, sublayer
from ..runtime.documents import write_json
from ..workflows.dynamic.checkpoint import find_checkpoint
from ..workflows.dynamic.view import view_of
from ..workflows.hosts import Location, adapter_of
from .check import Difference
from .decoder import EMBEDDING, HEAD, Decoder, take_apart
from .engines import engine_warnings
from .folders import copy_companions, write_tensors

FAMILIES = ("llama", "qwen2", "qwen3", "ernie4_5", "mistral", "gemma")
_NOISE_TOKENS = 32


def write_compressed_tensors(job: Export) -> dict[str, Any]:
    return _write(job, compressed_tensors, dtype="float32")


def write_awq(job: Export) -> dict[str, Any]:
    return _write(job, awq, dtype="float16")


def _their_name(name: str) -> str:
    return name if name.startswith(HEAD) else f"model.{name}"


def _write(job: Export, format: ModuleType, dtype: str) -> dict[str, Any]:
    decoder = take_apart(job.quantized, format.METHOD, FAMILIES)
    if job.quantized.kv_cache:
        raise QuantizationError(f"{format.METHOD} cannot hold an int8 KV cache. Quantize again without +kvint8.")
    _zero_padding_row(job, decoder)
    layers = {_their_name(name): layer for name, layer in decoder.layers.items()}
    in_float = map(_their_name, dict.fromkeys([*decoder.float_matrices, HEAD]))
    config = {
        **job.quantized.config,
        "tie_word_embeddings": HEAD not in decoder.float_matrices,
        "torch_dtype": dtype,
        "quantization_config": format.settings(layers, in_float),
    }
    size = write_tensors(job.folder, _tensors(decoder, format), framework="pt")
    write_json(job.folder / "config.json", config)
    copy_companions(job)

    notes = ["The embedding and the output head are stored in float, as this format's engines expect."]
    if any(layer.activations == "int8" for layer in decoder.layers.values()):
        notes.append(
            "Other engines scale activations by the token, not by 64 values, and lose more. Evaluate it there."
        )
    check = _read_back(job, decoder, format.METHOD)
    warnings = engine_warnings(decoder, format.METHOD)
    return {"bytes": size, "check": check, "notes": notes + warnings, "warnings": warnings}


def _zero_padding_row(job: Export, decoder: Decoder) -> None:
    """Paddle looks up zeros for an embedding's padding id, and other engines the stored row."""
    padding_id = sublayer(job.model, join_path(job.quantized.base_path, EMBEDDING))._padding_idx
    table = decoder.others[f"{EMBEDDING}.weight"]
    if padding_id is None or not table[padding_id].any():
        return
    decoder.float_matrices.setdefault(HEAD, table.T)  # a tied head does read that row
    table = table.copy()
    table[padding_id] = 0
    decoder.others[f"{EMBEDDING}.weight"] = table


def _tensors(decoder: Decoder, format: ModuleType) -> Iterator[Tensors]:
    for name, values in decoder.others.items():
        yield {_their_name(name): values}
    for name, matrix in decoder.float_matrices.items():
        yield {f"{_their_name(name)}.weight": matrix.T}
    for name, layer in decoder.layers.items():
        yield {f"{_their_name(name)}.{suffix}": values for suffix, values in format.write(layer).items()}


def _sample(job: Export) -> TokenSample:
    if job.examples:
        ids = np.asarray(job.examples[0]["input_ids"][0])
    else:
        ids = np.random.default_rng(0).integers(job.quantized.config["vocab_size"], size=_NOISE_TOKENS)
    return TokenSample(ids, np.zeros_like(ids))


def _read_back(job: Export, decoder: Decoder, format: str) -> dict[str, Any]:
    reloaded = find_checkpoint(Location(str(job.folder))).load()
    layers = take_apart(view_of(reloaded), format, FAMILIES).layers
    has_same_integers = all(
        np.array_equal(layer.weight.codes, layers[name].weight.codes) for name, layer in decoder.layers.items()
    )
    (expected,) = adapter_of(job.model).runner().run([_sample(job)])
    (actual,) = adapter_of(reloaded).runner().run([_sample(job)])
    difference = Difference()
    difference.add(expected, actual)
    # The format does not say how a weight-only layer runs, so the reloaded one may round its activations.
    if not has_same_integers or difference.is_too_large(has_roundings=True):
        raise QuantizationError(
            f"The export reads back {difference.error:.0%} away from the model, so it was not written. "
            "Please report its config."
        )
    return {"same_integers": True, "relative_error": difference.error}
