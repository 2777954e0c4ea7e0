"""Distillation from the float model: a loss that needs no labels, and the curvature of that loss at each layer."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer, Linear
from paddle.nn.functional import log_softmax

from ...calibration.moments import Moments
from ...datasets.samples import TokenSample, take_samples
from ...nn.layers import is_plain
from ...nn.surgery import adding_hooks, evaluating, freeze, original_method
from ...runtime.progress import track
from ...runtime.ranks import Ranks
from ...runtime.threads import paddle_threads
from ..dynamic.text_runner import TextRunner

# A classifier is confident on its training samples, so at temperature 1 the KL hardly shows an error of the logits.
CLASSIFIER_TEMPERATURE = 4.0
_LABELS = ("labels", "start_positions", "end_positions")

_MAX_GRADIENT_TOKENS = 32_768
_BATCH_TOKENS = 1024
_PENDING_BYTES = 1 << 20  # of gradients buffered for each layer; small, since all layers gather at once


def extract_logits(output: object, model: Layer) -> paddle.Tensor:
    """Returns the logits among a model's outputs. A span head's start and end logits are concatenated."""
    if isinstance(output, dict):
        output = list(output.values())
    parts = output if isinstance(output, list | tuple) else [output]
    without_loss = [part for part in parts if isinstance(part, paddle.Tensor) and part.ndim]
    is_span_head = type(model).__name__.endswith("QuestionAnswering")  # Hugging Face's convention
    return paddle.concat(without_loss[:2]) if is_span_head else without_loss[0]


def distillation_loss(
    logits: paddle.Tensor, reference: paddle.Tensor, mask: paddle.Tensor | None = None, temperature: float = 1.0
) -> paddle.Tensor:
    """Returns the KL divergence from the `reference` logits on the last axis, without the tokens that `mask` hides.

    For a regression value or an image, it returns the mean squared error instead.
    """
    if logits.shape[-1] == 1 or logits.ndim not in (2, 3):
        return (logits - reference).square().mean()
    if temperature != 1:
        return temperature**2 * distillation_loss(logits / temperature, reference / temperature, mask)
    targets = log_softmax(reference)
    losses = (targets.exp() * (targets - log_softmax(logits))).sum(-1)
    if mask is None or mask.shape != losses.shape or logits.ndim != 3:
        return losses.mean()
    weights = (mask != 0).astype("float32")
    return (losses * weights).sum() / weights.sum()


def forward_with_distillation(
    model: Layer, teacher: Layer, args: tuple, kwargs: dict[str, Any]
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Runs the model and its teacher, and returns the loss and the logits.

    If there are labels, the model's own loss is added to the distillation loss.
    """
    output = original_method(model, "forward")(*args, **kwargs)
    with evaluating(teacher):
        reference = teacher(*args, **{name: value for name, value in kwargs.items() if name not in _LABELS})
    logits = extract_logits(output, model)
    loss = distillation_loss(logits, extract_logits(reference, model), kwargs.get("attention_mask"))
    has_labels = any(kwargs.get(name) is not None for name in _LABELS)
    if has_labels and isinstance(output, dict | tuple):
        own_loss = output["loss"] if isinstance(output, dict) else output[0]
        loss = loss + own_loss.mean()
    return loss, logits


def collect_gradient_moments(
    model: Layer, runner: TextRunner, samples: Sequence[TokenSample], seed: int, names: Collection[str]
) -> dict[str, Moments]:
    """Returns the Gram matrix of the gradients at the output of each linear layer among `names`.

    It tells which directions of a layer's output a classifier's logits depend on. The float `model` is left frozen.
    """
    layers = {name: each for name, each in model.named_sublayers() if name in names and is_plain(each, Linear)}
    moments = {name: Moments(name, layer.weight.shape[1], _PENDING_BYTES) for name, layer in layers.items()}
    random = np.random.default_rng(seed)
    freeze(model)
    with adding_hooks((layer, partial(_gather_gradients, moments[name])) for name, layer in layers.items()):
        for batch in track(_choose_batches(samples, random), "Following gradients"):
            inputs = {name: paddle.to_tensor(array) for name, array in runner.padded(batch).items()}
            with paddle_threads(), paddle.enable_grad():
                _project_randomly(extract_logits(model(**inputs), model), inputs["attention_mask"], random).backward()
    for each in moments.values():
        each.finish(Ranks())
    return {name: each for name, each in moments.items() if each.tokens}


def _choose_batches(samples: Sequence[TokenSample], random: np.random.Generator) -> list[list[TokenSample]]:
    """Returns a random part of the samples, in batches of like length."""
    shuffled = (samples[index] for index in random.permutation(len(samples)))
    batches: list[list[TokenSample]] = [[]]
    for sample in sorted(
        take_samples(shuffled, None, _MAX_GRADIENT_TOKENS, len(samples)), key=lambda sample: len(sample.ids)
    ):
        if len(batches[-1]) * len(sample.ids) >= _BATCH_TOKENS:
            batches.append([])
        batches[-1].append(sample)
    return batches


def _gather_gradients(moments: Moments, layer: Layer, inputs: object, output: paddle.Tensor) -> None:
    """Adds the gradient of a layer's output to the `moments`, as a forward hook on that layer."""

    def gather(gradient: paddle.Tensor) -> None:
        rows = gradient.numpy().reshape(-1, gradient.shape[-1])
        moments.add(rows[rows.any(1)])  # padding has no gradient

    output.stop_gradient = False
    output.register_hook(gather)


def _project_randomly(logits: paddle.Tensor, mask: paddle.Tensor, random: np.random.Generator) -> paddle.Tensor:
    """Returns a random sum over the logits, whose gradient's mean square is the curvature of the distillation loss."""
    terms = logits
    if logits.shape[-1] > 1:
        log_probabilities = log_softmax(logits / CLASSIFIER_TEMPERATURE)
        terms = log_probabilities * (log_probabilities.detach() / 2).exp()
    if terms.shape[:-1] == mask.shape:
        terms = terms * (mask != 0).astype("float32").unsqueeze(-1)
    signs = random.choice(np.array([-1, 1], np.float32), terms.shape)
    return (terms * paddle.to_tensor(signs)).sum()
