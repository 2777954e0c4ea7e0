"""A report, for people or as JSON."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import IO, Any

from ..errors import BudgetError
from ..evaluation.report import Report
from ..evaluation.summary import Row, comparison, details, scheme_text, size_text

_HEADER = Row("", "float", "quantized")


def print_report(report: Report, as_json: bool, out: IO[str]) -> None:
    if as_json:
        print(json.dumps(report.as_json(), indent=2), file=out)
        return
    rows = list(comparison(report))
    if report.size.float_bytes is not None:
        rows.insert(0, _HEADER)
    for row in rows:
        print(f"{row.title:<16}{row.exact:>12}{row.rounded:>12}   {row.change}".rstrip(), file=out)
    print(file=out)
    for line in details(report):
        print(line, file=out)


@contextlib.contextmanager
def printing_failures(as_json: bool, out: IO[str]) -> Iterator[None]:
    """A result that is too far from float is not written, but its figures are shown."""
    try:
        yield
    except BudgetError as error:
        if as_json:
            print(json.dumps(error.report, indent=2), file=out)
        elif error.report:
            print_report(Report.model_validate(error.report), as_json, out)
        raise


def print_layers(report: Report, out: IO[str]) -> None:
    for name, layer in report.per_layer.items():
        error = "" if layer.error is None else f"error {layer.error:.2%}"
        print(f"{name:<56} int{layer.bits}  {error}".rstrip(), file=out)
    for name, reason in report.float_layers.items():
        print(f"{name:<56} float {reason}", file=out)


def print_export(report: Mapping[str, Any], as_json: bool, out: IO[str]) -> None:
    """An exporter's report has whichever of these keys it chooses."""
    if as_json:
        print(json.dumps(report, indent=2), file=out)
        return
    if "bytes" in report:
        print(f"Weights: {size_text(report['bytes'])}", file=out)
    check = report.get("check") or {}
    if "relative_error" in check:
        agreement = f", {check['agreement']:.2%} agreement" if "agreement" in check else ""
        print(f"Reloaded and compared: {check['relative_error']:.2%} output error{agreement}", file=out)
    for name, reason in report.get("float_layers", {}).items():
        print(f"In float: {name} ({reason})", file=out)
    for note in report.get("notes", ()):
        print(f"Note: {note}", file=out)
    print(f"Wrote {report['work_dir']}", file=out)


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
        if row.title:
            cells[row.title] = row.rounded
    if report.speed:
        cells["Speed over float"] = f"{report.speed.speedup:.1f}"
    return cells
