"""A record is one benchmark's figures, with the machine and the commit that they were measured on."""

import json
import re
import subprocess
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from .peers import versions
from .processes import ROOT, THREADS, Python
from .run import Rows, Run

RESULTS = ROOT / "benchmarks/results"
_HOSTS = ["paddlepaddle", "paddlenlp", "paddlex", "paddleocr", "onnxruntime", "numpy"]
_VECTOR_FLAGS = ("avx", "amx", "fma", "f16c", "asimd", "i8mm", "sve")
_AMD_GENERATIONS = {("25", "1"): "Zen 3", ("25", "17"): "Zen 4", ("26", "2"): "Zen 5"}

Record = dict[str, Any]


def describe_cpu() -> dict[str, Any]:
    """A virtual machine may say only "AMD EPYC", so the family and the model are recorded too."""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name = fields.get("model name", "unknown")
    signature = (fields.get("cpu family"), fields.get("model"))
    if signature in _AMD_GENERATIONS:
        name += f" ({_AMD_GENERATIONS[signature]})"
    flags = fields.get("flags", fields.get("Features", "")).split()
    instruction_sets = sorted(flag for flag in flags if flag.startswith(_VECTOR_FLAGS))
    return {"name": name, "family": signature[0], "model": signature[1], "instruction_sets": instruction_sets}


def find_product(python: Python) -> Path:
    """Returns the folder of the package that the measured processes import."""
    return Path(python.run("-c", "import paddle_quant_plugin as p; print(p.__path__[0])").stdout.strip()).resolve()


def describe_commit(package: Path) -> str:
    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=package, capture_output=True, text=True).stdout.strip()

    if not git("ls-files", "__init__.py"):
        return "unknown"
    commit = git("rev-parse", "--short=10", "HEAD")
    return f"{commit}-modified" if git("status", "--porcelain", ".") else commit


def make_record(name: str, run: Run, commit: str, seconds: float, rows: Rows) -> Record:
    return {
        "benchmark": name,
        "set": run.data.set_name,
        "date": datetime.now(timezone.utc).date().isoformat(),
        "commit": commit,
        "cpu": describe_cpu(),
        "threads": THREADS,
        "hosts": versions(run.product, _HOSTS),
        "peers": run.peer_versions,
        "minutes": round(seconds / 60, 1),
        "rows": rows,
    }


def store(record: Record, folder: Path) -> None:
    path = folder / record["set"] / f"{record['benchmark']}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=1) + "\n", "utf-8")


def load_published(folder: Path = RESULTS) -> dict[str, Record]:
    return {path.stem: json.loads(path.read_text("utf-8")) for path in folder.glob("published/*.json")}
