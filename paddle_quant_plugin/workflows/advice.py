"""Suggests the command to try after a quantization: one that lowers the loss, gains speed, or evaluates better.

A result is a quantized model's folder. Nothing is suggested for a good result that was evaluated on sound data. A
remedy is a change of the recipe's options.

The remedy for loss and for slowness alike is the scheme `auto`, which measures its own candidates. What is suggested
after `auto` leads away from it for good, and `qat` is suggested only once, so following advice always ends.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import plugins
from ..evaluation.report import Goal, Report, Verdict
from ..evaluation.speed import judge_speed
from ..evaluation.tasks import LANGUAGE_MODEL
from ..numerics.schemes import AUTO
from ..plugin_api import Location
from ..recipe import KV_INT8, Recipe, recipe_record
from ..result_files import YOUR_DATA
from ..runtime.shell import command_text
from .data import MAX_GRAPH_SAMPLES

_PROGRAM = "paddle-quant"
# `auto` chooses these itself.
_FORMAT_OPTIONS = ("algorithm", "group_size", "rotate", "symmetric", "static_kv", "max_drop", "max_size")
_NEVER_SUGGESTED = ("algorithm", "bits")  # a scheme's default algorithm is best, and `bits` needs a recipe file
_FEW_CALIBRATION_SAMPLES = 32
_UNFIT_DATA = frozenset(("no prompts", "long texts", "poor labels"))  # a poor grade may then be the data's fault
_EVALUATION_LIMITS = ("eval_samples", "eval_seqlen")
_CALIBRATION_LIMITS = ("calib_samples", "calib_seqlen")

Options = Mapping[str, Any]


@dataclass(frozen=True)
class CommandLine:
    """A quantization that was asked for on the command line.

    The model at `location` was quantized into the folder `result`, and perhaps evaluated with `eval_options`.
    """

    location: Location
    result: Path
    eval_options: Options = field(default_factory=dict)

    def training_command(self, options: Options) -> str:
        """Returns the command that trains the model in the last run's format, on data that was or is to be named."""
        changes = {"train": options["calib"] or YOUR_DATA} | _defaults(("calib", "observer", *_CALIBRATION_LIMITS))
        return self.quantize_command(options, changes, "qat")

    def quantize_command(self, options: Options, changes: Options, verb: str = "quantize") -> str:
        """Returns the command that quantizes the model again, with changes to the last run's `options`."""
        location = self.location
        where = {"subfolder": location.subfolder, "adapter": location.adapter, "source": location.hub}
        work_dir = f"{os.path.normpath(self.result)}-{changes.get('scheme', 'qat' if verb == 'qat' else 'next')}"
        eval_limits = {name: value for name, value in self.eval_options.items() if name in _EVALUATION_LIMITS}
        changed = {**options, **eval_limits, **_non_default(self.eval_options), **changes}
        chosen = {"scheme": changed["scheme"]} | _non_default(changed | where) | {"work_dir": work_dir}
        return command_text([_PROGRAM, verb, location.model, *_format_flags(chosen)])


class Keyword:
    """A quantization that was asked for by the keyword `quantize=` of PaddleNLP, PaddleX or PaddleOCR."""

    def quantize_command(self, options: Options, changes: Options) -> str:
        """Returns the value of `quantize=` to try next.

        The user's data may be in memory, where it cannot be quoted, so the unchanged options are shown as `...`.
        """
        changed = {name: value for name, value in changes.items() if value != options.get(name)}
        if options["algorithm"] == getattr(plugins.registry("schemes").get(options["scheme"]), "algorithm", None):
            changed.pop("algorithm", None)  # the report names the scheme's own algorithm, where the user named none
        shown = {"scheme": options["scheme"]} | changed
        has_others = any(name not in shown for name in _non_default(options))
        entries = [f"{_python_literal(name)}: {_python_literal(value)}" for name, value in shown.items()]
        return "quantize={" + ", ".join(entries) + (", ...}" if has_others else "}")


Invocation = CommandLine | Keyword


def _defaults(names: Sequence[str]) -> dict[str, Any]:
    return {name: Recipe.model_fields[name].default for name in names}


def _python_literal(value: object) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)


def _non_default(options: Options) -> dict[str, Any]:
    """Returns the options that a suggested command has to spell out."""
    base = recipe_record(Recipe()) | {"subfolder": "", "source": "auto"}
    return {name: value for name, value in options.items() if name not in _NEVER_SUGGESTED and value != base.get(name)}


def _format_flags(options: Options) -> Iterator[str]:
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, bool):
            yield from [flag] * value
            continue
        for each in value if isinstance(value, list) else [value]:
            yield flag
            yield f"{each:g}" if isinstance(each, float) else str(each)


def advise(report: Report, invocation: Invocation) -> None:
    """Adds the next command to the report's verdict, if there is one to give."""
    verdict = report.verdict
    assert verdict
    suggestion = _suggest(report, verdict, invocation)
    if suggestion:
        verdict.goal, verdict.next_command = suggestion


