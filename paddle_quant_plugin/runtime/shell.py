"""Commands as the user would type them, and the place where our own helper processes start."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

# `python -m` imports from its current folder first, and the user's may be a downloaded model.
PACKAGE_PARENT = Path(__file__).parents[2]


def command_text(words: Sequence[str]) -> str:
    """Joins the words of a command, quoted for this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
