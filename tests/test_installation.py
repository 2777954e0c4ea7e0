"""Builds and installs the package in new environments, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pictures
import pytest
from packaging.requirements import Requirement

from paddle_quant_plugin.graphs import conversion
from paddle_quant_plugin.graphs.files import find_graph

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def run(*command, status=0, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


class Environment:
    """Borrows this one's packages by links, all but those that it is `without`, which saves gigabytes of downloads."""

    def __init__(self, folder, without=("paddle_quant",)):
        venv.create(folder, symlinks=True)
        self.bin, self.packages = folder / "bin", next(folder.glob("lib/*/site-packages"))
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if not any(name in entry.name for name in without) and entry.name != "__pycache__":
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
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", checkout, env=os.environ | {"CXXFLAGS": "-O0"})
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


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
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
    install = ["install", "--no-deps", "--force-reinstall", f"git+{checkout.as_uri()}"]
    environment.pip(*install, env=os.environ | {"CXX": "no-such-compiler"})
    (environment.packages / "paddle_quant_plugin/kernels/build.py").unlink()  # an upgrade must not use the old one
    environment.pip(*install, env=os.environ | {"CXX": "false"})
    result = environment.run("paddle-quant", "quantize", llama, "--calib-samples", "2", "--work-dir", "out")
    assert "on the slow path" in result.stderr and "KL from float" in result.stdout
    assert "could not be built: false ended with status 1" in environment.run("paddle-quant", "doctor", status=2).stdout
    (environment.packages / "paddle").unlink()
    (environment.bin / "paddlenlp").write_text("from paddlenlp.cli import main\nmain()\n")
    for command in (["paddle-quant"], ["python", "bin/paddlenlp"]):
        (message,) = environment.run(*command, "quantize", llama, status=2).stderr.splitlines()
        assert 'Paddle is not installed. Run: pip install ".[cpu]"' in message


AS_ON_PYTHON_3_13 = """
import sys
from paddle_quant_plugin.cli.app import main
from paddle_quant_plugin.runtime import extras

extras.sys = type("sys", (), {"version_info": (3, 13), "platform": "linux", "modules": sys.modules})
for command in sys.argv[1:]:
    try:
        main(command.split())
    except SystemExit as ended:
        print("Status", ended.code)
"""


def required(version, extra):
    marked = map(Requirement, metadata.requires("paddle-quant-plugin"))
    environment = {"python_version": version, "extra": extra}
    return {each.name: each.specifier for each in marked if not each.marker or each.marker.evaluate(environment)}


def test_an_ocr_user_keeps_their_versions_and_installs_nothing_for_text(llama, tmp_path):
    for_ocr = required("3.11", "paddleocr")
    assert all(version in for_ocr[host] for host in ("paddleocr", "paddlex") for version in ("3.7.0", "3.8.0"))
    assert "2.3" in for_ocr["numpy"] and "2.3" not in required("3.11", "paddlenlp")["numpy"]
    for_text = required("3.11", "paddlenlp").keys() - for_ocr.keys()
    assert for_text >= {"paddlenlp", "datasets", "pyarrow", "tokenizers"}

    environment = Environment(tmp_path / "env", without=for_text - {"pip"})
    pictures.colour_classifier(tmp_path / "env/program")
    command = "python", "-m", "paddle_quant_plugin", "quantize"
    environment.run(*command, "program", "--calib", pictures.write_images(tmp_path / "images"))
    assert 'pip install ".[paddlenlp]"' in environment.run(*command, llama, status=2).stderr


def test_without_the_packages_that_python_3_13_lacks(llama, tmp_path):
    pytest.importorskip("paddlex")  # which the commands import

    assert {"paddlenlp", "paddle2onnx"} <= required("3.12", "dev").keys() - required("3.13", "dev").keys()
    environment = Environment(tmp_path / "env", without=("paddlenlp", "paddle2onnx"))
    source = pictures.colour_classifier(tmp_path / "env/program")
    shutil.copytree(source, tmp_path / "env/graph", ignore=shutil.ignore_patterns("*.json", "*.pdiparams"))
    conversion.convert_to_onnx(find_graph(source), tmp_path).rename(tmp_path / "env/graph/inference.onnx")
    pictures.write_images(tmp_path / "env/images")
    commands = ["quantize program --scheme w8a16", "quantize graph --calib images", "doctor"]
    commands += ["quantize program --calib images", f"quantize {llama}"]
    result = environment.run("python", "-c", AS_ON_PYTHON_3_13, *commands)
    assert re.findall(r"Status (\d)", result.stdout) == list("00022"), result.stderr
    absent = re.findall(r"Error: .* needs (\w+), which installs only on Python 3.10 to 3.12", result.stderr)
    assert absent == ["paddle2onnx", "paddlenlp"]
