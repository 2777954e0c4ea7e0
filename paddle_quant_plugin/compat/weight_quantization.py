"""Paddle's `WeightQuantization`: weight-only quantization of a static-graph model."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..engines.engine import load_graph
from ..errors import QuantizationError
from ..graphs.files import STEM, GraphFiles, find_graph
from ..graphs.program import OPERATORS, operator_kind
from ..recipe import Recipe
from ..runtime.staging import scratch_folder
from ..workflows.backend import Job
from ..workflows.sequence import quantize_into_work_dir
from ..workflows.static.backend import StaticBackend, StaticResult
from ..workflows.static.samples import GraphSample
from ..workflows.static.solution import ProgramWeightQuantizer, WeightOptions

_PER_CHANNEL = "channel_wise_abs_max"
_PER_TENSOR = "abs_max"
_SCHEMES = {8: "w8a16", 16: "w16"}
_PROGRAM_SUFFIXES = (".json", ".pdmodel")


class _WeightOnlyBackend(StaticBackend):
    """The backend for static-graph models, with the options that only Paddle's old interface has."""

    def __init__(self, files: GraphFiles, options: WeightOptions, scratch: Path) -> None:
        super().__init__(files, Recipe(_SCHEMES[options.bits]), scratch)
        self._options = options

    def output_names(self) -> Iterable[str]:
        """Returns the names of the files that the quantized folder may get, including the user's chosen file name."""
        return [*super().output_names(), *(self._options.stem + each for each in (*_PROGRAM_SUFFIXES, ".pdiparams"))]

    def quantizer(self, samples: Sequence[GraphSample]) -> ProgramWeightQuantizer:
        """Returns the weight-only quantizer, which needs no samples. It refuses a model with nothing to quantize."""
        quantizer = ProgramWeightQuantizer(self.graph, self.recipe, self._options)
        if not quantizer.layers:
            raise QuantizationError(
                f"The model has no weight of {sorted(self._options.operators)}. Choose from {OPERATORS}."
            )
        return quantizer

    def recorded_recipe(self) -> dict[str, Any]:
        """Returns the settings to record in the manifest, including the two that only this interface has."""
        return super().recorded_recipe() | {
            "weight_quantize_type": _PER_CHANNEL if self._options.per_channel else _PER_TENSOR,
            "threshold_rate": str(self._options.clipped_share),
        }

    def reload(self, folder: Path) -> StaticResult:
        """Opens the written folder, and checks that Paddle Inference can load it."""
        result = super().reload(folder)
        load_graph(result.files)  # there is no data to verify more with
        return result


class WeightQuantization:
    """Stores a static-graph model's weights as integers, without data. Stock Paddle Inference can run it.

    Args:
        model_dir: The model's folder, or the prefix of its files.
        model_filename: The program's file in it, if there are several.
        params_filename: The parameters' file, if it is not named after the program.
    """

    def __init__(
        self, model_dir: str | os.PathLike, model_filename: str | None = None, params_filename: str | None = None
    ) -> None:
        files = _find_program(Path(model_dir, model_filename or "").absolute())
        self._files = replace(files, parameters=files.folder / params_filename) if params_filename else files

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
        """Writes and returns `save_model_dir/quantized_model`.

        Args:
            save_model_dir: The folder to write into.
            save_model_filename: The name of the program's file.
            save_params_filename: Paddle 3 finds the parameters only under the program's name, so it takes no other.
            quantizable_op_type: The operators whose weights are quantized.
            weight_bits: 8 or 16.
            weight_quantize_type: "channel_wise_abs_max" for a scale per output channel, "abs_max" for one per tensor.
            generate_test_model: Also writes `test_model`, which has the same values as floats.
            threshold_rate: The share of each tensor's largest weights to clip.
        """
        if weight_bits not in _SCHEMES:
            raise QuantizationError(f"weight_bits is 8 or 16, not {weight_bits!r}.")
        if weight_quantize_type not in (_PER_CHANNEL, _PER_TENSOR):
            raise QuantizationError(
                f"weight_quantize_type is one of {(_PER_CHANNEL, _PER_TENSOR)}, not {weight_quantize_type!r}."
            )
        if not 0 <= threshold_rate < 1:
            raise QuantizationError(f"threshold_rate is a share from 0 to under 1, not {threshold_rate!r}.")
        options = WeightOptions(
            bits=weight_bits,
            operators=_operator_kinds(quantizable_op_type),
            per_channel=weight_quantize_type == _PER_CHANNEL,
            clipped_share=threshold_rate,
            stem=self._stem(save_model_filename, save_params_filename),
        )
        folder = Path(save_model_dir, "quantized_model")
        self._write(folder, options)
        if generate_test_model:
            self._write(Path(save_model_dir, "test_model"), replace(options, as_floats=True))
        return folder

    def _stem(self, model_filename: str | None, params_filename: str | None) -> str:
        """Returns the name that the program's and the parameters' files share."""
        default = STEM if self._files.program.stem == STEM else "model"
        stem = Path(model_filename or default).name.removesuffix(".pdmodel").removesuffix(".json")
        if params_filename not in (None, stem, f"{stem}.pdiparams", "__params__", "params"):
            raise QuantizationError(
                f"Paddle 3 looks for the parameters in {stem}.pdiparams. Leave save_params_filename out."
            )
        return stem

    def _write(self, folder: Path, options: WeightOptions) -> None:
        with scratch_folder() as scratch:
            backend = _WeightOnlyBackend(self._files, options, scratch)
            quantize_into_work_dir(backend, Job(folder, overwrite=True, verify=False))


def _find_program(path: Path) -> GraphFiles:
    candidates = [path, *(Path(f"{path}{suffix}") for suffix in _PROGRAM_SUFFIXES)]
    files = next(filter(None, map(find_graph, candidates)), None)
    if files is None and path.is_file():
        files = GraphFiles(path)
    if files is None or files.format == "onnx":
        raise QuantizationError(f"{path} holds no Paddle program. Give a folder with inference.json or .pdmodel.")
    return files


def _operator_kinds(names: Sequence[str]) -> set[str]:
    kinds = set(map(operator_kind, [names] if isinstance(names, str) else names))
    unknown = kinds.difference(OPERATORS)
    if unknown:
        raise QuantizationError(f"Cannot quantize {sorted(unknown)}. Choose from {OPERATORS}.")
    return kinds
