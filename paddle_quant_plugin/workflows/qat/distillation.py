"""The distillation loss of a user's own training loop, which needs no labels."""

from typing import Any

import paddle
from paddle.nn import Layer

from ...nn.surgery import evaluating, original_method

_LABELS = ("labels", "start_positions", "end_positions")


def extract_logits(output: object, model: Layer) -> paddle.Tensor:
    """Returns the logits among a model's outputs. A span head's start and end logits are concatenated."""
    if isinstance(output, dict):
        output = list(output.values())
    parts = output if isinstance(output, list | tuple) else [output]
    without_loss = [part for part in parts if isinstance(part, paddle.Tensor) and part.ndim]
    is_span_head = type(model).__name__.endswith("QuestionAnswering")  # Hugging Face's convention
    return paddle.concat(without_loss[:2]) if is_span_head else without_loss[0]


def _log_softmax(logits: paddle.Tensor) -> paddle.Tensor:
    """Stands in for Paddle's own, whose time on a CPU grows with the square of the classes: 0.1 s for one token."""
    return logits - logits.logsumexp(-1, keepdim=True)


def distillation_loss(
    logits: paddle.Tensor, reference: paddle.Tensor, mask: paddle.Tensor | None = None
) -> paddle.Tensor:
    """Returns the KL divergence from the `reference` logits on the last axis, without the tokens that `mask` hides.

    For a regression value or an image, it returns the mean squared error instead.
    """
    if logits.shape[-1] == 1 or logits.ndim not in (2, 3):
        return (logits - reference).square().mean()
    targets = _log_softmax(reference)
    losses = (targets.exp() * (targets - _log_softmax(logits))).sum(-1)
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
