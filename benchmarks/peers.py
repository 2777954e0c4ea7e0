"""Builds the environment of the other tools."""

import json
import re
import venv
from pathlib import Path

from .processes import Python

REQUIREMENTS = Path(__file__).with_name("requirements.txt")


def peers_python(work: Path) -> Python:
    """Returns the peers' interpreter. It is built if it is missing, or if the requirements have changed."""
    folder = work / "peers"
    python = Python(folder / "bin/python", work, PYTHONPATH="")
    stamp = folder / REQUIREMENTS.name
    wanted = REQUIREMENTS.read_text()
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Building the peers in {folder}. That compiles llama.cpp.", flush=True)
        venv.create(folder, with_pip=True, symlinks=True)
        python.run("-m", "pip", "install", "-r", REQUIREMENTS)
        python.run("-m", "pip", "uninstall", "--yes", "openvino-telemetry")  # OpenVINO and NNCF then report nothing.
        stamp.write_text(wanted)
    return python


def peer_versions(python: Python) -> dict[str, str]:
    return versions(python, re.findall(r"^\w[\w-]*", REQUIREMENTS.read_text(), re.MULTILINE))


def versions(python: Python, names: list[str]) -> dict[str, str]:
    installed = json.loads(python.run("-m", "pip", "list", "--format=json").stdout)
    found = {package["name"].lower().replace("_", "-"): package["version"] for package in installed}
    return {name: found[name] for name in names if name in found}
