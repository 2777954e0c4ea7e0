"""Quantizes a model without writing a folder, for `quantize`, `from_pretrained(quantize=...)` and the start of QAT."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle.nn import Layer
from paddle.nn.utils.weight_norm_hook import WeightNorm, remove_weight_norm

from ...checkpoints.lazy_tensors import QuantizedState
from ...evaluation.report import Report, Size
from ...evaluation.tasks import Answer
from ...nn.state import get_state
from ...nn.tensors import move
from ...recipe import Recipe, make_recipe_from_arguments, needs_calibration
from ...runtime.staging import scratch_folder
from ...runtime.threads import compute_context
from ..backend import Job, ReloadedModel, Solution, Workspace
from ..data import SampleReader
from ..sequence import run_sequence
from .backend import DynamicBackend, DynamicSolution, resolve_without_data
from .building import build_model, build_on_current_device, describe_manifest
from .plan import warn_of_float_layers
from .source import LiveModel, ModelSource, to_float32_model

_log = logging.getLogger(__name__)


def quantize(
    layer: Layer,
    scheme: str | Mapping[str, Any] | Recipe = "w8a8",
    calib: Any = None,
    *,
    tokenizer: Any = None,
    inplace: bool = False,
    **options: Any,
) -> Layer:
    """Returns a model whose linear layers, embeddings and convolutions hold integer weights, in eval mode.

    Args:
        layer: Any dynamic-graph (eager) model.
        scheme: The name of a scheme, such as "w4a16", or a whole recipe as a dict or a `Recipe`.
        calib: An iterable of the model's input batches, each an array, a tuple or a dict. A text model also takes
            texts, token ids or a path. Without it, weights are rounded to nearest.
        tokenizer: The model's tokenizer, if `calib` or `eval` holds text.
        inplace: Changes `layer` itself, which saves a copy of it.
        **options: Further fields of `Recipe`.

    Raises:
        QuantizationError: The model, the recipe or the data is unfit.
        BudgetError: `max_drop` or `max_size` cannot be met.
    """
    recipe = make_recipe_from_arguments(scheme, calib, options)
    model = to_float32_model(layer, inplace)
    _fold_weight_norms(model)
    model.eval()
    move(model, "cpu")
    quantized = quantize_in_memory(LiveModel(model, tokenizer), recipe)
    get_state(quantized).keep_tokenizer(tokenizer)
    return quantized


def _fold_weight_norms(model: Layer) -> None:
    """Removes weight normalization, since only training needs a weight's direction and length apart."""
    for layer in model.sublayers(include_self=True):
        for hook in list(layer._forward_pre_hooks.values()):
            if isinstance(hook, WeightNorm):
                remove_weight_norm(layer, hook.name)


class _UnwrittenResult(ReloadedModel):
    """A quantized model for evaluation.

    It is a copy, so that a missed `max_drop` leaves the caller's model as it was.
    """

    def __init__(self, solution: DynamicSolution, float_bytes: int) -> None:
        self._solution = solution
        self._float_bytes = float_bytes

    def facts(self) -> Report:
        contents = self._solution.contents
        return describe_manifest(contents.manifest, Size.from_bytes(contents.file_bytes(), self._float_bytes))

    def load(self) -> None:
        self._answer = self._solution.trial()

    def answer(self, sample: object) -> Answer:
        return self._answer(sample)


class InMemoryBackend(DynamicBackend):
    """A backend that writes no folder. The tensors of its `contents` may be backed by files in the scratch folder."""

    writes_files = False
    contents: QuantizedState

    def reader(self, result_folder: Path | None = None) -> SampleReader:
        tokenizer = self.source.tokenizer() if needs_calibration(self.recipe) else None  # it is slow to load
        return self.streams.runner.reader(self.recipe, tokenizer)

    def store(self, solution: Solution, workspace: Workspace) -> ReloadedModel:
        """Keeps the solution as `contents`, in place of writing it."""
        assert isinstance(solution, DynamicSolution)
        self.contents = solution.contents
        return _UnwrittenResult(solution, self.source.weight_bytes)

    def run(self) -> QuantizedState:
        """Runs the quantization sequence, and returns the quantized model's manifest and tensors."""
        scratch = self._scratch
        job = Job(scratch, verify=False)
        run_sequence(self, job, contextlib.nullcontext(Workspace(job, scratch, scratch, scratch / "parts", scratch)))
        return self.contents


def quantize_in_memory(source: ModelSource, recipe: Recipe) -> Layer:
    """Quantizes a source's model, and returns it on the current device."""
    if recipe.eval is not None and recipe.max_drop is None:
        _log.warning("`eval` goes unused without `max_drop`. For a report on that data, use the command.")
    return build_on_current_device(lambda: _quantize_on_cpu(source, resolve_without_data(recipe)))


def _quantize_on_cpu(source: ModelSource, recipe: Recipe) -> Layer:
    with compute_context(), scratch_folder() as scratch:
        backend = InMemoryBackend(source, recipe, scratch)
        contents = backend.run()
        model = build_model(backend.float_model.model, contents, source.companions)
    for note in contents.manifest.notes:
        _log.warning(note)
    warn_of_float_layers(contents.manifest)
    return model
