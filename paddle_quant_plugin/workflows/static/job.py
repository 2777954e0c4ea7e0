"""One quantization of a static model, from its files to a proven folder."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from ...checkpoints.manifest import GraphManifest
from ...errors import BudgetError, QuantizationError
from ...marks import MANIFEST_NAME
from ...recipe import Recipe, for_the_record, has_int8_cache, weight_scheme
from ..results import REPORT_FILES
from . import attempts, fidelity, report
from .data import Data, choose, made_up
from .source import Source
from .tasks import Task
from .weights import WeightQuantizer


def is_weight_only(recipe: Recipe) -> bool:
    """Also refuses what only a dynamic graph can do."""
    scheme = weight_scheme(recipe)
    if not scheme or has_int8_cache(recipe) or scheme.weights.bits == 4:
        raise QuantizationError(f"A static model takes the scheme w8a8, w8a16 or w16, not {recipe.scheme}.")
    for name in ("group_size", "bits", "max_size"):
        if getattr(recipe, name) not in (None, {}, -1):
            raise QuantizationError(f"The option {name} does not apply to a static model. Leave it out.")
    if scheme.activations != "int8" and recipe.algorithm not in ("auto", "rtn"):
        raise QuantizationError(f"On a static model, {scheme.name} rounds to nearest. Leave the algorithm out.")
    if recipe.calib is None and scheme.activations == "int8":
        raise QuantizationError(
            f"{scheme.name} needs calibration data for a static model. Give calib: a folder of images, a list file "
            "or an .npz file. Or use the scheme w8a16, which needs none."
        )
    if recipe.calib is None and recipe.max_drop is not None:
        raise QuantizationError("max_drop needs data to search on. Give calib too.")
    return scheme.activations != "int8"


def data_for(source: Source, recipe: Recipe, verify: bool) -> Data:
    is_weight_only(recipe)
    inputs = source.inputs
    source.takes_images(recipe)
    data = choose(recipe, inputs, verify)
    return made_up(inputs, recipe.seed) if verify and not data.evaluation else data


def _quantizer(source: Source, recipe: Recipe, task: Task, data: Data) -> attempts.Quantizer:
    bits, weight_only = weight_scheme(recipe).weights.bits, is_weight_only(recipe)  # type: ignore[union-attr]
    if weight_only and not source.files.is_onnx:
        return WeightQuantizer(source.files, recipe, bits, source.scratch)
    network = source.network
    from .integers import IntegerQuantizer

    feeds = [] if weight_only else [partial(task.feed, each) for each in data.calibration]
    return IntegerQuantizer(network, recipe, bits, feeds, source.is_stage)


def _judge(result: dict[str, Any], recipe: Recipe, data: Data, raised: list[str]) -> None:
    if data.is_made_up or not (figures := result.get("fidelity")):
        return
    if recipe.max_drop is not None:
        result["budget"] = {"max_drop": recipe.max_drop, "met": figures["drop"] <= recipe.max_drop, "raised": raised}
        if not result["budget"]["met"]:
            raise BudgetError(
                f"The best attempt loses {figures['drop']:.2f} {figures['drop_unit']} on held-out data, and the "
                f"budget is {recipe.max_drop:g}. Give more calibration data, allow more, or use more bits.",
                result,
            )
    elif fidelity.distance(figures) > attempts.NONSENSE_PAST:
        raise BudgetError(
            f"The quantized model is {fidelity.distance(figures):.0f}% away from float ({figures['task']}), so it was "
            "not written. Calibrate on data like the evaluation data, or use more bits.",
            result,
        )


def run(source: Source, recipe: Recipe, data: Data, folder: Path, verify: bool) -> dict[str, Any]:
    """Fills `folder` but for the report's own files, and returns the report."""
    task = source.task(recipe)
    quantizer = _quantizer(source, recipe, task, data)
    if not quantizer.layers:
        reason = next(iter(quantizer.float_layers.values()), "it has no convolution, matmul or embedding weight")
        raise QuantizationError(f"There is nothing to quantize ({reason}). Check the model and the patterns.")
    raised = attempts.to_raise(quantizer, task, data.calibration, recipe.max_drop, source.is_stage)
    layers = {name: layer for name, layer in quantizer.layers.items() if name not in raised}
    files = quantizer.write(folder, layers)
    for path in source.files.companions:
        shutil.copyfile(path, folder / path.name)
    digest = xxhash.xxh3_128("".join(each.key for each in data.calibration).encode()).hexdigest()
    manifest = GraphManifest(
        engine="onnxruntime" if files.is_onnx else "paddle_static",
        recipe=for_the_record(recipe) | ({"algorithm": "rtn"} if is_weight_only(recipe) else {}),
        layers={name: each for name in quantizer.layers if (each := layers.get(name) or quantizer.fallback(name))},
        float_layers=quantizer.float_layers
        | {name: "quantizing it moves the output too far" for name in raised if not quantizer.fallback(name)},
        errors={name: float(f"{quantizer.errors[name]:.4g}") for name in layers},
        notes=data.notes + quantizer.notes,
        source={"name": str(source.files.program), "fingerprint": source.files.fingerprint()},
        calibration={"samples": len(data.calibration), "fingerprint": digest} if data.calibration else None,
        fingerprint=files.fingerprint(),
        files=sorted({MANIFEST_NAME, *REPORT_FILES, *(path.name for path in folder.iterdir())}),
    )
    manifest.write(folder)
    del quantizer
    result = report.facts(files, manifest, source.files)
    if verify or recipe.max_drop is not None:
        report.prove(files, source, task, data, result, timed=verify)
        _judge(result, recipe, data, raised)
    return result
