"""Weight-only quantization under the interface of Paddle's class of the same name."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from ...checkpoints.manifest import GraphLayer, GraphManifest
from ...checkpoints.staging import Staging
from ...errors import QuantizationError
from ...graphs.files import STEM, GraphFiles, find_graph
from ...graphs.program import OPERATORS, operator_kind
from ...graphs.runtimes import paddle_runtime
from ...graphs.storage import check_source, open_program, save_program
from ...graphs.weight_only import round_weight, weights_of
from ...marks import MANIFEST_NAME

_TYPES = ("channel_wise_abs_max", "abs_max")


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise QuantizationError(message)


class WeightQuantization:
    """Stores a static model's weights as integers, without data. Stock Paddle Inference runs the result."""

    def __init__(
        self, model_dir: str | os.PathLike, model_filename: str | None = None, params_filename: str | None = None
    ) -> None:
        path = Path(model_dir, model_filename or "").absolute()
        prefixed = (Path(f"{path}{suffix}") for suffix in (".json", ".pdmodel"))
        found = find_graph(path) or next(filter(None, map(find_graph, prefixed)), None)
        found = found or (GraphFiles(path) if path.is_file() else None)
        if not found or found.is_onnx:
            raise QuantizationError(f"{path} holds no Paddle program. Give a folder with inference.json or .pdmodel.")
        self._files = GraphFiles(found.program, found.folder / params_filename) if params_filename else found

    def quantize_weight_to_int(
        self,
        save_model_dir: str | os.PathLike,
        save_model_filename: str | None = None,
        save_params_filename: str | None = None,
        quantizable_op_type: Sequence[str] = ("conv2d", "mul"),
        weight_bits: int = 8,
        weight_quantize_type: str = "channel_wise_abs_max",
        generate_test_model: bool = False,
        threshold_rate: float = 0.0,
    ) -> Path:
        """Writes and returns `save_model_dir/quantized_model`. `test_model` beside it has the same values as floats.

        `threshold_rate` is the share of each tensor's largest weights to clip.
        """
        names = [quantizable_op_type] if isinstance(quantizable_op_type, str) else quantizable_op_type
        kinds = set(map(operator_kind, names))
        _require(kinds <= set(OPERATORS), f"Cannot quantize {sorted(kinds - set(OPERATORS))}. Choose from {OPERATORS}.")
        _require(weight_bits in (8, 16), f"weight_bits is 8 or 16, not {weight_bits!r}.")
        _require(
            weight_quantize_type in _TYPES, f"weight_quantize_type is one of {_TYPES}, not {weight_quantize_type!r}."
        )
        _require(0 <= threshold_rate < 1, f"threshold_rate is a share from 0 to under 1, not {threshold_rate!r}.")
        stem = Path(save_model_filename or (STEM if self._files.program.stem == STEM else "model")).name
        stem = stem.removesuffix(".pdmodel").removesuffix(".json")
        _require(
            save_params_filename in (None, stem, f"{stem}.pdiparams", "__params__", "params"),
            f"Paddle 3 looks for the parameters in {stem}.pdiparams. Leave save_params_filename out.",
        )
        recipe = {"scheme": "w16" if weight_bits == 16 else "w8a16", "algorithm": "rtn"}
        recipe |= {"weight_quantize_type": weight_quantize_type, "threshold_rate": str(threshold_rate)}
        for name in ("quantized_model", "test_model")[: 1 + bool(generate_test_model)]:
            program = open_program(self._files)
            check_source(program.parameters)
            uses, others = weights_of(program, kinds)
            _require(bool(uses), f"The model has no weight of {sorted(kinds)}. Choose from {OPERATORS}.")
            for weight, use in uses.items():
                axis = None if weight_quantize_type == "abs_max" else use.axis
                rounded = round_weight(weight, program.parameters[weight], weight_bits, axis, threshold_rate)
                if name == "test_model":
                    program.parameters[weight] = rounded.values()
                else:
                    program.store_integers(weight, rounded.codes, rounded.scales)
            staging = Staging(Path(save_model_dir, name), overwrite=True)
            staging.refuse_source([self._files.program])
            staging.check([stem + program.suffix, f"{stem}.pdiparams", *(x.name for x in self._files.companions)])
            with staging.opened():
                files = save_program(program, staging.output, stem)
                paddle_runtime(files)
                for path in self._files.companions:
                    shutil.copyfile(path, staging.output / path.name)
                GraphManifest(
                    engine="paddle_static",
                    recipe=recipe,
                    layers={each: GraphLayer(operator=use.kind, bits=weight_bits) for each, use in uses.items()},
                    float_layers=others,
                    source={"name": str(self._files.program), "fingerprint": self._files.fingerprint()},
                    fingerprint=files.fingerprint(),
                    files=sorted([MANIFEST_NAME, *os.listdir(staging.output)]),
                ).write(staging.output)
                staging.publish()
        return Path(save_model_dir, "quantized_model")
