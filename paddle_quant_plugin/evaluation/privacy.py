"""Keeps the user's samples, and the paths of those, out of the report that travels with a result."""

from ..result_files import without_data_paths
from .report import Report


def shows_users_samples(report: Report) -> bool:
    fidelities = [part.fidelity for part in (report, *report.stages.values()) if part.fidelity]
    return any(fidelity.stored_data and fidelity.examples for fidelity in fidelities)


def for_result_folder(report: Report) -> Report:
    """Returns a copy that has the figures, and samples only if those are built in."""
    fidelity = report.fidelity
    if fidelity and fidelity.stored_data:
        fidelity = fidelity.model_copy(update={"data": fidelity.stored_data, "examples": []})
    return report.model_copy(
        update={
            "recipe": without_data_paths(report.recipe),
            "fidelity": fidelity,
            "verdict": report.verdict and report.verdict.model_copy(),
            "private_notes": [],
            "stages": {name: for_result_folder(stage) for name, stage in report.stages.items()},
        }
    )
