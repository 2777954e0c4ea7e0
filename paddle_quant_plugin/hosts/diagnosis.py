"""Checks for `doctor` that the hosts (PaddleNLP, PaddleX and paddleocr) import, and that our patches apply to them.

The hosts are imported in a fresh process, to see what a user's script would see. A *feature* is a group of patches in
`patches.py`. It is *lost* if one of them cannot be applied.
"""

import json
import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

from ..runtime.extras import explain_missing_module
from ..runtime.shell import PACKAGE_PARENT
from . import patching, startup
from .patches import FEATURES

# PaddleX refuses to import after Paddle.
_IMPORT_ORDER = ("paddleocr", "paddlex", "paddlenlp")
_TESTED_VERSIONS = "PaddleNLP 3.0.0b4, and PaddleX and paddleocr 3.7 and 3.8"


class FeatureState(NamedTuple):
    """A feature's `state` ("active", "lost" or patched "on first use"), and the `targets` of its patches."""

    state: str
    targets: list[str]


class Diagnosis(NamedTuple):
    """What `doctor` prints about the hosts.

    `findings` are facts about the installation, by title. `features` are by name. Each problem comes with its remedy.
    """

    findings: dict[str, str]
    features: dict[str, FeatureState]
    problems: list[str]


def diagnose() -> Diagnosis:
    """Runs this module in a new process, and returns what `_probe` finds there."""
    try:
        startup.require_paddle()
    except ModuleNotFoundError as error:
        return Diagnosis({}, {}, [str(error)])
    probe = subprocess.run(
        [sys.executable, "-m", __name__],
        env=os.environ | {"PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK": "True"},
        cwd=PACKAGE_PARENT,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if probe.returncode:
        cause = probe.stderr.strip().splitlines()[-1:]
        return Diagnosis({}, {}, [f"Paddle does not import: {cause}. Reinstall this package with its extra `cpu`."])
    findings, features, problems = json.loads(probe.stdout.splitlines()[-1])  # the hosts may print as they import
    return Diagnosis(findings, {name: FeatureState(*each) for name, each in features.items()}, problems)


def _import_hosts() -> list[str]:
    """Imports each installed module that has patches. Returns the problems."""
    problems = []
    for host in filter(find_spec, _IMPORT_ORDER):
        try:
            for feature in FEATURES:
                if feature.module and feature.module.partition(".")[0] == host:
                    import_module(feature.module)
        except Exception as error:  # whatever a broken installation raises
            problems.append(f"{host} does not import: {error!r}. Reinstall this package with its extra `{host}`.")
    return problems


def _probe() -> Diagnosis:
    """Imports the hosts into this process, and returns the state of the start-up hook and of each feature."""
    problems = _import_hosts()
    import paddle

    findings = {"paddle built for": paddle.get_device().partition(":")[0], "start-up hook": "active"}
    absent = explain_missing_module("paddlenlp", "paddlenlp")
    if absent:
        findings["text models"] = f"need {absent}"
    if startup.is_disabled():
        return Diagnosis(findings | {"start-up hook": "switched off by PADDLE_QUANT_DISABLE"}, {}, problems)
    if not startup.is_watching():
        problems.append("The start-up hook does not run. Reinstall this package, or call activate().")
        return Diagnosis(findings | {"start-up hook": "inactive"}, {}, problems)

    features = {}
    for feature in FEATURES:
        if feature.module is None:
            state = "on first use"
        elif feature.module not in sys.modules:
            continue
        elif cause := patching.apply_patches(feature):
            state = "lost"
            problems.append(f'"{feature.name}" is lost, because {cause}. This release works with {_TESTED_VERSIONS}.')
        else:
            state = "active"
        features[feature.name] = FeatureState(state, [patch.targets[0] for patch in feature.patches])
    return Diagnosis(findings, features, problems)


if __name__ == "__main__":
    print(f"\n{json.dumps(_probe())}")
