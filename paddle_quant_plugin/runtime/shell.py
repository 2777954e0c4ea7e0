"""Formats commands as the user would type them, and names the working directory of our subprocesses."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

# Our subprocesses start here. `python -m` imports from the current folder first, and the user's current folder may be a
# downloaded model with untrusted code.
PACKAGE_PARENT = Path(__file__).parents[2]


def command_text(words: Sequence[str]) -> str:
    """Joins the words of a command, quoted for this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
