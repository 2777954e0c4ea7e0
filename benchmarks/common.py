"""What the benchmarks share. Every measurement runs in a process of its own, one at a time."""

import argparse
import json
import operator
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

THREADS = 2
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
HERE = Path(__file__).parent
_RELATIONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge}
_NO_USAGE_REPORTS = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_missed: list[str] = []

Figures = dict[str, Any]  # a JSON object


class Finished(NamedTuple):
    """A process that has ended: the JSON object that it printed last, its wall time and its peak memory."""

    report: Figures
    seconds: float
    peak_mb: float


def smol(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def parser(description: str | None, data: bool = False, peers: bool = False) -> argparse.ArgumentParser:
    """Takes --work and, where asked for, --data and --peer-python."""
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--work", type=Path, required=True, help="a folder for the quantized models, which is reused")
    if data:
        made.add_argument("--data", type=Path, required=True, help="the folder of WikiText-2 and SST-2 files")
    if peers:
        made.add_argument("--peer-python", help="a Python with peers/requirements.txt; without it, no peer runs")
    return made


def run(*command: object) -> Finished:
    """Ends the benchmark if the command fails."""
    words = [str(word) for word in command]
    environment = os.environ | _NO_USAGE_REPORTS | {"PADDLE_QUANT_THREADS": str(THREADS)}
    start = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=environment) as process:
        output = "\n" + process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)  # Popen.wait does not give the peak memory
    if status:
        sys.exit(f"failed: {' '.join(words)}")
    last_object = output[output.rindex("\n{") :]
    peak_bytes = usage.ru_maxrss * 1024
    return Finished(json.loads(last_object), time.perf_counter() - start, peak_bytes / 1e6)


def probe(*arguments: object) -> Figures:
    """One of the measurements of probe.py."""
    return run(sys.executable, HERE / "probe.py", *arguments).report


def peer(python: str, name: str, *arguments: object) -> Finished:
    """Runs peers/NAME_peer.py in the peers' own Python."""
    return run(python, HERE / "peers" / f"{name}_peer.py", *arguments)


def paddle_quant(*arguments: object) -> Finished:
    return run(sys.executable, "-m", "paddle_quant_plugin", *arguments, "--json")


def quantize(model: str | Path, folder: Path, *options: object) -> Finished:
    return paddle_quant("quantize", model, "--work-dir", folder, "--overwrite", *options)


def rounded(model: str, scheme: str, work: Path, *flags: str) -> Path:
    """A round-to-nearest result. The algorithm changes neither speed nor memory."""
    folder = work / f"{Path(model).name}-{scheme}-rtn{''.join(flags)}"
    if not folder.exists():
        quantize(model, folder, "--scheme", scheme, "--algorithm", "rtn", "--no-verify", *flags)
    return folder


def source_folder(model: str) -> Path:
    """Downloads a hub model's weights, config and tokenizer, unless they are cached."""
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns=["*/*"]))


def sentences_of(tsv: Path) -> list[str]:
    """The first column of an SST-2 file, without its header."""
    lines = tsv.read_text("utf-8").splitlines()[1:]
    return [line.split("\t")[0] for line in lines]


def megabytes(report: Figures) -> float:
    """The size of a result's weights."""
    return report["size"]["bytes"] / 1e6


def row(*cells: object) -> None:
    """Prints a row of a Markdown table."""
    texts = [f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("|", " | ".join(texts), "|", flush=True)


def target(name: str, value: float, relation: str, limit: float) -> None:
    """Prints whether `value relation limit` holds, and remembers a miss for `finish`."""
    met = _RELATIONS[relation](value, limit)
    verdict = "met" if met else "MISSED"
    print(f"  {verdict}: {name} {value:.4g} {relation} {limit:.4g}", flush=True)
    if not met:
        _missed.append(name)


def finish() -> None:
    """Fails if any target was missed."""
    if _missed:
        sys.exit(f"Missed: {'; '.join(_missed)}")
