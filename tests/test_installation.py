"""Builds and installs the package in new environments, outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def run(*command, status=0, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


class Environment:
    """Borrows this one's packages by links, all but ours, which saves gigabytes of downloads."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.bin, self.packages = folder / "bin", next(folder.glob("lib/*/site-packages"))
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "paddle_quant" not in entry.name and entry.name != "__pycache__":
                (self.packages / entry.name).symlink_to(entry)

    def run(self, program, *arguments, **options):
        return run(self.bin / program, *arguments, cwd=self.bin.parent, **options)

    def pip(self, *arguments, **options):
        return self.run("python", "-m", "pip", *arguments, **options)


@pytest.fixture
def checkout(tmp_path):
    junk = shutil.ignore_patterns(".*", "*.so", "build", "__pycache__", "*.egg-info", "smol-int8", "tests")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=junk)


def test_a_wheel_built_from_the_source_archive_works_and_uninstalls_cleanly(checkout, llama, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", checkout)
    (wheel,) = (tmp_path / "dist").glob("*-abi3-*.whl")
    environment = Environment(tmp_path / "env")
    before = sorted(environment.packages.iterdir())
    environment.pip("install", "--no-deps", wheel)
    assert (
        "Path: fused"
        in environment.run(
            "python", "-c", "from paddlenlp.cli import main; main()", "quantize", llama, "--work-dir", "out"
        ).stdout
    )
    environment.pip("uninstall", "-y", "paddle-quant-plugin")
    assert sorted(path for path in environment.packages.iterdir() if path.name != "__pycache__") == before
    assert not list(environment.packages.glob("__pycache__/*paddle_quant*"))


def test_a_git_url_without_a_compiler_says_that_it_is_slow_and_without_paddle_what_to_install(
    checkout, llama, tmp_path
):
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "test"],
    ):
        run("git", *command, cwd=checkout)
    environment = Environment(tmp_path / "env")
    environment.pip(
        "install", "--no-deps", f"git+{checkout.as_uri()}", env=os.environ | {"CC": "false", "CXX": "false"}
    )
    result = environment.run("paddle-quant", "quantize", llama, "--calib-samples", "2", "--work-dir", "out")
    assert "on the slow path" in result.stderr and "KL from float" in result.stdout
    assert "could not be built: false ended with status 1" in environment.run("paddle-quant", "doctor", status=2).stdout
    (environment.packages / "paddle").unlink()
    (environment.bin / "paddlenlp").write_text("from paddlenlp.cli import main\nmain()\n")
    for command in (["paddle-quant"], ["python", "bin/paddlenlp"]):
        (message,) = environment.run(*command, "quantize", llama, status=2).stderr.splitlines()
        assert 'Paddle is not installed. Run: pip install ".[cpu]"' in message
