"""The files that tell how a result was made and how good it is. The page needs no other file and runs no script."""

import functools
from pathlib import Path

import jinja2

from ..marks import LOG_NAME, PAGE_NAME, REPORT_NAME
from ..runtime.documents import write_json
from .comparison import comparison
from .report import LayerReport, Report
from .summary import details
from .verdict_text import grounds, headline, invitation

_TEMPLATE = Path(__file__).with_name("report.html.jinja")


def write_report(folder: Path, report: Report, log: str) -> None:
    """The log's first line is the command that reproduces the result."""
    command = log.partition("\n")[0]
    write_json(folder / REPORT_NAME, report.as_json())
    (folder / PAGE_NAME).write_text(_page(report, command), encoding="utf-8", errors="backslashreplace")
    (folder / LOG_NAME).write_text(log, encoding="utf-8", errors="backslashreplace")


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(_TEMPLATE.read_text("utf-8"))


def _page(report: Report, command: str) -> str:
    layers: dict[str, LayerReport] = {}
    examples = []
    for stage, part in ({"": report} | report.stages).items():
        layers |= {f"{stage} {name}".strip(): layer for name, layer in part.per_layer.items()}
        examples += [each for each in part.fidelity.examples if not each.picture] if part.fidelity else []
    pages = [each for each in report.fidelity.examples if each.picture] if report.fidelity else []

    verdict = report.verdict
    assert verdict
    return _template().render(
        source=report.source or "A model",
        scheme=report.recipe.get("scheme"),
        verdict=verdict,
        headline=headline(report, verdict),
        grounds=list(grounds(report, verdict)),
        invitation=invitation(verdict),
        rows=list(comparison(report)),
        details=list(details(report)),
        layers=layers,
        largest=max((layer.error or 0 for layer in layers.values()), default=0),
        examples=examples,
        pages=pages,
        command=command,
    )
