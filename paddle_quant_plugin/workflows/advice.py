"""What to try next, unless a result is good and its check has shown that."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .. import plugins
from ..evaluation.report import Aim, Report, Verdict
from ..evaluation.speed import NO_FASTER, SLOWER
from ..host import Location
from ..recipe import KV_INT8, Recipe, recipe_record
from ..result_files import YOUR_DATA
from ..runtime.shell import command_text
from .backend import Invocation

PROGRAM = "paddle-quant"
_USUAL_MAX_DROP = 2.0
_FEWEST_BITS_OF_INT8 = 7  # a graph's dense weights leave one bit free
_FOUR_BIT_OPTIONS = {"group_size": None, "symmetric": False, "max_size": None}
_WITHOUT_FLAG = ("algorithm", "bits")  # the scheme's own algorithm is its best, and `bits` needs a recipe file
_FEW_CALIBRATION_SAMPLES = 32
_UNFIT_DATA = frozenset(("no prompts", "long texts"))  # a poor grade may then be the data's fault
_LIMITS_OF_CHECK = ("eval_samples", "eval_seqlen")
_LIMITS_OF_CALIBRATION = ("calib_samples", "calib_seqlen")

Options = Mapping[str, Any]


@dataclass(frozen=True)
class CommandLine(Invocation):
    """`location` is the float model's. `result` was made from it, and then perhaps checked with `later_options`."""

    location: Location
    result: Path
    later_options: Options = field(default_factory=dict)

    def to_quantize(self, options: Options, changes: Options) -> str:
        location = self.location
        where = {"subfolder": location.subfolder, "adapter": location.adapter, "source": location.hub}
        work_dir = f"{os.path.normpath(self.result)}-{changes.get('scheme', 'next')}"
        later_limits = {name: value for name, value in self.later_options.items() if name in _LIMITS_OF_CHECK}
        changed = {**options, **later_limits, **_unusual(self.later_options), **changes}
        chosen = {"scheme": changed["scheme"]} | _unusual(changed | where) | {"work_dir": work_dir}
        return command_text([PROGRAM, "quantize", location.model, *_flags(chosen)])

    def to_check(self, report: Report) -> str:
        if report.stages:  # `eval` takes no pipeline
            return self.to_quantize(report.recipe, _on_your_data())
        return command_text([PROGRAM, "eval", str(self.result), "--eval", YOUR_DATA])


@dataclass(frozen=True)
class Keyword(Invocation):
    """For `quantize=`. Its data may be in memory, so the options that stay are not spelled out."""

    def to_quantize(self, options: Options, changes: Options) -> str:
        changed = {name: value for name, value in changes.items() if value != options.get(name)}
        kept = {"scheme": options["scheme"]} | changed
        has_others = any(name not in kept for name in _unusual(options))
        entries = [f"{json.dumps(name)}: {_literal(value)}" for name, value in kept.items()]
        return "quantize={" + ", ".join(entries) + (", ...}" if has_others else "}")

    def to_check(self, report: Report) -> str:
        return self.to_quantize(report.recipe, _on_your_data())


def _defaults_of(names: Sequence[str]) -> dict[str, Any]:
    usual = recipe_record(Recipe())
    return {name: usual[name] for name in names}


def _on_your_data() -> Options:
    return {"eval": YOUR_DATA} | _defaults_of(_LIMITS_OF_CHECK)


def _literal(value: object) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)


def _unusual(options: Options) -> dict[str, Any]:
    usual = recipe_record(Recipe()) | {"subfolder": "", "source": "auto"}
    return {name: value for name, value in options.items() if name not in _WITHOUT_FLAG and value != usual.get(name)}


def _flags(options: Options) -> Iterator[str]:
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, bool):
            yield from [flag] * value
            continue
        for each in value if isinstance(value, list) else [value]:
            yield flag
            yield f"{each:g}" if isinstance(each, float) else str(each)


class Suggestion(NamedTuple):
    aim: Aim
    command: str


def advise(report: Report, invocation: Invocation) -> None:
    """Adds the next command to the report's verdict, if there is one to give."""
    verdict = report.verdict
    assert verdict
    step = _next_step(report, verdict, invocation)
    if step:
        verdict.aim, verdict.next_command = step