def _suggest(report: Report, verdict: Verdict, invocation: Invocation) -> tuple[Goal, str] | None:
    """Returns the goal to pursue next and the command for it, or None if there is nothing to suggest."""
    if verdict.loss == "unknown" or _UNFIT_DATA.intersection(verdict.doubts):
        return "check", _evaluation_command(report, invocation)
    if verdict.loss in ("noticeable", "serious"):
        if isinstance(invocation, CommandLine) and _is_worth_training(report):
            return "fidelity", invocation.training_command(report.recipe)
        changes = _fidelity_remedy(report)
        if changes is None:
            return None
        wider_check = _defaults(_EVALUATION_LIMITS) if "little data" in verdict.doubts else {}
        return "fidelity", invocation.quantize_command(report.recipe, {**changes, **wider_check})
    if report.runtime and plugins.has_slow_kernels():
        return "speed", f"{_PROGRAM} doctor"
    changes = _speed_remedy(report)
    if changes:
        return "speed", invocation.quantize_command(report.recipe, changes)
    is_unsettled = verdict.doubts and (verdict.doubts != ["close call"] or verdict.samples_needed)
    return ("check", _evaluation_command(report, invocation)) if is_unsettled else None


def _evaluation_command(report: Report, invocation: Invocation) -> str:
    """Returns the command that evaluates the result on data that the user has yet to name."""
    needed = report.verdict.samples_needed if report.verdict and "close call" in report.verdict.doubts else None
    if _is_static_graph(report) and (needed or 0) <= MAX_GRAPH_SAMPLES:
        needed = None  # so many are read anyway, and the option would only leave out the rest
    if isinstance(invocation, CommandLine):
        count = ["--eval-samples", str(needed)] if needed else []
        return command_text([_PROGRAM, "eval", str(invocation.result), "--eval", YOUR_DATA, *count])
    changes = {"eval": YOUR_DATA} | _defaults(_EVALUATION_LIMITS) | {"eval_samples": needed}
    return invocation.quantize_command(report.recipe, changes)


def _is_static_graph(report: Report) -> bool:
    """Returns whether the model, or any model of a pipeline, is a Paddle program or an ONNX graph."""
    return any(part.engine for part in (report, *report.stages.values()))


def _weight_scheme(report: Report) -> str:
    return str(report.recipe["scheme"]).removesuffix(f"+{KV_INT8}")


def _change_scheme(report: Report, scheme: str) -> dict[str, Any]:
    """Returns the change to another weight scheme. An int8 KV cache is kept."""
    return {"scheme": report.recipe["scheme"].replace(_weight_scheme(report), scheme, 1)}


def _to_auto(report: Report) -> dict[str, Any]:
    """Returns the change to `auto`. A static graph keeps its static activations, which say where it is deployed."""
    changes = _change_scheme(report, AUTO.name) | _defaults(_FORMAT_OPTIONS) | _more_calibration(report.recipe)
    if not _is_static_graph(report):
        return changes | {"static_activations": False}
    is_calibrated = any(part.calibration for part in (report, *report.stages.values()))
    return changes if is_calibrated else changes | {"calib": YOUR_DATA}


def _is_worth_training(report: Report) -> bool:
    """Returns whether `qat` is known to gain much, and more bits are no way out.

    That holds for a language model whose format is set by another engine or by a size, as docs/training.md shows.
    """
    recipe = report.recipe
    is_language_model = report.fidelity is not None and report.fidelity.task == LANGUAGE_MODEL.name
    is_bound = recipe["static_activations"] or recipe["max_size"] is not None or recipe.get("export_to") == "awq"
    return (
        is_language_model and is_bound and not (report.training or recipe["static_kv"] or "QAT" in recipe["algorithm"])
    )


def _fidelity_remedy(report: Report) -> Options | None:
    """Returns a change of options that lowers the loss, if there is one."""
    recipe = report.recipe
    scheme = _weight_scheme(report)
    if scheme in (KV_INT8, "w16"):
        return {"static_kv": False} if recipe["static_kv"] else None
    if (format := recipe.get("export_to")) and "scheme" in plugins.lookup("exporters", format).options:
        # `auto` would choose the format's one scheme again. ONNX Runtime has finer activation scales than oneDNN.
        return {"export_to": "onnx", "static_activations": False} if format == "paddle-int8" else None
    if _is_static_graph(report) and scheme == "w8a16":
        return {"scheme": "w16"}
    if scheme != AUTO.name or recipe["max_drop"] is not None or recipe["max_size"] is not None:
        return _to_auto(report)
    if not _is_static_graph(report):
        return {"scheme": AUTO.name, "static_kv": False} if recipe["scheme"] != scheme else None
    # Each model of the pipeline is within its own limit, or `auto` was held to other data.
    if recipe["calib"] is None:
        return {"calib": YOUR_DATA}
    return {"scheme": "w16", "static_activations": False}


def _more_calibration(recipe: Options) -> dict[str, Any]:
    """Returns the change back to the default amount of calibration data, if the user asked for very little."""
    count = recipe["calib_samples"]
    return _defaults(_CALIBRATION_LIMITS) if count is not None and count < _FEW_CALIBRATION_SAMPLES else {}


def _speed_remedy(report: Report) -> Options | None:
    """Returns a change of options that speeds up a result which is no faster than float, if one is known to.

    A model in w16 gets none, since fewer bits were advised against.
    """
    if report.speed is None or judge_speed(report.speed) not in ("slower", "level"):
        return None
    return _to_auto(report) if _weight_scheme(report) == "w8a16" else None
