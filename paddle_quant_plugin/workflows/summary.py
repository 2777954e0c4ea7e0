"""A report in words, for the terminal and the page."""

from collections.abc import Iterator
from typing import Any

_LISTED = 4


def size_text(count: float) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:,.1f} kB"


def comparison(report: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    size, speed, fidelity = report["size"], report.get("speed") or {}, report.get("fidelity") or {}
    if "float_bytes" in size:
        yield "", "float", "quantized", ""
        yield "Weights", size_text(size["float_bytes"]), size_text(size["bytes"]), f"{size['ratio']:.2f} of the size"
    else:
        yield "Weights", size_text(size["bytes"]), "", ""
    for key, title in (
        ("tokens_per_second", "Decode tokens/s"),
        ("prompt_tokens_per_second", "Prompt tokens/s"),
        ("samples_per_second", "Samples/s"),
    ):
        if key in speed:
            exact = speed[f"float_{key}"]
            against = next(iter(speed.get("baselines", ())), "the speed")
            yield title, f"{exact:,.1f}", f"{speed[key]:,.1f}", f"{speed[key] / exact:.1f} times {against}"
    for engine, exact in list(speed.get("baselines", {}).items())[1:]:
        yield "", f"{exact:,.1f}", "", f"{speed['samples_per_second'] / exact:.1f} times {engine}"
    if "perplexity" in fidelity:
        yield (
            "Perplexity",
            f"{fidelity['float_perplexity']:,.2f}",
            f"{fidelity['perplexity']:,.2f}",
            f"{fidelity['drop']:+.2f}%",
        )
    if "accuracy" in fidelity:
        yield (
            "Accuracy",
            f"{fidelity['float_accuracy']:.2%}",
            f"{fidelity['accuracy']:.2%}",
            f"{0 - fidelity['drop']:+.2f} points",
        )
    for key, title, form in (
        ("kl", "KL from float", ".4f"),
        ("agreement", "Agreement", ".2%"),
        ("relative_error", "Output error", ".2%"),
    ):
        if key in fidelity:
            yield title, "", format(fidelity[key], form), ""


def details(report: dict[str, Any]) -> Iterator[str]:
    recipe, calibration = report["recipe"], report.get("calibration")
    data = ""
    if calibration:
        unit = "tokens" if "tokens" in calibration else "samples"
        data = f", calibrated on {calibration[unit]:,} {unit} of {recipe.get('calib') or 'built-in text'}"
    yield f"Scheme: {recipe.get('scheme')} by {recipe.get('algorithm')}{data}"
    if layers := report.get("layers"):
        yield "Layers: " + "; ".join(f"{count} in {kind}" for kind, count in layers.items())
    for kind, count in report.get("kv_cache", {}).items():
        scales = "static scales" if kind == "static" else "a scale per token and head"
        yield f"KV cache: int8 in {count} layers, with {scales}"
    by_reason: dict[str, list[str]] = {}
    for name, reason in report.get("float_layers", {}).items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
        yield f"In float: {', '.join(names[:_LISTED])}{more} ({reason})"
    if runtime := report.get("runtime"):
        yield f"Path: {runtime['path']} ({runtime['reason']}); kernels: {runtime['kernels']}"
    if engine := report.get("engine"):
        yield f"Engine: {engine}"
    for name, stage in report.get("stages", {}).items():
        yield f"{name}: " + "; ".join(f"{count} layers in {kind}" for kind, count in stage["layers"].items())
    if report.get("speed"):
        fidelity, threads = report["fidelity"], report["speed"]["threads"]
        samples = f"{fidelity['samples']} samples of {fidelity['data']}"
        yield f"Checked on {samples} ({fidelity['task']}), with {threads} thread(s)"
    if training := report.get("training"):
        yield f"Trained for {training['steps']} steps on {training['samples']:,} samples, by {training['loss']}"
    if budget := report.get("budget"):
        yield f"Budget: {'met' if budget['met'] else 'not met'}, with {len(budget['raised'])} layer(s) raised"
    yield from (f"Note: {note}" for note in report.get("notes", ()))
    if "work_dir" in report:
        yield f"Wrote {report['work_dir']}" + ("" if report.get("speed") else ", unchecked")
