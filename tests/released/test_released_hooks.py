"""A plugin for release 1 still loads, and its hooks are given what they were. Plugins load once in a process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from release_1 import read_json

FOUND_A_PROBLEM = 2


@pytest.fixture
def site(tmp_path):
    """A folder in which the plugin is installed."""
    folder = tmp_path / "site"
    (folder / "plugged-1.dist-info").mkdir(parents=True)
    (folder / "plugged-1.dist-info/METADATA").write_text("Name: plugged\nVersion: 1\n")
    (folder / "plugged-1.dist-info/entry_points.txt").write_text("[paddle_quant]\nplugged = released_plugin\n")
    shutil.copy(Path(__file__).with_name("released_plugin.py"), folder)
    return folder


def run(site, *arguments):
    search_path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path}
    environment.pop("PADDLE_QUANT_KERNELS", None)
    command = [sys.executable, "-m", "paddle_quant_plugin", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_each_hook_is_used(root, site):
    result = run(site, "use-the-plugin", "sources/llama", "out", "seen.json")
    assert result.returncode == 0, result.stderr
    seen = read_json("seen.json")
    for stage in ("costs", "rescale", "clip", "round"):
        assert seen[stage] == {"fits": True, "format": [8, 16, False], "tokens": 40}
    assert seen["cost"] == 3
    assert seen["threshold"] == {"fits": True, "samples": 2, "levels": 127}
    assert seen["matmul"] == {"fits": True, "grid": True, "rows": "float32"}
    assert 0 < seen["error"] < 0.05

    manifest = read_json("out/saved/quantization.json")
    assert manifest["recipe"]["scheme"] == "plugged-scheme+kvint8"
    assert any("Clipped by the plugin." in note for note in manifest["notes"])

    assert seen["export"]["was_empty"]
    assert seen["export"]["companions"]["tokenizer.json"]
    assert (root / "out/exported/model.txt").read_text() == "LlamaForCausalLM"


def test_doctor_lists_it_and_ends_with_status_2_on_a_problem(site):
    (site / "paddlenlp.py").write_text("raise ImportError('a broken host')")
    result = run(site, "doctor")
    assert result.returncode == FOUND_A_PROBLEM, result.stderr
    assert "a broken host" in result.stdout and "use-the-plugin" in result.stdout
    for kind in ("scheme", "algorithm", "observer", "kernels", "family", "format"):
        assert f"plugged-{kind}" in result.stdout
