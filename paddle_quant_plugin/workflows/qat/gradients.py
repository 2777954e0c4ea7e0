"""Which directions of each layer's output a classifier's answer depends on, from the gradients of the float model."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
import paddle
from paddle.nn import Layer
from paddle.nn.functional import log_softmax

from ...calibration.moments import Moments
from ...datasets.samples import TokenSample, take_samples
from ...nn.layers import is_plain
from ...runtime.progress import track
from ...runtime.ranks import Ranks
from ...runtime.threads import paddle_threads
from ..dynamic.text_runner import TextRunner
from .distillation import CLASSIFIER_TEMPERATURE, logits_of

_TOKENS = 32_768
_BATCH_TOKENS = 1024
_PENDING_BYTES = 1 << 20  # for each layer, and all layers gather at once


def gradient_moments(
    model: Layer, runner: TextRunner, samples: Sequence[TokenSample], seed: int, names: Collection[str]
) -> dict[str, Moments]:
    """Of the linear layers among `names`. The float `model` is left frozen."""
    for parameter in model.parameters():
        parameter.stop_gradient = True
    named = {name: layer for name, layer in model.named_sublayers() if name in names}
    layers = {name: layer for name, layer in named.items() if is_plain(layer, paddle.nn.Linear)}
    moments = {name: Moments(name, layer.weight.shape[1], _PENDING_BYTES) for name, layer in layers.items()}
    hooks = [layer.register_forward_post_hook(partial(_watch, moments[name])) for name, layer in layers.items()]

    random = np.random.default_rng(seed)
    for batch in track(_batches(samples, random), "Following gradients"):
        inputs = {name: paddle.to_tensor(array) for name, array in runner.padded(batch).items()}
        with paddle_threads(), paddle.enable_grad():
            _projection(logits_of(model(**inputs), model), inputs["attention_mask"], random).backward()
    for hook in hooks:
        hook.remove()
    for each in moments.values():
        each.finish(Ranks())
    return {name: each for name, each in moments.items() if each.tokens}


def _batches(samples: Sequence[TokenSample], random: np.random.Generator) -> list[list[TokenSample]]:
    """Some of the samples, with those of like length together."""
    shuffled = (samples[place] for place in random.permutation(len(samples)))
    batches: list[list[TokenSample]] = [[]]
    for sample in sorted(take_samples(shuffled, None, _TOKENS, len(samples)), key=lambda sample: len(sample.ids)):
        if len(batches[-1]) * len(sample.ids) >= _BATCH_TOKENS:
            batches.append([])
        batches[-1].append(sample)
    return batches


def _watch(moments: Moments, layer: Layer, inputs: object, output: paddle.Tensor) -> None:
    def gather(gradient: paddle.Tensor) -> None:
        rows = gradient.numpy().reshape(-1, gradient.shape[-1])
        moments.add(rows[rows.any(1)])  # padding has none

    output.stop_gradient = False
    output.register_hook(gather)


def _projection(logits: paddle.Tensor, mask: paddle.Tensor, random: np.random.Generator) -> paddle.Tensor:
    """A random sum, whose gradient's mean square is the curvature of the distillation loss."""
    terms = logits
    if logits.shape[-1] > 1:
        log_probabilities = log_softmax(logits / CLASSIFIER_TEMPERATURE)
        terms = log_probabilities * (log_probabilities.detach() / 2).exp()
    if terms.shape[:-1] == mask.shape:
        terms = terms * (mask != 0).astype("float32").unsqueeze(-1)
    signs = random.choice(np.array([-1, 1], np.float32), terms.shape)
    return (terms * paddle.to_tensor(signs)).sum()
