"""report.html: a report as one page, which needs no other file and runs no script."""

from pathlib import Path
from typing import Any

import jinja2

from .summary import comparison, details

_TEMPLATE = Path(__file__).with_name("report.html.jinja")


def render(report: dict[str, Any], command: str) -> str:
    parts = {"": report} | report.get("stages", {})
    layers = {
        f"{stage} {name}".strip(): x for stage, part in parts.items() for name, x in part.get("per_layer", {}).items()
    }
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(
        _TEMPLATE.read_text("utf-8")
    )
    return template.render(
        source=report.get("source") or "A model",
        scheme=report["recipe"].get("scheme"),
        rows=[row for row in comparison(report) if row[1] != "float"],
        details=list(details(report)),
        layers=layers,
        largest=max((each["error"] or 0 for each in layers.values()), default=0),
        examples=[each for part in parts.values() for each in part.get("fidelity", {}).get("examples", ())],
        command=command,
    )
