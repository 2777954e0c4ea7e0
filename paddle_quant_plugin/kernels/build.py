"""Compiles the native library as the package is installed, and records what went wrong. It needs only Python itself."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).absolute().with_name("csrc")
RECORD_NAME = "_library.json"
ZIG_REQUIREMENT = "ziglang>=0.15.1,<0.16"  # a Clang with its own C++ library and linker
ZIG = (sys.executable, "-m", "ziglang", "c++")
_MACHINES_WITH_ZIG = ("x86_64", "amd64", "aarch64", "arm64")
_USUAL_COMPILERS = ("c++", "g++", "clang++")
_FLAGS = ("-std=c++17", "-O3", "-g0", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-Wno-psabi", "-pthread")
_ANY_CPU = "isa_generic.cpp"
_LONGEST_CAUSE = 300

Command = Sequence[str]


@dataclass
class BuildRecord:
    """`left_out` has the compiler's error for each instruction set that it lacks. With a `failure`, there is none."""

    compiler: str | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    failure: str | None = None

    def write(self, folder: Path) -> None:
        (folder / RECORD_NAME).write_text(json.dumps(asdict(self), indent=2), "utf-8")

    @classmethod
    def read(cls, folder: Path) -> "BuildRecord | None":
        path = folder / RECORD_NAME
        return cls(**json.loads(path.read_bytes())) if path.is_file() else None


class _Failed(Exception):
    """The message is the compiler's first error."""


def _run(command: Command) -> str:
    try:
        process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise _Failed(f"{command[0]} does not run: {error.strerror}") from None
    if process.returncode == 0:
        return process.stdout
    lines = process.stderr.replace(f"{SOURCES}{os.sep}", "").strip().splitlines()
    errors = [line for line in lines if "error" in line.lower()] or lines[-1:]
    cause = errors[0] if errors else f"{command[0]} ended with status {process.returncode}"
    raise _Failed(cause[:_LONGEST_CAUSE])


def _words_of(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""), posix=os.name != "nt")


def _own_compiler() -> Command | None:
    """MSVC lacks the vector extensions, and MinGW's GCC misaligns vectors on the stack. So Windows has none."""
    if sys.platform == "win32":
        return None
    found = next(filter(None, map(shutil.which, _USUAL_COMPILERS)), None)
    return [found] if found else None


def _is_new_enough(compiler: Command) -> bool:
    try:
        _run([*compiler, *_FLAGS, "-fsyntax-only", str(SOURCES / _ANY_CPU)])
    except _Failed:
        return False
    return True


def choose_compiler() -> Command | None:
    """The one that CXX names, or else the system's if it can build the kernels, or else Zig's."""
    if _words_of("CXX"):
        return _words_of("CXX")
    own = _own_compiler()
    has_zig = platform.machine().lower() in _MACHINES_WITH_ZIG
    if has_zig and not (own and _is_new_enough(own)):
        return ZIG
    return own


class _Compiled(NamedTuple):
    """With an `error`, the object stands in for an instruction set that was left out."""

    path: Path
    error: str | None = None


def _compile(compiler: Command, folder: Path, source: Path) -> _Compiled:
    target = folder / f"{source.stem}.o"
    command = [*compiler, f"-I{SOURCES}", "-c", "-o", str(target)]
    try:
        _run([*command, str(source)])
    except _Failed as error:
        if not source.name.startswith("isa_") or source.name == _ANY_CPU:
            raise
        name = _isa_of(source)
        stand_in = folder / source.name
        stand_in.write_text(f'#include "api.h"\nextern const Kernels {name}_kernels = {{"{name}"}};\n', "utf-8")
        _run([*command, str(stand_in)])
        return _Compiled(target, str(error))
    return _Compiled(target)


def _isa_of(source: Path) -> str:
    return source.stem.removeprefix("isa_")


def _compile_and_link(library: Path, compiler: Command, flags: Command) -> dict[str, str]:
    """Returns the errors of the instruction sets that were left out."""
    # Zig would build for this very CPU, and the library chooses its instruction set as it runs.
    portable = ["-mcpu=baseline"] if tuple(compiler) == ZIG else []
    command = [*compiler, *_FLAGS, *portable, *flags]
    sources = sorted(SOURCES.glob("*.cpp"))
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(partial(_compile, command, Path(scratch)), sources))
        linked = Path(scratch, library.name)  # a linker may write more files beside it
        _run([*command, "-shared", "-o", str(linked), *(str(each.path) for each in objects)])
        shutil.copy(linked, library)
    return {_isa_of(source): each.error for source, each in zip(sources, objects, strict=True) if each.error}


def build(library: Path, compiler: Command | None, flags: Command = ()) -> BuildRecord:
    """Writes the record beside the library. A failure leaves no library, and raises nothing."""
    library.parent.mkdir(parents=True, exist_ok=True)
    library.unlink(missing_ok=True)
    record = BuildRecord()
    try:
        if compiler is None:
            raise _Failed("no C++ compiler was found")
        record.compiler = _run([*compiler, "--version"]).partition("\n")[0]
        record.left_out = _compile_and_link(library, compiler, [*_words_of("CXXFLAGS"), *flags])
    except _Failed as error:
        record.failure = str(error)
    record.write(library.parent)
    return record
