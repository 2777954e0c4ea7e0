"""What the benchmarks share. Every measurement runs in a process of its own, one at a time."""

import argparse
import json
import operator
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

THREADS = 2
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
HERE = Path(__file__).parent
_RELATIONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge}
_missed: list[str] = []


def smol(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def parser(description: str | None, data: bool = False, peers: bool = False) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--work", type=Path, required=True, help="a folder for the quantized models, which is reused")
    if data:
        made.add_argument("--data", type=Path, required=True, help="the folder of WikiText-2 and SST-2 files")
    if peers:
        made.add_argument("--peer-python", help="a Python with peers/requirements.txt; without it, no peer runs")
    return made


def run(*command: object) -> dict[str, Any]:
    """The JSON object that ends the command's output, plus its wall time and peak memory."""
    start = time.perf_counter()
    environment = os.environ | {"PADDLE_QUANT_THREADS": str(THREADS)}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment) as process:
        output = "\n" + process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return json.loads(output[output.rindex("\n{") :]) | {
        "seconds": time.perf_counter() - start,
        "peak_mb": usage.ru_maxrss * 1024 / 1e6,
    }


def paddle_quant(*arguments: object) -> dict[str, Any]:
    return run(sys.executable, "-m", "paddle_quant_plugin", *arguments, "--json")


def quantize(model: str, folder: Path, *options: object) -> dict[str, Any]:
    return paddle_quant("quantize", model, "--work-dir", folder, "--overwrite", *options)


def rounded(model: str, scheme: str, work: Path) -> Path:
    """A round-to-nearest result. The algorithm changes neither speed nor memory."""
    folder = work / f"{Path(model).name}-{scheme}-rtn"
    if not folder.exists():
        quantize(model, folder, "--scheme", scheme, "--algorithm", "rtn", "--no-verify")
    return folder


def source_folder(model: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"])
    )


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def target(name: str, value: float, relation: str, limit: float) -> None:
    met = _RELATIONS[relation](value, limit)
    print(f"  {'met' if met else 'MISSED'}: {name} {value:.4g} {relation} {limit:.4g}", flush=True)
    if not met:
        _missed.append(name)


def finish() -> None:
    sys.exit(f"Missed: {'; '.join(_missed)}" if _missed else 0)
