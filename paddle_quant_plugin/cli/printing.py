"""A report, for people or as JSON."""

import json
from typing import IO, Any

from ..workflows.summary import comparison, details, size_text


def print_report(report: dict[str, Any], as_json: bool, out: IO[str]) -> None:
    if as_json:
        print(json.dumps(report, indent=2), file=out)
        return
    rows = (
        f"{title:<16}{exact:>12}{rounded:>12}   {change}".rstrip()
        for title, exact, rounded, change in comparison(report)
    )
    print(*rows, "", *details(report), sep="\n", file=out)


def print_export(report: dict[str, Any], as_json: bool, out: IO[str]) -> None:
    lines = [f"Weights: {size_text(report['bytes'])}"] if "bytes" in report else []
    if check := report.get("check"):
        agreement = f", {check['agreement']:.2%} agreement" if "agreement" in check else ""
        lines.append(f"Reloaded and compared: {check['relative_error']:.2%} output error{agreement}")
    lines += [f"In float: {name} ({reason})" for name, reason in report.get("float_layers", {}).items()]
    lines += [*(f"Note: {note}" for note in report.get("notes", ())), f"Wrote {report['work_dir']}"]
    print(json.dumps(report, indent=2) if as_json else "\n".join(lines), file=out)


def print_table(reports: dict[str, dict[str, Any]], as_json: bool, out: IO[str]) -> None:
    """A row for each result."""
    if as_json:
        print(json.dumps([{"model": name, **report} for name, report in reports.items()], indent=2), file=out)
        return
    rows = [
        {"Model": name, "Scheme": str(report["recipe"].get("scheme"))}
        | {title: rounded for title, _, rounded, _ in comparison(report) if title}
        | ({"Speed over float": f"{report['speed']['speedup']:.1f}"} if "speed" in report else {})
        for name, report in reports.items()
    ]
    widths = {title: max(len(row.get(title, "")) for row in (*rows, {title: title})) for each in rows for title in each}
    for row in ({title: title for title in widths}, *rows):
        print("  ".join(row.get(title, "").ljust(width) for title, width in widths.items()).rstrip(), file=out)
