"""Quantization of live static programs, and `convert`, which also serves layers."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import paddle
from paddle.base.core import Place
from paddle.base.core import _Scope as Scope  # paddle.static.Scope is a function that makes one
from paddle.base.framework import Program as LegacyProgram
from paddle.nn import Layer
from paddle.pir import Program as PirProgram

from ..errors import QuantizationError
from ..graphs import legacy_training, training
from ..graphs.legacy_training import FrozenPrograms
from ..graphs.training_config import settings_of
from ..workflows.qat.prepare import convert_layer

Config = Mapping[str, object] | None
Program: TypeAlias = PirProgram | LegacyProgram


class _Storage(NamedTuple):
    """Where a program's parameters are."""

    scope: Scope
    place: Place


def quant_aware(
    program: Program,
    scope: Scope | None = None,
    place: Place | str | None = None,
    config: Config = None,
    for_test: bool = False,
    loss_name: str = "",
) -> Program:
    """Returns the program with fake quantization, for training.

    Args:
        program: A PIR program is changed in place, so that its values can still be fetched. A legacy one is copied.
        scope: Holds its parameters, and gets the tracked ranges. By default, the global scope.
        place: Where those ranges are made. By default, the CPU.
        config: Any of `weight_quantize_type`, `activation_quantize_type`, `weight_bits`, `activation_bits`,
            `quantize_op_types`, `not_quant_pattern`, `moving_rate` and `window_size`.
        for_test: The program tracks no ranges, and reads those that the training program has tracked.
        loss_name: Ignored, since Paddle 3 needs none.
    """
    return _with_roundings(program, scope, place, config, updates=not for_test)


def quant_post(
    program: Program, scope: Scope | None = None, place: Place | str | None = None, config: Config = None
) -> Program:
    """Returns an inference program with fake quantization, which tracks its ranges as calibration data runs.

    Args:
        program: A PIR program is changed in place, so that its values can still be fetched. A legacy one is copied.
        scope: Holds its parameters, and gets the tracked ranges. By default, the global scope.
        place: Where those ranges are made. By default, the CPU.
        config: As for `quant_aware`.
    """
    return _with_roundings(program, scope, place, config, updates=True)


def convert(
    model: Layer | Program | None = None,
    scope: Scope | None = None,
    place: Place | str | None = None,
    config: Config = None,
    save_int8: bool = False,
    *,
    program: Program | None = None,
) -> Layer | FrozenPrograms:
    """Turns fake quantization into integer weights and fixed ranges.

    A layer is changed in place, and returned. For a program, returns a pair: the frozen program, and the one with
    int8 weights or None.

    Args:
        model: A layer from `prepare_qat` or `ImperativePTQ`, which needs no other argument. Or a program from
            `quant_post` or from `quant_aware(for_test=True)`.
        scope: Holds the program's parameters and ranges. A legacy program's weights are overwritten there. By default,
            the global scope.
        place: Where the new weights are made. By default, the CPU.
        config: The one that the program was given its fake quantization with.
        save_int8: Also makes the program that stores its weights as int8.
        program: Another name for `model`.
    """
    if program is None:
        program = model
    if isinstance(program, Layer):
        return convert_layer(program)

    storage = _storage_of(program, scope, place)
    settings = settings_of(config)
    if not isinstance(program, PirProgram):
        return legacy_training.frozen(program, storage.scope, storage.place, settings, save_int8)
    # PIR values have no names, so a caller could neither fetch from a copy nor save it. One program serves as both.
    training.freeze(program, storage.scope, storage.place, settings, np.int8 if save_int8 else np.float32)
    return FrozenPrograms(program, program if save_int8 else None)


def _with_roundings(
    program: Program, scope: Scope | None, place: Place | str | None, config: Config, updates: bool
) -> Program:
    storage = _storage_of(program, scope, place)
    settings = settings_of(config)
    if not isinstance(program, PirProgram):
        return legacy_training.with_roundings(program, storage.scope, storage.place, settings, updates)
    training.insert_roundings(program, storage.scope, storage.place, settings, updates)
    return program


def _storage_of(program: object, scope: Scope | None, place: Place | str | None) -> _Storage:
    """Checks the arguments that all three functions share, and fills in their defaults."""
    if not isinstance(program, PirProgram | LegacyProgram):
        raise QuantizationError(f"Expected a paddle.static.Program, not a {type(program).__name__}.")
    if scope is not None and not hasattr(scope, "find_var"):
        raise QuantizationError("The arguments are program, scope, place and config, in that order.")
    if paddle.in_dynamic_mode():
        raise QuantizationError("Static programs need static mode. Call paddle.enable_static() first.")
    return _Storage(scope or paddle.static.global_scope(), paddle.base.framework._get_paddle_place(place or "cpu"))
