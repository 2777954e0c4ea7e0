"""What keeps the suite short. None of it changes a value that a test asserts."""

import gc
import hashlib
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

IS_PARALLEL = "PYTEST_XDIST_WORKER" in os.environ
if IS_PARALLEL:  # an idle thread that spins takes the other worker's core
    os.environ.update(OMP_WAIT_POLICY="passive", KMP_BLOCKTIME="0")
gc.set_threshold(20_000)  # the hosts make millions of objects as they are imported, and as they trace


@pytest.fixture(scope="module", autouse=True)
def short_garbage_collections():
    """Or each one walks through all that the hosts have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def one_thread(request, monkeypatch):
    """Tests of the kernels and the fused path keep their threads."""
    if IS_PARALLEL and request.path.parent.name not in ("kernels", "nn"):
        monkeypatch.setenv("PADDLE_QUANT_THREADS", "1")
    yield
    if IS_PARALLEL and "paddle" in sys.modules:  # a predictor sets the count for the whole process
        sys.modules["paddle"].base.core.set_num_threads(1)


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    """Speeds are the benchmarks' business."""
    if "paddle" in sys.modules:
        monkeypatch.setattr("paddle_quant_plugin.evaluation.speed.Rounds.maximum", 2)
        monkeypatch.setattr("paddle_quant_plugin.workflows.dynamic.result._BLAS_SPIN_SECONDS", 0)


@pytest.fixture(scope="session", autouse=True)
def each_program_converts_once(tmp_path_factory):
    """paddle2onnx takes seconds to start, and many tests give it the very same bytes."""
    if "paddle" not in sys.modules:
        yield
        return
    folder = tmp_path_factory.mktemp("conversions")

    def run(command, **options):
        *_, program, parameters, output = map(Path, command)
        imports = os.environ.get("PYTHONPATH", "").encode()  # a test may bring a converter of its own
        kept = folder / hashlib.sha256(imports + program.read_bytes() + parameters.read_bytes()).hexdigest()
        if kept.exists():
            process, graph = pickle.loads(kept.read_bytes())
            output.write_bytes(graph)
            return process
        process = subprocess.run(command, **options)
        if process.returncode == 0 and output.exists():
            kept.write_bytes(pickle.dumps((process, output.read_bytes())))
        return process

    with pytest.MonkeyPatch.context() as patch:
        remembering = SimpleNamespace(**vars(subprocess) | {"run": run})
        patch.setattr("paddle_quant_plugin.graphs.conversion.subprocess", remembering)
        yield


@pytest.fixture
def small_built_in_pages(tmp_path_factory, monkeypatch):
    """A corner of each. The tests' detector takes every letter for a line, so whole pages are slow."""
    from PIL import Image

    from paddle_quant_plugin.datasets import built_in
    from paddle_quant_plugin.datasets.images import ListedImage

    folder = tmp_path_factory.mktemp("corners")
    corners = {purpose: [] for purpose in ("calibration", "evaluation")}
    for purpose, pages in corners.items():
        for page in built_in.list_pages(purpose):
            pages.append(ListedImage(folder / f"{page.path.stem}.png"))
            left, top = json.loads(page.label)[0]["points"][0]
            Image.open(page.path).crop((left, top, left + 192, top + 192)).save(pages[-1].path)
    lines = {purpose: built_in.read_lines(purpose)[:24] for purpose in corners}
    monkeypatch.setattr(built_in, "list_pages", corners.get)
    monkeypatch.setattr(built_in, "read_lines", lines.get)
