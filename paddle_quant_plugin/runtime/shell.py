"""Commands as the user would type them."""

import os
import shlex
import subprocess
from collections.abc import Sequence


def command_text(words: Sequence[str]) -> str:
    """As this system's shell reads it."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
