"""Quantizes into a model, with no folder: `quantize` and `from_pretrained(quantize=...)`."""

import copy
import logging
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import paddle

from ..checkpoints.assemble import assemble
from ..checkpoints.folder import adopt
from ..checkpoints.locate import ModelFiles
from ..checkpoints.source import Source, float32_model, live_source, open_source
from ..checkpoints.tokenizer import Tokenizer, fetch_built_in, load_tokenizer
from ..nn.family import is_paddlenlp
from ..nn.tensors import move
from ..recipe import Recipe, has_budget, needs_calibration, recipe_of_call
from .devices import built_for_caller
from .job import Job, without_data
from .parts import Parts
from .plan import warn_of_float_layers
from .ranks import Ranks
from .resources import computing

_log = logging.getLogger(__name__)


def _run(
    source: Source, recipe: Recipe, tokenizer: Tokenizer | None, fresh_model: Callable[[], paddle.nn.Layer]
) -> paddle.nn.Layer:
    with computing(), tempfile.TemporaryDirectory() as scratch:
        job = Job(source, recipe, tokenizer)
        # A budget keeps a float copy of each layer, so its parts go to disk.
        parts = Parts(Path(scratch, "parts") if has_budget(recipe) else None)
        attempt, _ = job.run(parts, fresh_model, Ranks())
        model = assemble(source.model, attempt.manifest, attempt.tensors)
    for note in attempt.manifest.notes:
        _log.warning(note)
    warn_of_float_layers(attempt.manifest)
    if is_paddlenlp(model):
        adopt(model, attempt.manifest, source.files.companions if source.files else {})
    return model


def quantize(
    layer: paddle.nn.Layer,
    scheme: str | Mapping[str, Any] | Recipe = "w8a8",
    calib: Any = None,
    *,
    tokenizer: Any = None,
    inplace: bool = False,
    **options: Any,
) -> paddle.nn.Layer:
    """Returns `layer` with integer weights, in eval mode. The original stays as it is unless `inplace` is set.

    `scheme` is a name, a dict or a `Recipe`, and `options` are further recipe fields. `calib` is an iterable of the
    layer's input batches. A PaddleNLP model also takes texts or a path, given its `tokenizer`.
    """
    recipe = without_data(recipe_of_call(scheme, calib, options))
    model = float32_model(layer, inplace)
    model.eval()
    move(model, "cpu")
    reader = None if tokenizer is None else Tokenizer(host=tokenizer)
    return built_for_caller(lambda: _run(live_source(model), recipe, reader, lambda: copy.deepcopy(model)))


def quantize_on_load(files: ModelFiles, owner: type, recipe: Recipe, *args: Any, **overrides: Any) -> paddle.nn.Layer:
    recipe = without_data(recipe)
    with tempfile.TemporaryDirectory() as scratch:
        if files.built_in and needs_calibration(recipe):
            fetch_built_in(files, Path(scratch))
        tokenizer = load_tokenizer(files) if needs_calibration(recipe) else None
        return _run(
            open_source(files, owner, *args, **overrides),
            recipe,
            tokenizer,
            lambda: open_source(files, owner, *args, **overrides).model,
        )
