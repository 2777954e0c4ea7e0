"""The files that tell how a result was made and how good it is. The page needs no other file and runs no script."""

import functools
import itertools
import logging
import os
from pathlib import Path

import jinja2

from ..result_files import LOG_NAME, PAGE_NAME, REPORT_NAME
from ..runtime.json_io import write_json
from .comparison import comparison
from .privacy import shows_users_samples
from .report import LayerReport, Report
from .summary import details
from .verdict_text import grounds, headline, invitation

_log = logging.getLogger(__name__)

_TEMPLATE = Path(__file__).with_name("report.html.jinja")
_GENERATOR = b'<meta name="generator" content="paddle-quant-plugin">'
_HEAD_BYTES = 1000
_OWNER_ONLY = 0o600


def write_report(folder: Path, report: Report, log: str) -> None:
    """The `report` holds nothing of the user's. The log's first line is the command that reproduces the result."""
    command = log.partition("\n")[0]
    write_json(folder / REPORT_NAME, report.as_json())
    (folder / PAGE_NAME).write_text(_page(report, command), encoding="utf-8", errors="backslashreplace")
    (folder / LOG_NAME).write_text(log, encoding="utf-8", errors="backslashreplace")


def write_samples_page(folder: Path, report: Report, log: str) -> Path | None:
    """Writes the whole report beside a result's folder, if it shows any of the user's samples."""
    try:
        path = _samples_page_of(folder)
        path.unlink(missing_ok=True)  # it is about an earlier result
        if not shows_users_samples(report):
            return None
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _OWNER_ONLY)
        with open(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(_page(report, log.partition("\n")[0]))
    except OSError as error:
        _log.warning("The result is complete, but the page with your samples cannot be written: %s.", error)
        return None
    return path


def _samples_page_of(folder: Path) -> Path:
    """Returns the first of its names that no file of the user's has."""
    endings = itertools.chain(["samples"], (f"samples-{number}" for number in itertools.count(2)))
    paths = (folder.with_name(f"{folder.name}-{ending}.html") for ending in endings)
    return next(path for path in paths if not os.path.lexists(path) or _is_our_page(path))


def _is_our_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _GENERATOR in file.read(_HEAD_BYTES)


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
