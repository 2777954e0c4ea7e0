"""Paddle's `ImperativePTQ`: post-training quantization by hooks that watch the user's own data."""

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from paddle.nn import Layer

from ..checkpoints.float_model import FloatModel
from ..errors import QuantizationError
from ..graphs.files import PIR_SUFFIX, STEM
from ..graphs.pir import PirProgram
from ..nn.state import is_being_prepared
from ..nn.surgery import original_method, override, sublayer
from ..numerics.weight import Grid, WeightFormat, fit_grid
from ..recipe import Recipe, make_recipe
from ..workflows.dynamic.plan import warn_of_float_layers
from ..workflows.dynamic.source import to_float32_model
from ..workflows.export import export
from ..workflows.qat.prepare import Preparation, convert_prepared, get_preparation, plan_for_training, trainable_recipe

if TYPE_CHECKING:
    from paddle.quantization import PTQConfig

    Config: TypeAlias = str | Mapping[str, Any] | Recipe | PTQConfig | None


_OBSERVERS = {"AbsmaxQuantizer": "abs_max", "KLQuantizer": "kl", "HistQuantizer": "percentile"}
_STORED_BITS = 8


def _translate_config(config: "PTQConfig") -> dict[str, str]:
    """Returns the recipe for one of Paddle's own configs, and refuses bits that are not supported."""
    if config.wt_quantizer.quant_bits > _STORED_BITS:
        raise QuantizationError(f"The PTQConfig asks for {config.wt_quantizer.quant_bits}-bit weights. Use at most 8.")
    quantizer = config.in_act_quantizer
    if quantizer.quant_bits != _STORED_BITS:
        raise QuantizationError(
            f"The PTQConfig asks for {quantizer.quant_bits}-bit activations, and only 8-bit ones are supported. "
            'For activations in float, use ImperativePTQ("w8a16").'
        )
    name = type(quantizer).__name__
    return {"observer": _OBSERVERS.get(name, name)}


def _fit_stock_grid(quantizer: Any, weight: np.ndarray, format: WeightFormat) -> Grid:
    """Returns the scales that one of Paddle's weight quantizers would choose.

    If the quantizer has fewer bits than `format`, the outer integer codes stay unused.
    """
    from paddle.quantization import PerChannelAbsmaxQuantizer

    peaks = np.abs(weight).max(axis=0, keepdims=True)
    if not isinstance(quantizer, PerChannelAbsmaxQuantizer):
        peaks = np.full_like(peaks, peaks.max())
    max_code = 2 ** (min(quantizer.quant_bits, format.bits) - 1) - 1
    spans = peaks * np.float32((2 ** (format.bits - 1) - 1) / max_code)
    return fit_grid(-spans, spans, format)


def _calibrating_forward(model: Layer, *args: Any, **kwargs: Any) -> object:
    """Runs the model's own forward pass. Its first call also finds the batch norms and ReLUs that fuse with a conv."""
    run = partial(original_method(model, "forward"), *args, **kwargs)
    preparation = get_preparation(model)
    if preparation.conv_fusions is None:
        preparation.trace_conv_fusions(run)
    return run()


def _skipped_layers(model: Layer) -> list[str]:
    """Returns patterns for the layers that are marked with `skip_quant`, as Paddle's own tools expect."""
    marked = [name for name, layer in model.named_sublayers() if getattr(layer, "skip_quant", False) is True]
    return [f"re:^{re.escape(name)}$" for name in marked if "weight" in sublayer(model, name)._parameters]


def _keep_outputs(folder: Path, positions: Sequence[int]) -> None:
    path = folder / f"{STEM}{PIR_SUFFIX}"
    program = PirProgram(path)
    count = program.output_count()
    if not positions or not all(isinstance(position, int) and 0 <= position < count for position in positions):
        raise QuantizationError(f"output_spec takes the positions of the outputs to keep, from 0 to {count - 1}.")
    program.keep_outputs(positions)
    program.write(path)


class ImperativePTQ:
    """Rounds weights to nearest, and gives activations static scales from the data that you run through the model.

    Args:
        config: The name of a scheme, a dict of recipe fields, a `Recipe`, or Paddle's own `PTQConfig`.
        quant_config: Paddle's name for `config`.
    """

    def __init__(self, config: "Config" = "w8a8", *, quant_config: "Config" = None) -> None:
        config = config if quant_config is None else quant_config
        self._weight_quantizer = getattr(config, "wt_quantizer", None)  # only a PTQConfig has one
        if self._weight_quantizer:
            config = _translate_config(config)
        recipe = trainable_recipe(make_recipe("w8a8" if config is None else config), static=True)
        if recipe.algorithm not in ("auto", "rtn") or recipe.calib is not None:
            raise QuantizationError(
                "ImperativePTQ rounds to nearest, on the data that you run. For more, use quantize."
            )
        self._recipe = make_recipe(recipe, algorithm="rtn")

    def quantize(
        self, model: Layer, inplace: bool = False, fuse: bool = False, fuse_list: Sequence[Sequence[str]] | None = None
    ) -> Layer:
        """Returns the float model in eval mode, with hooks. Run calibration batches through it.

        Args:
            model: Any dynamic-graph (eager) model.
            inplace: Hooks into `model` itself, and not into a copy.
            fuse: Has no effect, since each batch norm that follows a convolution is folded into it in any case.
            fuse_list: Has no effect either.
        """
        model = to_float32_model(model, inplace)
        FloatModel.live(model).fingerprint()  # refuses a diverged model
        recipe = make_recipe(self._recipe, exclude=(*self._recipe.exclude, *_skipped_layers(model)))
        preparation = Preparation(model, recipe, plan_for_training(model, recipe))
        if self._weight_quantizer:
            preparation.first_grid = partial(_fit_stock_grid, self._weight_quantizer)
        warn_of_float_layers(preparation.manifest)
        preparation.watch()
        override(model, "forward", _calibrating_forward)
        model.eval()
        return model

    def convert(self, model: Layer) -> Layer:
        """Works in place on what `quantize` returned, and returns the model with integer weights."""
        return convert_prepared(model)

    def save_quantized_model(
        self, model: Layer, path: str | os.PathLike, input_spec: Any = None, output_spec: Sequence[int] | None = None
    ) -> Layer:
        """Writes a model for Paddle Inference, and returns the model with integer weights.

        Args:
            model: What `quantize` or `convert` returned.
            path: The prefix of the two files, which end in .json and .pdiparams.
            input_spec: As `export` takes it.
            output_spec: The positions of the outputs to keep. By default, all are kept.
        """
        model = convert_prepared(model) if is_being_prepared(model) else model
        prefix = Path(path).absolute()
        if prefix.is_dir():
            raise QuantizationError(f"{prefix} is a folder. Give a prefix for the files, such as {prefix / STEM}.")
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=prefix.parent) as scratch:
            export(model, scratch, "paddle", input_spec)
            if output_spec is not None:
                _keep_outputs(Path(scratch), output_spec)
            for suffix in (".pdiparams", ".json"):
                Path(scratch, STEM + suffix).replace(f"{prefix}{suffix}")
        return model
