import errno
import signal

import pytest
import tiny

from paddle_quant_plugin.calibration import block_solver
from paddle_quant_plugin.checkpoints import weight_files
from paddle_quant_plugin.workflows import sequence

QUICK = ("--scheme", "w4a16", "--calib-samples", 4, "--no-verify")
KILLED_IN_BLOCK_1 = """
import os, signal, paddlenlp
from paddle_quant_plugin.cli.app import main
from paddle_quant_plugin.calibration.block_solver import BlockSolver
solve = BlockSolver.solve
def solve_or_die(self, targets):
    return os.kill(os.getpid(), signal.SIGKILL) if self.block.name.endswith(".1") else solve(self, targets)
BlockSolver.solve = solve_or_die
main()
"""


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def test_a_killed_run_resumes_to_the_same_bytes(cli, llama, tmp_path):
    out = tmp_path / "out"
    assert tiny.python(KILLED_IN_BLOCK_1, "quantize", llama, *QUICK, "--work-dir", out).returncode == -signal.SIGKILL
    assert not out.exists()
    for target in (out, tmp_path / "unbroken"):
        cli("quantize", llama, *QUICK, "--work-dir", target)
    assert (out / "quantize.log").read_text().count("Resumed") == 1
    for name in ("model.safetensors", "quantization.json"):
        assert (out / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["llama", "out", "unbroken"]


@pytest.mark.parametrize("flags", [["--scheme", "w4a16+kvint8", "--static-kv"], ["--static-activations", "--rotate"]])
def test_static_scales_resume_to_the_same_bytes(cli, llama, tmp_path, monkeypatch, flags):
    arguments = ["quantize", llama, *QUICK, *flags, "--work-dir"]
    with monkeypatch.context() as patch:
        patch.setattr(block_solver.BlockSolver, "advance", raising(KeyboardInterrupt))
        cli(*arguments, tmp_path / "out", status=130)
    for name in ("out", "unbroken"):
        cli(*arguments, tmp_path / name)
    assert "Resumed" in (tmp_path / "out/quantize.log").read_text()
    assert (tmp_path / "out/model.safetensors").read_bytes() == (tmp_path / "unbroken/model.safetensors").read_bytes()


@pytest.mark.parametrize("change", ["nothing", "data", "recipe", "model"])
def test_only_the_same_run_resumes_after_ctrl_c(cli, llama, tmp_path, monkeypatch, change):
    data = tmp_path / "calib.txt"
    data.write_text("Some calibration text. " * 40)
    arguments = ["quantize", llama, *QUICK, "--calib", data, "--work-dir", tmp_path / "out"]
    with monkeypatch.context() as patch:
        patch.setattr(block_solver.BlockSolver, "advance", raising(KeyboardInterrupt))
        cli(*arguments, status=130)
    if change == "data":
        data.write_text("Other calibration text. " * 40)
    if change == "model":
        tiny.save(tiny.build("llama", seed=1), llama)
    cli(*arguments, *(["--group-size", 32] if change == "recipe" else []))
    assert ("Resumed" in (tmp_path / "out/quantize.log").read_text()) == (change == "nothing")


def test_the_old_result_survives_a_failed_overwrite(cli, refused, llama, tmp_path, monkeypatch):
    arguments = ["quantize", llama, "--algorithm", "rtn", "--work-dir", tmp_path / "out", "--overwrite"]
    cli(*arguments, "--no-verify")
    before = tiny.snapshot(tmp_path)
    monkeypatch.setattr(weight_files, "save_file", raising(OSError(errno.ENOSPC, "No space left on device")))
    assert "No space is left" in refused(*arguments, "--scheme", "w4a16")
    assert tiny.snapshot(tmp_path) == before
    monkeypatch.undo()
    monkeypatch.setattr(sequence, "evaluate_result", raising(KeyboardInterrupt))
    cli(*arguments, "--scheme", "w4a16", status=130)
    assert tiny.snapshot(tmp_path) == before


def test_a_real_write_failure_is_explained(llama, tmp_path):
    limited = (
        "import resource, paddlenlp; from paddle_quant_plugin.cli.app import main; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (30_000,) * 2); main()"
    )
    result = tiny.python(
        f"import sys; sys.dont_write_bytecode = True; {limited}",
        "quantize",
        llama,
        *QUICK,
        "--work-dir",
        tmp_path / "out",
    )
    assert result.returncode == 2 and "No space is left" in result.stderr and "Traceback" not in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["llama"]
