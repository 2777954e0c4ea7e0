"""`quant_aware`, `quant_post` and `convert`, for static-graph programs in memory. `convert` also takes a `Layer`."""

import numpy as np
import paddle
from paddle.base.core import Graph, Place
from paddle.base.core import _Scope as Scope  # paddle.static.Scope is a function that makes one
from paddle.base.framework import IrGraph
from paddle.nn import Layer

from ..errors import QuantizationError
from ..workflows.qat.prepare import convert_prepared
from .pir_programs import PirEditor
from .program_config import LEGACY_MATMULS, TRACKING_METHODS, Config, FrozenPrograms, LiveProgram, ProgramEditor

_INITIAL_RANGE = np.float32(0.001)  # what Paddle's transform pass starts each tracked range at


def quant_aware(
    program: LiveProgram,
    scope: Scope | None = None,
    place: Place | str | None = None,
    config: Config = None,
    for_test: bool = False,
    loss_name: str = "",
) -> LiveProgram:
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
    return _open_editor(program, scope, place, config).insert_fake_quantizers(tracks=not for_test)


def quant_post(
    program: LiveProgram, scope: Scope | None = None, place: Place | str | None = None, config: Config = None
) -> LiveProgram:
    """Returns an inference program with fake quantization, which tracks its ranges as calibration data runs.

    Args:
        program: A PIR program is changed in place, so that its values can still be fetched. A legacy one is copied.
        scope: Holds its parameters, and gets the tracked ranges. By default, the global scope.
        place: Where those ranges are made. By default, the CPU.
        config: As for `quant_aware`.
    """
    return _open_editor(program, scope, place, config).insert_fake_quantizers(tracks=True)


def convert(
    model: Layer | LiveProgram | None = None,
    scope: Scope | None = None,
    place: Place | str | None = None,
    config: Config = None,
    save_int8: bool = False,
    *,
    program: LiveProgram | None = None,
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
        config: The same config that was given to `quant_aware` or `quant_post`.
        save_int8: Also makes the program that stores its weights as int8.
        program: Another name for `model`.
    """
    if program is None:
        program = model
    if isinstance(program, Layer):
        return convert_prepared(program)
    return _open_editor(program, scope, place, config).freeze(save_int8)


def _open_editor(
    program: LiveProgram, scope: Scope | None, place: Place | str | None, config: Config
) -> "PirEditor | _LegacyEditor":
    editor = PirEditor if isinstance(program, paddle.pir.Program) else _LegacyEditor
    return editor(program, scope, place, config)


class _LegacyEditor(ProgramEditor):
    """Edits copies of a legacy program, through Paddle's own passes."""

    def insert_fake_quantizers(self, tracks: bool) -> LiveProgram:
        """Returns a copy with fake quantizers. If `tracks` is set, they track their ranges as it runs."""
        from paddle.static.quantization import QuantizationTransformPass

        graph = IrGraph(Graph(self.program.desc), for_test=not tracks)
        op_types = set(self.config.quantize_op_types)
        if "matmul" in self.config.kinds:
            op_types.update(LEGACY_MATMULS)
        options = self.config.model_dump(exclude={"quantize_op_types", "dtype", "not_quant_pattern"})
        with paddle.utils.unique_name.guard("quantized_"):  # so that the test program's state has the same names
            transform = QuantizationTransformPass(
                self.scope,
                self.place,
                quantizable_op_type=sorted(op_types),
                is_test=not tracks,
                skip_pattern=list(self.config.not_quant_pattern),
                **options,
            )
            for sub_graph in graph.all_sub_graphs():
                transform.apply(sub_graph)
        return graph.to_program()

    def freeze(self, save_int8: bool) -> FrozenPrograms:
        """Returns copies with quantized weights and fixed ranges. The int8 copy is made only if `save_int8` is set."""
        from paddle.static.quantization import ConvertToInt8Pass, QuantizationFreezePass

        method = self.config.weight_quantize_type
        if method in TRACKING_METHODS:
            self._require_tracked_ranges(f"fake_quantize_{method}")
            # The pass reads each weight's range from the scope, however it was found. But it takes that range for a
            # single number only under the name abs_max, and fails if it is given a tracking method's name.
            method = "abs_max"
        graph = IrGraph(Graph(self.program.clone(for_test=True).desc), for_test=True)
        bits = self.config.model_dump(include={"weight_bits", "activation_bits"})
        freeze = QuantizationFreezePass(self.scope, self.place, weight_quantize_type=method, **bits)
        for sub_graph in graph.all_sub_graphs():
            freeze.apply(sub_graph)
        with_float_weights = graph.to_program()
        if not save_int8:
            return FrozenPrograms(with_float_weights, None)
        for sub_graph in graph.all_sub_graphs():
            ConvertToInt8Pass(self.scope, self.place).apply(sub_graph)
        return FrozenPrograms(with_float_weights, graph.to_program())

    def _require_tracked_ranges(self, quantizer_type: str) -> None:
        """Refuses a weight whose range is still the initial one, to which freezing would clip it for good."""
        weights = {variable.name for variable in self.program.list_vars() if variable.persistable}
        quantizers = [op for block in self.program.blocks for op in block.ops if op.type == quantizer_type]
        for quantizer in quantizers:
            (name,) = quantizer.input("X")
            if name in weights and self._read(*quantizer.input("InScale")) == _INITIAL_RANGE:
                raise QuantizationError(f"No data has reached {name}, so it has no range. Run the program first.")
