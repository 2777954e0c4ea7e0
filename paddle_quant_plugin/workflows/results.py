"""The files that tell how a result was made, and how good it is."""

from pathlib import Path
from typing import Any

from ..checkpoints.documents import write_json
from .report_page import render

REPORT_NAME, PAGE_NAME, LOG_NAME = "report.json", "report.html", "quantize.log"
REPORT_FILES = (REPORT_NAME, PAGE_NAME, LOG_NAME)


def write_report(folder: Path, report: dict[str, Any], log: str) -> None:
    """The log's first line is the command that reproduces the result."""
    write_json(folder / REPORT_NAME, report)
    for name, text in ((PAGE_NAME, render(report, log.partition("\n")[0])), (LOG_NAME, log)):
        (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
