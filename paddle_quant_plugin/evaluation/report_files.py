"""Writes report.json, report.html and the log. The HTML page needs no other file and runs no script.

A quantized folder may be shared, so its files hold neither the user's samples nor their paths. A second page, which
shows the samples, is written beside the folder.
"""

import difflib
import functools
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2

from ..result_files import LOG_NAME, PAGE_NAME, REPORT_NAME, redact_data_paths
from ..runtime.model_folders import write_json
from .report import LayerReport, Outline, Report
from .summary import candidate_rows, comparison_rows, detail_lines
from .text import size_text
from .wording import command_caption, explain_verdict, headline

_log = logging.getLogger(__name__)

_TEMPLATE = Path(__file__).with_name("report.html.jinja")
_GENERATOR = b'<meta name="generator" content="paddle-quant-plugin">'
_HEAD_BYTES = 1000
_OWNER_ONLY = 0o600
_LEAST_LIKENESS = 0.4  # of two readings of one line


def redact_report(report: Report) -> Report:
    """Returns a copy to store in the quantized folder. It keeps all figures, and examples only from built-in data."""
    copy = report.model_copy(deep=True)
    copy.recipe = redact_data_paths(report.recipe)
    copy.private_notes = []
    copy.stages = {name: redact_report(stage) for name, stage in report.stages.items()}
    if copy.fidelity and copy.fidelity.redacted_data:
        copy.fidelity.data = copy.fidelity.redacted_data
        copy.fidelity.examples = []
    return copy


def write_report(folder: Path, report: Report, log: str) -> None:
    """Writes a report, which the caller has redacted, and the log into a quantized folder.

    The log's first line is the command that reproduces the folder.
    """
    write_json(folder / REPORT_NAME, report.as_json())
    (folder / PAGE_NAME).write_text(_render_page(report, log), encoding="utf-8", errors="backslashreplace")
    (folder / LOG_NAME).write_text(log, encoding="utf-8", errors="backslashreplace")


def write_samples_page(folder: Path, report: Report, log: str) -> str | None:
    """Writes the unredacted report as a page beside the quantized folder, and returns the page's path.

    It returns None if the report shows none of the user's samples, or if the page cannot be written.
    """
    fidelities = [part.fidelity for part in (report, *report.stages.values()) if part.fidelity]
    try:
        path = _samples_page_path(folder)
        path.unlink(missing_ok=True)  # an existing page describes an earlier model
        if not any(fidelity.redacted_data and fidelity.examples for fidelity in fidelities):
            return None
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _OWNER_ONLY)
        with open(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(_render_page(report, log))
    except OSError as error:
        _log.warning("The result is complete, but the page with your samples cannot be written: %s.", error)
        return None
    return str(path)


def _samples_page_path(folder: Path) -> Path:
    """Returns the first of FOLDER-samples.html, FOLDER-samples-2.html and so on that is free or is our own page."""
    endings = itertools.chain(["samples"], (f"samples-{index}" for index in itertools.count(2)))
    paths = (folder.with_name(f"{folder.name}-{ending}.html") for ending in endings)
    return next(path for path in paths if not os.path.lexists(path) or _is_our_page(path))


def _is_our_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _GENERATOR in file.read(_HEAD_BYTES)


def _split_at_differences(text: str, other: str) -> Iterator[tuple[str, bool]]:
    """Yields a text in pieces, each with whether the other text lacks it."""
    for kind, start, end, _, _ in difflib.SequenceMatcher(None, text, other, autojunk=False).get_opcodes():
        if end > start:
            yield text[start:end], kind != "equal"


def _pair_lines(reference: Sequence[Outline], quantized: Sequence[Outline]) -> Iterator[tuple[str, str]]:
    """Yields the lines that only one model read, each beside the other model's likeliest reading of it."""
    unpaired = [outline.text for outline in quantized if outline.differs]
    for outline in reference:
        if outline.differs:
            closest = difflib.get_close_matches(outline.text, unpaired, n=1, cutoff=_LEAST_LIKENESS)
            yield outline.text, unpaired.pop(unpaired.index(closest[0])) if closest else ""
    yield from (("", text) for text in unpaired)


@functools.cache
def _template() -> jinja2.Template:
    return jinja2.Template(_TEMPLATE.read_text("utf-8"), autoescape=True, trim_blocks=True, lstrip_blocks=True)


def _render_page(report: Report, log: str) -> str:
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
        reasons=explain_verdict(report, verdict),
        command_caption=command_caption(verdict),
        rows=comparison_rows(report),
        details=detail_lines(report),
        budget=report.budget,
        candidate_rows=candidate_rows,
        size_text=size_text,
        pair_lines=_pair_lines,
        split_at_differences=_split_at_differences,
        layers=layers,
        largest=max((layer.error or 0 for layer in layers.values()), default=0),
        examples=examples,
        pages=pages,
        command=log.partition("\n")[0],
    )
