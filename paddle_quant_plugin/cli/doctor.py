"""The checks of the `doctor` command. None of them needs Paddle."""

import json
import platform

import numpy as np

from .. import plugins
from ..errors import QuantizationError
from ..evaluation.text import size_text
from ..hosts import paddleslim
from ..hosts.diagnosis import diagnose
from ..kernels import native
from ..kernels.operands import Matrix
from ..kernels.portable import PORTABLE
from ..kernels.threads import thread_count
from ..manifest import installed_version
from ..numerics.weight import WeightFormat, round_to_nearest
from ..runtime import result_cache
from ..version import __version__

_LISTED_DISTRIBUTIONS = ("paddlenlp", "paddlex", "paddleocr", "onnxruntime", "paddleslim")
_CHECKED_FORMATS = (WeightFormat(8), WeightFormat(4, group_size=64, symmetric=False))


def check_installation(as_json: bool) -> bool:
    """Prints what is installed and patched, and each problem with its remedy. Returns whether there is no problem."""
    findings = _describe_installation()
    hosts = diagnose()
    findings.update(hosts.findings)
    problems = [problem for problem in (*hosts.problems, paddleslim.find_opencv_clash()) if problem]
    try:
        findings["cache"] = _describe_cache()
    except (QuantizationError, OSError) as error:
        problems.append(str(error))
    missing = native.why_missing()
    if missing:
        problems.append(f"Models run slower than they could, because {missing}.")
    if not _kernels_agree_with_numpy():
        name = plugins.kernels().name
        problems.append(f"The {name} kernels compute wrong results. Set PADDLE_QUANT_KERNELS=portable.")
    problems += plugins.problems

    if as_json:
        patches = {name: feature._asdict() for name, feature in hosts.features.items()}
        print(json.dumps({**findings, "patches": patches, "problems": problems}, indent=2))
        return not problems
    for title, value in findings.items():
        print(f"{title + ':':<21}{value}")
    for name, feature in hosts.features.items():
        targets = dict.fromkeys(target.removesuffix(":__dict__").rpartition(":")[2] for target in feature.targets)
        print(f"{'patch, ' + feature.state + ':':<21}{name} ({', '.join(targets)})")
    print("\n".join(f"Problem: {problem}" for problem in problems) or "No problems found.")
    return not problems


def _describe_installation() -> dict[str, str | int]:
    findings: dict[str, str | int] = {
        "paddle-quant-plugin": __version__,
        "python": platform.python_version(),
        "paddle": installed_version("paddlepaddle") or installed_version("paddlepaddle-gpu") or "not installed",
    }
    for name in _LISTED_DISTRIBUTIONS:
        findings[name] = installed_version(name) or "not installed"
    findings["kernels"] = plugins.describe_kernels()
    record = native.build_record()
    if record and record.compiler:
        findings["compiler"] = record.compiler
    findings["threads"] = thread_count()
    findings["plugins"] = ", ".join(name for name, _ in plugins.manager().list_name_plugin())
    return findings | {kind: ", ".join(plugins.registry(kind)) for kind in plugins.KINDS if kind != "kernels"}


def _describe_cache() -> str:
    entries = result_cache.entries()
    used = size_text(sum(entry.bytes for entry in entries))
    limit = size_text(result_cache.size_limit())
    return f"{used} of {limit}, {len(entries)} result(s) in {result_cache.cache_folder()}"


def _kernels_agree_with_numpy() -> bool:
    """Returns whether the kernels in use give the same matmul as the NumPy reference, at 8 and at 4 bits."""
    random = np.random.default_rng(0)
    weight = random.standard_normal((200, 70), np.float32)
    rows = random.standard_normal((5, 200), np.float32)
    for format in _CHECKED_FORMATS:
        matrix = Matrix.packed(round_to_nearest(weight, format))
        if not np.allclose(plugins.kernels().matmul(matrix, rows), PORTABLE.matmul(matrix, rows), atol=1e-3):
            return False
    return True
