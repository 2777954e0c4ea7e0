"""Post-training quantization of any layer, by hooks that watch the user's own data."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import paddle

from ...checkpoints.source import float32_model, live_source
from ...errors import QuantizationError
from ...nn.install import override
from ...nn.tensors import move
from ...recipe import Recipe, as_recipe, has_budget, has_int8_cache, weight_scheme
from ..devices import built_for_caller
from ..plan import plan, warn_of_float_layers
from .state import Quantizing, state_of

_STOCK_QUANTIZERS = {"AbsmaxQuantizer": "abs_max", "KLQuantizer": "kl", "HistQuantizer": "percentile"}


def trainable_recipe(recipe: Recipe, static: bool) -> Recipe:
    scheme = weight_scheme(recipe)
    if not scheme or has_budget(recipe) or (has_int8_cache(recipe) and recipe.static_kv):
        raise QuantizationError(
            "This takes a weight scheme, and neither a budget nor static KV scales. Leave them out."
        )
    return as_recipe(recipe, static_activations=True) if static and scheme.activations == "int8" else recipe


def _calibrating(model: paddle.nn.Layer, *args: Any, **kwargs: Any) -> Any:
    run, state = partial(type(model).forward, model, *args, **kwargs), model._quantizing
    if state.wires is None:
        state.find_wires(run)
    return run()


class ImperativePTQ:
    """`config` is a scheme, a dict of recipe fields, a `Recipe`, or Paddle's own `PTQConfig`."""

    def __init__(self, config: str | Mapping[str, Any] | Recipe | Any = "w8a8") -> None:
        if stock := getattr(config, "in_act_quantizer", None):
            config = {"observer": _STOCK_QUANTIZERS.get(type(stock).__name__, type(stock).__name__)}
        self._recipe = trainable_recipe(as_recipe("w8a8" if config is None else config), static=True)
        if self._recipe.algorithm not in ("auto", "rtn") or self._recipe.calib is not None:
            raise QuantizationError(
                "ImperativePTQ rounds to nearest, on the data that you run. For more, use quantize."
            )

    def quantize(self, model: paddle.nn.Layer, inplace: bool = False) -> paddle.nn.Layer:
        """Returns the float model in eval mode, with hooks. Run calibration batches through it."""
        model, recipe = float32_model(model, inplace), as_recipe(self._recipe, algorithm="rtn")
        live_source(model).fingerprint()  # refuses a diverged model
        state = Quantizing(model, recipe, plan(model, recipe, convolutions=True))
        warn_of_float_layers(state.manifest)
        state.watch()
        override(model, "forward", _calibrating)
        model.eval()
        return model

    def convert(self, model: paddle.nn.Layer) -> paddle.nn.Layer:
        """Works in place, and returns the model with integer weights."""
        return convert_layer(model)

    def save_quantized_model(
        self, model: paddle.nn.Layer, path: str | os.PathLike, input_spec: Any = None
    ) -> paddle.nn.Layer:
        """Writes `path`.json and `path`.pdiparams for Paddle Inference. It converts the model first, if need be."""
        from ..exporting.graphs import save_with_prefix

        model = convert_layer(model) if "_quantizing" in vars(model) else model
        save_with_prefix(model, path, input_spec)
        return model


def convert_layer(model: paddle.nn.Layer) -> paddle.nn.Layer:
    state = state_of(model)
    if state.is_trainable:
        from .qat import restore_wires

        if not restore_wires(state) and state.static:
            raise QuantizationError("No data has run through the model, so it has no scales. Train it first.")
    else:
        state.start_from_ranges()
        state.connect()
    move(state.model, "cpu")
    return built_for_caller(state.convert)
