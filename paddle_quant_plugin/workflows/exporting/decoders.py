"""Exports a quantized language model for other engines, and reads the result back before it counts as done."""

import shutil
from typing import Any

import numpy as np
import paddle

from ...algorithms.error import relative_error
from ...checkpoints.folder import load_quantized
from ...checkpoints.foreign import fused_inference, reading, writing
from ...checkpoints.foreign.decoder import Decoder, take_apart
from ...checkpoints.locate import locate
from ...errors import QuantizationError
from ...exporters import Export
from ..reference import first_output
from .graphs import MOST_ERROR


def _finish(job: Export) -> dict[str, Any]:
    for name, path in job.companions.items():
        shutil.copyfile(path, job.folder / name)
    return {"bytes": sum(path.stat().st_size for path in job.folder.glob("*.safetensors"))}


def _compare(job: Export, decoder: Decoder, format: str) -> dict[str, Any]:
    reloaded = load_quantized(locate(job.folder))
    layers = take_apart(reloaded, format, writing.FAMILIES).layers
    ids = np.random.default_rng(0).integers(job.model.config.vocab_size, size=(1, 32))
    ids = paddle.to_tensor(job.examples[0]["input_ids"][:1] if job.examples else ids)
    expected, actual = (first_output(model, model(ids)) for model in (job.model, reloaded))
    error = relative_error(expected, actual, None)
    if not error <= MOST_ERROR or any(
        not np.array_equal(x.weight.codes, layers[name].weight.codes) for name, x in decoder.layers.items()
    ):
        raise QuantizationError(
            f"The export reads back {error:.0%} away from the model, so it was not written. Please report its config."
        )
    return {"same_integers": True, "relative_error": error}


def hugging_face(format: str, job: Export) -> dict[str, Any]:
    decoder = take_apart(job.model, format, writing.FAMILIES)
    if decoder.family.base._fusion.int8_cache:
        raise QuantizationError(f"{format} cannot hold an int8 KV cache. Quantize again without +kvint8.")
    writing.write_folder(decoder, reading.FORMATS[format], job.folder)
    notes = ["The embedding and the output head are stored in float, as this format's engines expect."]
    if any(layer.activations == "int8" for layer in decoder.layers.values()):
        notes.append(
            "Other engines scale activations by the token, not by 64 values, and lose more. Evaluate it there."
        )
    return _finish(job) | {"check": _compare(job, decoder, format), "notes": notes}


def paddlenlp(job: Export) -> dict[str, Any]:
    decoder = take_apart(job.model, "paddlenlp", fused_inference.FAMILIES)
    fused_inference.write_folder(decoder, job.folder)
    fused_inference.check_scales(decoder, job.folder)
    return _finish(job) | {"notes": ["PaddleNLP's loaders read its scales. Running it takes a GPU and paddlenlp_ops."]}
