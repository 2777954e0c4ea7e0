"""What `doctor` checks about PaddleNLP. This module imports neither it nor Paddle."""

import subprocess
import sys
from typing import NamedTuple

from ...runtime.extras import why_absent
from .. import startup

_TESTED_VERSION = "3.0.0b4"
_PROBE = """
import paddlenlp
from paddlenlp.utils.tools import get_env_device

print(hasattr(paddlenlp, "_paddle_quant_active"), get_env_device())
"""


class Diagnosis(NamedTuple):
    """The `findings` to list, by their titles, and the `problem` with its remedy, if there is one."""

    findings: dict[str, str]
    problem: str | None = None


def diagnose() -> Diagnosis:
    """Imports PaddleNLP in a fresh process, so that it sees what a user's script would."""
    try:
        startup.require_paddle()
    except ModuleNotFoundError as error:
        return Diagnosis({}, str(error))

    absent = why_absent("paddlenlp", "cpu")
    if absent:
        is_expected = sys.version_info >= (3, 13)
        if is_expected:
            return Diagnosis({"text models": f"need {absent}"})
        return Diagnosis({}, f"Text models need {absent}.")

    probe = subprocess.run(
        [sys.executable, "-c", _PROBE], capture_output=True, text=True, errors="replace", check=False
    )
    if probe.returncode:
        cause = probe.stderr.strip().splitlines()[-1:]
        return Diagnosis({}, f"PaddleNLP does not import: {cause}. Reinstall this package with its extra `cpu`.")

    is_hooked, device = probe.stdout.split()[-2:]  # the host may print as it imports
    problem = None
    if is_hooked == "True":
        hook = "active"
    elif startup.is_disabled():
        hook = "switched off by PADDLE_QUANT_DISABLE"
    else:
        hook = "inactive"
        problem = (
            "PaddleNLP is not hooked. "
            f"Install paddlenlp=={_TESTED_VERSION}, and reinstall this package or call activate()."
        )
    return Diagnosis({"paddle built for": device, "start-up hook": hook}, problem)
