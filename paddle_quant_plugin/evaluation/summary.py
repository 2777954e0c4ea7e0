"""A report in words, for the terminal and the page."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from .report import Fidelity, Report, Size, Speed

THE_MODEL = "the model's own weights"  # stands for the layer without a name
_LISTED_LAYERS = 4


class Row(NamedTuple):
    """A line of the table that compares the two models."""

    title: str
    exact: str = ""
    rounded: str = ""
    change: str = ""


def size_text(count: float) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:,.1f} kB"


def comparison(report: Report) -> Iterator[Row]:
    yield _size_row(report.size)
    if report.speed:
        yield from _speed_rows(report.speed)
    if report.fidelity:
        yield from _fidelity_rows(report.fidelity)


def _size_row(size: Size) -> Row:
    if size.float_bytes is None:
        return Row("Weights", rounded=size_text(size.bytes))
    return Row("Weights", size_text(size.float_bytes), size_text(size.bytes), f"{size.ratio:.2f} of the size")


def _speed_rows(speed: Speed) -> Iterator[Row]:
    baseline, *other_baselines = list(speed.baselines) or ["the speed"]
    rates = {
        "Decode tokens/s": (speed.float_tokens_per_second, speed.tokens_per_second),
        "Prompt tokens/s": (speed.float_prompt_tokens_per_second, speed.prompt_tokens_per_second),
        "Samples/s": (speed.float_samples_per_second, speed.samples_per_second),
    }
    for title, (exact, rounded) in rates.items():
        if exact and rounded:
            yield Row(title, f"{exact:,.1f}", f"{rounded:,.1f}", f"{rounded / exact:.1f} times {baseline}")
    for engine in other_baselines:
        exact = speed.baselines[engine]
        yield Row("", f"{exact:,.1f}", change=f"{(speed.samples_per_second or 0) / exact:.1f} times {engine}")


def _fidelity_rows(fidelity: Fidelity) -> Iterator[Row]:
    if fidelity.perplexity is not None:
        change = f"{fidelity.drop:+.2f}%"
        yield Row("Perplexity", f"{fidelity.float_perplexity:,.2f}", f"{fidelity.perplexity:,.2f}", change)
    if fidelity.accuracy is not None:
        change = f"{0 - fidelity.drop:+.2f} points"  # a bare minus would print no drop as -0.00
        yield Row("Accuracy", f"{fidelity.float_accuracy:.2%}", f"{fidelity.accuracy:.2%}", change)
    if fidelity.f1 is not None and fidelity.float_f1 is not None:
        change = f"{100 * (fidelity.f1 - fidelity.float_f1):+.2f} points"
        yield Row("F1", f"{fidelity.float_f1:.2%}", f"{fidelity.f1:.2%}", change)
    against_float = {
        "F1 against float": (fidelity.f1_agreement, ".2%"),
        "Cosine": (fidelity.cosine, ".4f"),
        "Top-5 overlap": (fidelity.top5_overlap, ".2%"),
        "Rank correlation": (fidelity.rank_correlation, ".4f"),
        "KL from float": (fidelity.kl, ".4f"),
        "Agreement": (fidelity.agreement, ".2%"),
        "Equal outputs": (fidelity.equal_outputs, ".2%"),
        "Edit distance": (fidelity.edit_distance, ".2%"),
        "Output error": (fidelity.relative_error, ".2%"),
    }
    for title, (figure, style) in against_float.items():
        if figure is not None:
            yield Row(title, rounded=format(figure, style))


def details(report: Report) -> Iterator[str]:
    yield _scheme_line(report)
    yield from _layer_lines(report)
    if report.runtime:
        yield f"Path: {report.runtime.path} ({report.runtime.reason}); kernels: {report.runtime.kernels}"
    if report.engine:
        yield f"Engine: {report.engine}"
    for name, stage in report.stages.items():
        yield f"{name}: " + "; ".join(f"{count} layers in {kind}" for kind, count in stage.layers.items())
        if stage.fidelity and not report.fidelity:
            figures = "; ".join(f"{row.title} {row.rounded}" for row in _fidelity_rows(stage.fidelity))
            yield f"{name}, on {stage.fidelity.samples} samples: {figures}"
    if report.fidelity:
        threads = f", with {report.speed.threads} thread(s)" if report.speed else ""
        fidelity = report.fidelity
        yield f"Checked on {fidelity.samples} samples of {fidelity.data} ({fidelity.task}){threads}"
    if report.training:
        training = report.training
        yield f"Trained for {training.steps} steps on {training.samples:,} samples, by {training.loss}"
    if report.budget:
        verdict = "met" if report.budget.met else "not met"
        yield f"Budget: {verdict}, with {len(report.budget.raised)} layer(s) promoted"
    for note in report.notes:
        yield f"Note: {note}"
    if report.work_dir is not None:
        yield f"Wrote {report.work_dir}" + ("" if _was_checked(report) else ", unchecked")


def _was_checked(report: Report) -> bool:
    return any(part.fidelity for part in (report, *report.stages.values()))


def scheme_text(report: Report) -> str:
    return str(report.recipe.get("scheme")) + (" rotated" if report.recipe.get("rotate") else "")


def _scheme_line(report: Report) -> str:
    line = f"Scheme: {scheme_text(report)} by {report.recipe.get('algorithm')}"
    if not report.calibration:
        return line
    unit, built_in = ("tokens", "built-in text") if "tokens" in report.calibration else ("samples", "built-in data")
    return f"{line}, calibrated on {report.calibration[unit]:,} {unit} of {report.recipe.get('calib') or built_in}"


def _layer_lines(report: Report) -> Iterator[str]:
    if report.layers:
        yield "Layers: " + "; ".join(f"{count} in {kind}" for kind, count in report.layers.items())
    for kind, count in (report.kv_cache or {}).items():
        scales = "static scales" if kind == "static" else "a scale per token and head"
        yield f"KV cache: int8 in {count} layers, with {scales}"

    by_reason = defaultdict(list)
    for name, reason in report.float_layers.items():
        by_reason[reason].append(name or THE_MODEL)
    for reason, names in by_reason.items():
        more = f" and {len(names) - _LISTED_LAYERS} more" if len(names) > _LISTED_LAYERS else ""
        yield f"In float: {', '.join(names[:_LISTED_LAYERS])}{more} ({reason})"
