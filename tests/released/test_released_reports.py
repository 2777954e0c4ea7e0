"""What each kind of run printed and wrote in release 1: exit status, files, JSON keys and types, and the recipe."""

import re

import pytest
import release_1
import released_runs
from released_runs import breaks

RELEASED = release_1.read_json(release_1.FIXTURES / "surface/reports.json")


# What CHANGELOG.md announces: the files of a result hold neither the user's samples nor their paths.
PRIVATE = re.compile(
    r".*/check\b|(?!--json).*(/recipe/(calib|eval) is 'YOUR_DATA'|/fidelity/examples/\*[^ ]* is absent)"
)


@pytest.mark.parametrize("name", RELEASED)
def test_a_run(cli, root, name):
    found = breaks(RELEASED[name], released_runs.documents_of(name, cli))
    assert [each for each in found if not PRIVATE.match(each)] == []


REPORT = {
    "size": {"bytes": 10, "ratio": 0.5},
    "per_layer": {"first": {"bits": 8, "error": 0.1}},
    "recipe": {"scheme": "w8a8", "symmetric": False},
    "notes": ["A note."],
}


@pytest.mark.parametrize(
    "change",
    [
        {"new": 1},
        {"size": {"bytes": 20, "ratio": 1, "new": None}},
        {"per_layer": {"second": {"bits": 4, "error": 0.2}, "third": {"bits": 8, "error": None}}},
        {"recipe": {"scheme": "w8a8", "symmetric": False, "new": True}},
        {"notes": []},
    ],
)
def test_the_comparison_passes_an_addition(change):
    assert breaks(released_runs.describe(REPORT), REPORT | change) == []


@pytest.mark.parametrize(
    "change",
    [
        {"size": {"bytes": 10}},
        {"size": {"bytes": 10.0, "ratio": 0.5}},
        {"size": {"bytes": 10, "ratio": "0.5"}},
        {"size": None},
        {"per_layer": {}},
        {"per_layer": [{"bits": 8, "error": 0.1}]},
        {"per_layer": {"first": {"bits": 8, "error": None}}},
        {"per_layer": {"first": {"bits": 8, "error": 0.1}, "second": {"error": 0.1}}},
        {"recipe": {"scheme": "w4a16", "symmetric": False}},
        {"recipe": {"scheme": "w8a8", "symmetric": 0}},
        {"notes": [{"text": "A note."}]},
    ],
)
def test_the_comparison_fails_any_other_change(change):
    assert breaks(released_runs.describe(REPORT), REPORT | change)
