"""Quantizes a model without writing a folder, for `quantize`, `from_pretrained(quantize=...)` and the start of QAT."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle.nn import Layer
from paddle.nn.utils.weight_norm_hook import WeightNorm, remove_weight_norm

from ...checkpoints.lazy_tensors import QuantizedState
from ...errors import ForwardError, QuantizationError
from ...evaluation.report import Report, Size
from ...evaluation.tasks import Answer
from ...evaluation.wording import opening_lines
from ...nn.state import get_state
from ...nn.tensors import move
from ...recipe import Recipe, has_loss_limit, make_recipe, make_recipe_from_arguments, needs_calibration
from ...runtime.staging import scratch_folder
from ...runtime.threads import compute_context
from ..advice import Keyword, advise
from ..backend import Job, ReloadedModel, Solution, Workspace
from ..budget import refuse_serious_loss
from ..data import SampleReader, choose_data
from ..sequence import evaluate_result, run_sequence
from .backend import DynamicBackend, DynamicSolution, resolve_without_data
from .building import build_model, build_on_current_device, describe_manifest
from .plan import warn_of_float_layers
from .source import LiveModel, ModelSource, to_float32_model
from .text_runner import TextRunner

_log = logging.getLogger(__name__)
_BRIEF_SAMPLES = {True: 6, False: 48}  # by whether the model predicts tokens, each of which is evidence
_BRIEF_TOKENS = 128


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
    if recipe.eval is not None and not has_loss_limit(recipe):
        _log.warning("`eval` goes unused without `max_drop`. For a report on that data, use the command.")
    return quantize_layer(layer, recipe, tokenizer, inplace, is_keyword=False)


def quantize_layer(layer: Layer, recipe: Recipe, tokenizer: Any, inplace: bool, is_keyword: bool) -> Layer:
    model = to_float32_model(layer, inplace)
    _fold_weight_norms(model)
    model.eval()
    move(model, "cpu")
    quantized = quantize_in_memory(LiveModel(model, tokenizer), recipe, is_keyword)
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
        self._result = _UnwrittenResult(solution, self.source.weight_bytes)
        return self._result

    def run(self) -> QuantizedState:
        """Runs the quantization sequence, and returns the quantized model's manifest and tensors."""
        scratch = self._scratch
        job = Job(scratch, verify=False)
        run_sequence(self, job, contextlib.nullcontext(Workspace(job, scratch, scratch, scratch / "parts", scratch)))
        return self.contents

    def check_briefly(self) -> None:
        """Compares a text model with float, warns of any loss that is not negligible, and refuses a serious one.

        Without the user's own evaluation data, it takes so little built-in text that loading is hardly slower.
        """
        runner = self.streams.runner
        if not self.source.has_tokenizer():
            with contextlib.suppress(QuantizationError):  # the hub is offline
                self.source.fetch_tokenizer(self._scratch)
        if not isinstance(runner, TextRunner) or (self.recipe.eval is None and not self.source.has_tokenizer()):
            return
        brief = {"eval_samples": _BRIEF_SAMPLES[runner.text_model.predicts_tokens], "eval_seqlen": _BRIEF_TOKENS}
        recipe = make_recipe(self.recipe, **(brief if self.recipe.eval is None else {}))
        data = choose_data(runner.reader(recipe, self.source.tokenizer()), verify=True, calibrate=False)
        report = self._result.facts()
        evaluate_result(self, self._result, data, report, timed=False, scratch=self._scratch)
        verdict = report.verdict
        # On so little data, only a loss that is shown counts.
        if verdict and verdict.harm and verdict.harm.low > verdict.harm.negligible:
            verdict.doubts = [doubt for doubt in verdict.doubts if doubt == "built-in data"]
            advise(report, Keyword())
            refuse_serious_loss(report, self.recipe)
            _log.warning("\n".join(opening_lines(report)))


def quantize_in_memory(source: ModelSource, recipe: Recipe, is_keyword: bool) -> Layer:
    """Quantizes a source's model, and returns it on the current device. For the keyword `quantize=`, it checks it."""
    return build_on_current_device(lambda: _quantize_on_cpu(source, resolve_without_data(recipe), is_keyword))


def _quantize_on_cpu(source: ModelSource, recipe: Recipe, is_keyword: bool) -> Layer:
    with compute_context(), scratch_folder() as scratch:
        backend = InMemoryBackend(source, recipe, scratch)
        contents = backend.run()
        if is_keyword and recipe.max_drop is None:
            try:
                backend.check_briefly()
            except ForwardError as error:
                _log.info("The quantized model was not checked. %s", error)
        model = build_model(backend.float_model.model, contents, source.companions)
    for note in contents.manifest.notes:
        _log.warning(note)
    warn_of_float_layers(contents.manifest)
    return model
