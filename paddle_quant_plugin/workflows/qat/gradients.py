"""Measures which directions of each layer's output the model's answer depends on, for two-sided GPTQ."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
import paddle
from paddle.nn import Layer

from ...calibration.moments import Moments, gram_bytes
from ...datasets.samples import TokenSample, draw_samples
from ...manifest import Manifest
from ...nn.surgery import adding_hooks, sublayer
from ...nn.tunable import TunableModel
from ...runtime.progress import track
from ...runtime.ranks import Ranks
from ..dynamic.promotions import random_projection, sampled_loss
from ..dynamic.text_runner import TextRunner
from .losses import compute_logits, split_into_passes

_TOKENS = 16_384
_PENDING_BYTES = 1 << 20  # of gradients buffered for each layer; small, since all layers gather at once


def choose_layers(manifest: Manifest, memory_budget: int) -> list[str]:
    """Returns the linear layers below 8 bits, the narrowest first, as far as their Gram matrices fit the budget.

    A layer that widens its input is left out. It feeds an activation function, so its gradients' correlations change
    from token to token, and their mean misleads.
    """
    linear = {name: spec for name, spec in manifest.layers.items() if spec.kind == "linear" and spec.format.bits < 8}
    widths = {name: spec.outputs for name, spec in linear.items() if spec.outputs <= spec.inputs}
    names = sorted(widths, key=widths.__getitem__)
    totals = np.cumsum([gram_bytes(widths[name]) for name in names])
    return [name for name, total in zip(names, totals, strict=True) if total <= memory_budget]


def collect_gradient_moments(
    runner: TextRunner,
    manifest: Manifest,
    names: Collection[str],
    samples: Sequence[TokenSample],
    seed: int,
    ranks: Ranks,
) -> dict[str, Moments]:
    """Returns the Gram matrix of the gradients at the output of each of these layers.

    They are the gradients of a random function of the logits, whose mean square is the curvature of the distillation
    loss. The runner's model is a quantized one that is close to float, and cannot be used afterwards.
    """
    for weight in TunableModel(runner.model).weights.values():
        weight.log_scales.stop_gradient = True
    moments = {name: Moments(name, manifest.layers[name].outputs, _PENDING_BYTES) for name in names}
    passes = list(enumerate(split_into_passes(draw_samples(samples, _TOKENS, len(samples), seed))))
    hooks = ((sublayer(runner.model, name), partial(_gather_gradients, each)) for name, each in moments.items())
    project = sampled_loss if runner.text_model.predicts_tokens else random_projection
    with adding_hooks(hooks), paddle.enable_grad():
        for number, batch in track(passes[ranks.rank :: ranks.size], "Following gradients"):
            project(compute_logits(runner, batch), np.random.default_rng([seed, number])).backward()
    for each in moments.values():
        each.finish(ranks)
    return {name: each for name, each in moments.items() if each.tokens}


def _gather_gradients(moments: Moments, layer: Layer, inputs: object, output: paddle.Tensor) -> None:
    """Adds the gradient of a layer's output to the `moments`, as a forward hook on that layer."""

    def gather(gradient: paddle.Tensor) -> None:
        rows = gradient.numpy().reshape(-1, gradient.shape[-1])
        moments.add(rows[rows.any(1)])  # padding has no gradient

    output.stop_gradient = False
    output.register_hook(gather)
