"""Prints reports, as text or as JSON."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO

from ..errors import BudgetError
from ..evaluation.report import ExportReport, Report, count_widths
from ..evaluation.summary import (
    candidate_rows,
    comparison_rows,
    describe_spread,
    detail_lines,
    fidelity_rows,
    layer_lines,
    note_lines,
)
from ..evaluation.text import size_text
from ..evaluation.wording import opening_lines

_SHOWN_OPTIONS = {"rotate": "rotated", "static_activations": "static"}


def print_report(report: Report, as_json: bool, out: IO[str]) -> None:
    print(json.dumps(report.as_json(), indent=2) if as_json else _summary(report, opening_lines(report)), file=out)
    if report.export and not as_json:
        print(f"\nExported as {report.export.format}:", file=out)
        print_export(report.export, as_json, out)


def _summary(report: Report, opening: Iterable[str]) -> str:
    """Returns a report as text: the `opening` lines, the table that compares the two models, and the details."""
    paragraphs = [
        opening,
        _table_lines(report),
        _candidate_lines(report),
        (line.english for line in detail_lines(report)),
    ]
    return "\n\n".join(filter(None, map("\n".join, paragraphs)))


def _table_line(title: str, reference: str, quantized: str, change: str = "") -> str:
    return f"{title:<17}{reference:>11}{quantized:>12}   {change}".rstrip()


def _table_lines(report: Report) -> Iterator[str]:
    is_compared = report.size.float_bytes is not None
    if is_compared:
        yield _table_line("", "float", "quantized")
    for row in comparison_rows(report):
        yield _table_line(row.title.english, row.reference, row.quantized, row.change.english)
        if is_compared and row.meaning.english:
            yield f"  {row.meaning.english}"


def _candidate_lines(report: Report) -> Iterator[str]:
    if report.budget and len(report.budget.candidates) > 1:
        yield from _align([[cell.english for cell in row] for row in candidate_rows(report.budget)])


def _align(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@contextlib.contextmanager
def printing_failures(as_json: bool, out: IO[str]) -> Iterator[None]:
    """If the block raises a BudgetError, prints the best attempt's figures and raises the error again."""
    try:
        yield
    except BudgetError as error:
        if as_json:
            print(json.dumps(error.report, indent=2), file=out)
        elif error.report:
            report = Report.model_validate(error.report)
            opening = "No model was written. These are the figures of the nearest that it could come."
            print(_summary(report, [opening]), file=out)
        raise


def print_layers(report: Report, out: IO[str]) -> None:
    for name, stage in report.stages.items():
        print(f"{name}:", file=out)
        print_layers(stage, out)
    for name, layer in report.per_layer.items():
        error = "" if layer.error is None else f"error {layer.error:.2%}"
        print(f"{name:<56} int{layer.bits}  {error}".rstrip(), file=out)
    for name, reason in report.float_layers.items():
        print(f"{name:<56} float {reason}", file=out)


def print_export(report: ExportReport, as_json: bool, out: IO[str]) -> None:
    if as_json:
        print_report(report, as_json, out)
        return
    if report.bytes is not None:
        print(f"Weights: {size_text(report.bytes)}", file=out)
    if report.speed:
        spread = describe_spread(report.speed).english
        print(f"Speed: {report.speedup:.1f} times {report.speed.baseline} {spread}", file=out)
        if shape := report.speed.sample_shape:
            print(f"  Timed on a batch of {' x '.join(map(str, shape))}.", file=out)
    if report.fidelity:
        figures = (f"{row.quantized} {row.title.english.lower()}" for row in fidelity_rows(report.fidelity))
        print(f"Against the quantized model, whose own loss comes on top: {', '.join(figures)}", file=out)
    if inputs := getattr(report, "inputs", None):
        print(f"Inputs: {', '.join(inputs)}", file=out)
    for line in (*layer_lines(report), *note_lines(report)):
        print(line.english, file=out)


def print_reports(reports: Mapping[str, Report], as_json: bool, out: IO[str]) -> None:
    """Prints the report of one quantized model, or a table with a row for each of several."""
    if len(reports) == 1:
        print_report(next(iter(reports.values())), as_json, out)
        return
    if as_json:
        documents = [{"model": name, **report.as_json()} for name, report in reports.items()]
        print(json.dumps(documents, indent=2), file=out)
        return
    rows = [_row_cells(name, report) for name, report in reports.items()]
    header = {title: title for row in rows for title in row}  # the models need not have the same columns
    print("\n".join(_align([[row.get(title, "") for title in header] for row in (header, *rows)])), file=out)


def _row_cells(name: str, report: Report) -> dict[str, str]:
    """Returns the cells of one model's row, by the titles of their columns."""
    options = [word for option, word in _SHOWN_OPTIONS.items() if report.recipe.get(option)]
    cells = {"Model": name, "Scheme": " ".join([str(report.recipe.get("scheme")), *options])}
    parts = [report, *report.stages.values()]
    bits = [layer.bits for part in parts for layer in part.per_layer.values()]
    widths = count_widths(bits, sum(len(part.float_layers) for part in parts))
    cells["Layers"] = ", ".join(f"{count} {width}" for width, count in widths.items())
    if report.runtime:
        cells["Path"] = report.runtime.path
    cells |= {row.title.english: row.quantized for row in comparison_rows(report) if row.title.english}
    if report.speed and report.speed.speedup:
        cells["Speed over float"] = f"{report.speed.speedup:.1f} times {describe_spread(report.speed).english}"
    elif report.speed:
        cells["Its spread"] = describe_spread(report.speed).english
    if report.verdict:
        cells["Loss"] = ", on ".join([report.verdict.loss, *report.verdict.doubts[:1]]).replace("on close", "a close")
    return cells
