"""What `doctor` checks, and how it prints that. None of it needs Paddle."""

import json
import platform
from importlib import metadata
from typing import NamedTuple

import numpy as np

from .. import plugins
from ..errors import QuantizationError
from ..evaluation.comparison import size_text
from ..hosts import paddleslim
from ..hosts.diagnosis import FeatureState, diagnose
from ..kernels import native
from ..kernels.operands import Matrix
from ..kernels.portable import PORTABLE
from ..kernels.threads import thread_count
from ..numerics.rounding import round_to_nearest
from ..numerics.weight import WeightFormat
from ..runtime import result_cache
from ..version import __version__

_LISTED_DISTRIBUTIONS = ("paddlenlp", "paddlex", "paddleocr", "onnxruntime", "paddleslim")
_TRIED_FORMATS = (WeightFormat(8), WeightFormat(4, group_size=64, symmetric=False))


class Examination(NamedTuple):
    """The `findings` by their titles, the patched `features` by their names, and each problem with its remedy."""

    findings: dict[str, str | int]
    features: dict[str, FeatureState]
    problems: list[str]


def examine() -> Examination:
    findings = _installation()
    host = diagnose()
    findings.update(host.findings)
    problems = [problem for problem in (*host.problems, paddleslim.opencv_clash()) if problem]
    try:
        findings["cache"] = _cache_use()
    except (QuantizationError, OSError) as error:
        problems.append(str(error))
    missing = native.why_missing()
    if missing:
        problems.append(f"Models run slower than they could, because {missing}.")
    if not _kernels_agree_with_numpy():
        name = plugins.kernels().name
        problems.append(f"The {name} kernels compute wrong results. Set PADDLE_QUANT_KERNELS=portable.")
    return Examination(findings, host.features, problems + plugins.problems)


def print_examination(examination: Examination, as_json: bool) -> None:
    if as_json:
        patches = {name: feature._asdict() for name, feature in examination.features.items()}
        print(json.dumps({**examination.findings, "patches": patches, "problems": examination.problems}, indent=2))
        return
    for title, value in examination.findings.items():
        print(f"{title + ':':<21}{value}")
    for name, feature in examination.features.items():
        patched = ", ".join(
            dict.fromkeys(target.removesuffix(":__dict__").rpartition(":")[2] for target in feature.targets)
        )
        print(f"{'patch, ' + feature.state + ':':<21}{name} ({patched})")
    for problem in examination.problems:
        print(f"Problem: {problem}")
    if not examination.problems:
        print("No problems found.")


def _installation() -> dict[str, str | int]:
    findings: dict[str, str | int] = {
        "paddle-quant-plugin": __version__,
        "python": platform.python_version(),
        "paddle": _version("paddlepaddle", "paddlepaddle-gpu"),
    }
    for name in _LISTED_DISTRIBUTIONS:
        findings[name] = _version(name)
    findings["kernels"] = plugins.describe_kernels()
    record = native.build_record()
    if record and record.compiler:
        findings["compiler"] = record.compiler
    findings["threads"] = thread_count()
    findings["plugins"] = ", ".join(name for name, _ in plugins.manager().list_name_plugin())
    for kind in plugins.KINDS:
        if kind != "kernels":
            findings[kind] = ", ".join(plugins.provided(kind))
    return findings


def _cache_use() -> str:
    entries = result_cache.entries()
    used = size_text(sum(entry.bytes for entry in entries))
    return (
        f"{used} of {size_text(result_cache.size_limit())}, {len(entries)} result(s) in {result_cache.cache_folder()}"
    )


def _version(*names: str) -> str:
    """That of the first of these distributions that is installed."""
    for name in names:
        for distribution in metadata.distributions(name=name):
            return distribution.version
    return "not installed"


def _kernels_agree_with_numpy() -> bool:
    random = np.random.default_rng(0)
    weight = random.standard_normal((200, 70), np.float32)
    rows = random.standard_normal((5, 200), np.float32)
    for format in _TRIED_FORMATS:
        matrix = Matrix.packed(round_to_nearest(weight, format))
        if not np.allclose(plugins.kernels().matmul(matrix, rows), PORTABLE.matmul(matrix, rows), atol=1e-3):
            return False
    return True