def _next_step(report: Report, verdict: Verdict, invocation: Invocation) -> Suggestion | None:
    if verdict.loss == "unknown" or _UNFIT_DATA.intersection(verdict.doubts):
        return Suggestion("check", invocation.to_check(report))
    if verdict.loss in ("noticeable", "serious"):
        changes = _for_graph(report, verdict) if _is_graph(report) else _for_dynamic_model(report, verdict)
        if changes is None:
            return None
        wider_check = _defaults_of(_LIMITS_OF_CHECK) if "little data" in verdict.doubts else {}
        return Suggestion("fidelity", invocation.to_quantize(report.recipe, {**changes, **wider_check}))
    if report.runtime and plugins.has_slow_kernels():
        return Suggestion("speed", f"{PROGRAM} doctor")
    changes = _for_speed(report)
    if changes:
        return Suggestion("speed", invocation.to_quantize(report.recipe, changes))
    return Suggestion("check", invocation.to_check(report)) if verdict.doubts else None


def _is_graph(report: Report) -> bool:
    return any(part.engine for part in (report, *report.stages.values()))


def _scheme_of(report: Report) -> str:
    """Of the weights."""
    return str(report.recipe["scheme"]).removesuffix(f"+{KV_INT8}")


def _in_scheme(report: Report, scheme: str) -> dict[str, Any]:
    cache = f"+{KV_INT8}" if str(report.recipe["scheme"]).endswith(f"+{KV_INT8}") else ""
    return {"scheme": scheme + cache}


def _for_dynamic_model(report: Report, verdict: Verdict) -> Options | None:
    """The cheapest remedy comes first."""
    recipe = report.recipe
    more_calibration = _more_calibration(recipe)
    if recipe["static_activations"] or recipe["static_kv"]:
        return {"static_activations": False, "static_kv": False} | more_calibration
    if _scheme_of(report) == KV_INT8:
        return None
    is_harmed_by_training = report.training and verdict.loss == "serious"
    if recipe["algorithm"] == "rtn" or is_harmed_by_training or more_calibration:
        return {"algorithm": "auto"} | more_calibration
    layers = [layer for part in (report, *report.stages.values()) for layer in part.per_layer.values()]
    if any(layer.bits < _FEWEST_BITS_OF_INT8 for layer in layers):
        return _at_the_same_size(report, verdict) or _in_scheme(report, "w8a8") | _FOUR_BIT_OPTIONS
    if _scheme_of(report) == "w8a8":
        return _in_scheme(report, "w8a16")
    return _with_budget(report, verdict)


def _more_calibration(recipe: Options) -> dict[str, Any]:
    count = recipe["calib_samples"]
    return _defaults_of(_LIMITS_OF_CALIBRATION) if count is not None and count < _FEW_CALIBRATION_SAMPLES else {}


def _at_the_same_size(report: Report, verdict: Verdict) -> Options | None:
    """Each takes off about a fifth of the loss, which does not mend a serious one."""
    if verdict.loss == "serious" or report.training:
        return None
    if report.recipe["calib"] is None:
        return {"calib": YOUR_DATA}
    return None if report.recipe.get("rotate") else {"rotate": True}


def _for_graph(report: Report, verdict: Verdict) -> Options | None:
    scheme = _scheme_of(report)
    if scheme == "w16":
        return None
    if scheme != "w8a8":
        return {"scheme": "w16"}
    if report.recipe["calib"] is None:
        return {"calib": YOUR_DATA}
    # A budget holds each stage of a pipeline to its own measure, and so not the whole to the one that was graded.
    budget = None if report.stages else _with_budget(report, verdict)
    weight_only = {"scheme": "w8a16", "max_drop": None, "static_activations": False}
    return _more_calibration(report.recipe) or budget or weight_only


def _with_budget(report: Report, verdict: Verdict) -> Options | None:
    """None if its budget was as tight already."""
    gauge = verdict.gauge
    max_drop = gauge.negligible if gauge and gauge.measure in ("labels", "answers") else _USUAL_MAX_DROP
    given = report.recipe["max_drop"]
    if given is not None and given <= max_drop:
        return None
    return {"max_drop": max_drop}


def _for_speed(report: Report) -> Options | None:
    if report.speed is None or report.speed.speedup >= NO_FASTER:
        return None
    scheme = _scheme_of(report)
    if not _is_graph(report):
        return _in_scheme(report, "w8a8") if scheme == "w8a16" else None
    if scheme != "w8a8":
        return {"scheme": "w8a8", "calib": report.recipe["calib"] or YOUR_DATA}
    return {"scheme": "w8a16", "static_activations": False} if report.speed.speedup < SLOWER else None
