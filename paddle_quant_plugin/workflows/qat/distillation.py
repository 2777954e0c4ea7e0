"""A loss that needs no labels: the distance from the float model."""

from typing import Any

import paddle
from paddle.nn import Layer
from paddle.nn.functional import log_softmax

from ...nn.surgery import evaluating, overridden

# A classifier is sure of the samples that it was trained on, where its plain KL hardly shows an error of the logits.
CLASSIFIER_TEMPERATURE = 4.0
_LABELS = ("labels", "start_positions", "end_positions")


def logits_of(output: object, model: Layer) -> paddle.Tensor:
    """A span head's start and end logits are stacked."""
    if isinstance(output, dict):
        output = list(output.values())
    parts = output if isinstance(output, list | tuple) else [output]
    without_loss = [part for part in parts if isinstance(part, paddle.Tensor) and part.ndim]
    is_span_head = type(model).__name__.endswith("QuestionAnswering")  # Hugging Face's convention
    return paddle.concat(without_loss[:2]) if is_span_head else without_loss[0]


def distillation_loss(
    logits: paddle.Tensor, exact: paddle.Tensor, mask: paddle.Tensor | None = None, temperature: float = 1.0
) -> paddle.Tensor:
    """KL from the float model over the last axis; for one value or an image, the squared error."""
    if logits.shape[-1] == 1 or logits.ndim not in (2, 3):
        return (logits - exact).square().mean()
    if temperature != 1:
        return temperature**2 * distillation_loss(logits / temperature, exact / temperature, mask)
    wanted = log_softmax(exact)
    losses = (wanted.exp() * (wanted - log_softmax(logits))).sum(-1)
    if mask is None or mask.shape != losses.shape or logits.ndim != 3:
        return losses.mean()
    weights = (mask != 0).astype("float32")
    return (losses * weights).sum() / weights.sum()


def with_distillation(
    model: Layer, teacher: Layer, args: tuple, kwargs: dict[str, Any]
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The loss and the logits. The model's own loss, if it was given labels, is added."""
    output = overridden(model, "forward")(*args, **kwargs)
    with evaluating(teacher):
        exact = teacher(*args, **{name: value for name, value in kwargs.items() if name not in _LABELS})
    logits = logits_of(output, model)
    loss = distillation_loss(logits, logits_of(exact, model), kwargs.get("attention_mask"))
    has_labels = any(kwargs.get(name) is not None for name in _LABELS)
    if has_labels and isinstance(output, dict | tuple):
        own_loss = output["loss"] if isinstance(output, dict) else output[0]
        loss = loss + own_loss.mean()
    return loss, logits
