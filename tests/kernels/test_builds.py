"""Runs the kernel tests again under sanitizers, and on instruction sets that this CPU may lack."""

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "paddle_quant_plugin/kernels/csrc"
pytestmark = [pytest.mark.toolchain, pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates from x86-64")]


def require(*programs):
    missing = [each for each in programs if not (shutil.which(each) or os.path.exists(each))]
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")


def build(output, compiler, flags, link_flags=("-shared",), sources=None):
    def compile_one(source):
        target = output.with_name(f"{output.name}.{source.stem}.o")
        options = ["-std=c++17", "-fPIC", "-ffp-contract=fast", "-Wno-psabi", f"-I{SOURCES}", *flags]
        subprocess.run([compiler, *options, "-c", source, "-o", target], check=True)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sources or sorted(SOURCES.glob("*.cpp"))))
    subprocess.run([compiler, *flags, *link_flags, "-pthread", *objects, "-o", output], check=True)
    return output


def run_tests(library, expected, files=("test_matmul.py", "test_blocks.py"), **environment):
    command = [sys.executable, "-m", "pytest", "-vxs", "-p", "no:cacheprovider", *(HERE / name for name in files)]
    environment = os.environ | environment | {"KERNEL_LIBRARY_UNDER_TEST": str(library)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    for name in expected:
        assert f"test_odd_blocks_match_the_portable_path[{name}-0] PASSED" in result.stdout


def test_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    require("g++")
    library = build(
        tmp_path / "checked.so", "g++", ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    )
    runtime = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    run_tests(library, ["generic"], LD_PRELOAD=" ".join(runtime), ASAN_OPTIONS="detect_leaks=0")


def test_every_x86_instruction_set_through_simde(tmp_path):
    require("g++", "/usr/include/simde")
    library = build(tmp_path / "emulated.so", "g++", ["-O0", "-DPQ_EMULATE"])
    run_tests(library, ["avx512_vnni", "avx512", "avx_vnni", "avx2"])


def test_neon_and_the_choice_of_instruction_set_under_qemu(tmp_path):
    require("g++", "aarch64-linux-gnu-g++", "qemu-aarch64")
    sources = [*sorted(SOURCES.glob("*.cpp")), HERE / "relay.cpp"]
    server = build(tmp_path / "server", "aarch64-linux-gnu-g++", ["-O2", "-DSERVER"], ["-static"], sources)
    client = build(tmp_path / "client.so", "g++", [], sources=sources[-1:])
    run_tests(client, ["neon"], RELAY_SERVER=f"qemu-aarch64 -cpu neoverse-n1 {server}")
    without_dot_product = subprocess.run(["qemu-aarch64", "-cpu", "cortex-a53", server], input=b"", capture_output=True)
    assert without_dot_product.stdout.strip() == b"generic"
