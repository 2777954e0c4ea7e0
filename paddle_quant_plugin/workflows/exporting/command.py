"""`export`, for a model in memory or a quantized folder."""

import copy
import os
from pathlib import Path
from typing import Any

import paddle

from ... import plugins
from ...checkpoints.staging import Staging
from ...errors import QuantizationError
from ...exporters import Export
from ...nn.tensors import move
from ...recipe import Recipe
from ..devices import placed
from ..resources import computing
from ..routing import Where

_CHECKED_SAMPLES = 32


def _opened(where: Where, staging: Staging, recipe: Recipe) -> tuple[paddle.nn.Layer, Any]:
    """The model, and batches of real text if it has a tokenizer."""
    if where.graph():
        raise QuantizationError(
            f"{where.model} is a static model already. For ONNX with integer kernels, quantize its source to w8a8."
        )
    from ...checkpoints.folder import load_quantized
    from ...checkpoints.tokenizer import load_tokenizer
    from .. import data

    files = where.files()
    staging.refuse_source(files.weights)
    model, tokenizer = load_quantized(files), load_tokenizer(files)
    if not (tokenizer or recipe.eval):
        return model, None
    samples = data.evaluation_samples(model, tokenizer, recipe)[:_CHECKED_SAMPLES]
    return model, [data.padded(model, samples[start : start + 4]) for start in range(0, len(samples), 4)]


def export_to_folder(
    model: paddle.nn.Layer | Where, staging: Staging, format: str, input_spec: Any, examples: Any, recipe: Recipe
) -> dict[str, Any]:
    exporter = plugins.lookup("exporters", format)
    staging.check(())
    if isinstance(model, Where):
        model, found = _opened(model, staging, recipe)
        examples = found if examples is None else examples
    if "_quantizing" in vars(model):
        raise QuantizationError("The model is still being calibrated or trained. Call convert(model) first.")
    origin = getattr(model, "_origin", None)
    companions = {name: path for name, path in (origin.companions if origin else {}).items() if path.exists()}
    with staging.opened():
        report = exporter.write(Export(model, staging.output, companions, input_spec, examples))
        staging.list_output()
        staging.check(os.listdir(staging.output))
        staging.publish()
    return {"format": format, **report, "work_dir": str(staging.target)}


def export(
    model: paddle.nn.Layer | str | os.PathLike,
    work_dir: str | os.PathLike,
    format: str = "paddle",
    input_spec: Any = None,
    *,
    examples: Any = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Writes a quantized model, or a quantized folder, in another format. Returns how the result compares with it.

    A graph needs `input_spec` or `examples`, except for a PaddleNLP encoder. `examples` are batches to check it on.
    """
    if not isinstance(model, paddle.nn.Layer | str | os.PathLike):
        raise QuantizationError(f"Expected a quantized layer or folder, not a {type(model).__name__}.")
    source = model if isinstance(model, paddle.nn.Layer) else Where(os.fspath(model))
    if isinstance(model, paddle.nn.Layer) and vars(model).get("is_accelerated"):
        source = copy.deepcopy(model)
        move(source, "cpu")
    with computing(), placed("cpu"):
        return export_to_folder(source, Staging(Path(work_dir), overwrite), format, input_spec, examples, Recipe())
