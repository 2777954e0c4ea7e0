"""A report, for people or as JSON."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import IO

from ..errors import BudgetError
from ..evaluation.comparison import comparison, fidelity_rows, size_text
from ..evaluation.report import ExportReport, Report
from ..evaluation.summary import details, outcome_lines, scheme_text
from ..evaluation.verdict_text import opening_lines


def print_report(report: Report, as_json: bool, out: IO[str]) -> None:
    if as_json:
        print(json.dumps(report.as_json(), indent=2), file=out)
        return
    _print_summary(report, opening_lines(report), out)


def _print_summary(report: Report, opening: Iterable[str], out: IO[str]) -> None:
    paragraphs = [opening, _table_lines(report), (line.english for line in details(report))]
    print("\n\n".join(filter(None, map("\n".join, paragraphs))), file=out)


def _table_line(title: str, exact: str, rounded: str, change: str = "") -> str:
    return f"{title:<16}{exact:>12}{rounded:>12}   {change}".rstrip()


def _table_lines(report: Report) -> Iterator[str]:
    is_compared = report.size.float_bytes is not None
    if is_compared:
        yield _table_line("", "float", "quantized")
    for row in comparison(report):
        yield _table_line(row.metric.title.english, row.exact, row.rounded, row.change.english)
        if is_compared and row.metric.meaning.english:
            yield f"  {row.metric.meaning.english}"


@contextlib.contextmanager
def printing_failures(as_json: bool, out: IO[str]) -> Iterator[None]:
    """A result that is too far from float is not written, but its figures are shown."""
    try:
        yield
    except BudgetError as error:
        if as_json:
            print(json.dumps(error.report, indent=2), file=out)
        elif error.report:
            report = Report.model_validate(error.report)
            opening = f"No model was written. These are the figures of the best attempt at {report.source or 'it'}."
            _print_summary(report, [opening], out)
        raise


def print_layers(report: Report, out: IO[str]) -> None:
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
    if report.fidelity:
        figures = (f"{row.rounded} {row.metric.title.english.lower()}" for row in fidelity_rows(report.fidelity))
        print(f"Reloaded and compared: {', '.join(figures)}", file=out)
    for line in outcome_lines(report):
        print(line.english, file=out)


def print_table(reports: Mapping[str, Report], as_json: bool, out: IO[str]) -> None:
    """A row for each result."""
    if as_json:
        documents = [{"model": name, **report.as_json()} for name, report in reports.items()]
        print(json.dumps(documents, indent=2), file=out)
        return
    rows = [_cells(name, report) for name, report in reports.items()]
    header = {title: title for row in rows for title in row}  # results need not have the same columns
    rows.insert(0, header)
    widths = {title: max(len(row.get(title, "")) for row in rows) for title in header}
    for row in rows:
        cells = [row.get(title, "").ljust(width) for title, width in widths.items()]
        print("  ".join(cells).rstrip(), file=out)


def _cells(name: str, report: Report) -> dict[str, str]:
    """One result's row, by the titles of its columns."""
    cells = {"Model": name, "Scheme": scheme_text(report)}
    for row in comparison(report):
        if row.metric.title.english:
            cells[row.metric.title.english] = row.rounded
    if report.speed:
        cells["Speed over float"] = f"{report.speed.speedup:.1f} times"
    if report.verdict:
        cells["Loss"] = ", on ".join([report.verdict.loss, *report.verdict.doubts[:1]])
    return cells
