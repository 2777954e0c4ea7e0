"""Compiles the native kernels during installation, and records what went wrong. It needs only the standard library."""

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

SOURCES = Path(__file__).absolute().with_name("csrc")
RECORD_NAME = "_library.json"
ZIG_REQUIREMENT = "ziglang>=0.15.1,<0.16"  # a Clang with its own C++ library and linker
ZIG = (sys.executable, "-m", "ziglang", "c++")
_MACHINES_WITH_ZIG = ("x86_64", "amd64", "aarch64", "arm64")
_SYSTEM_COMPILERS = ("c++", "g++", "clang++")
_FLAGS = ("-std=c++17", "-O3", "-g0", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-Wno-psabi", "-pthread")
_ANY_CPU = "isa_generic.cpp"
_MAX_CAUSE_LENGTH = 300

Command = Sequence[str]


@dataclass
class BuildRecord:
    """The outcome of a build.

    Attributes:
        left_out: The compiler's error for each instruction set that the library lacks.
        failure: Why there is no library at all.
    """

    compiler: str | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    failure: str | None = None

    def write(self, folder: Path) -> None:
        (folder / RECORD_NAME).write_text(json.dumps(asdict(self), indent=2), "utf-8")

    @classmethod
    def read(cls, folder: Path) -> "BuildRecord | None":
        path = folder / RECORD_NAME
        return cls(**json.loads(path.read_bytes())) if path.is_file() else None


class _CompilerError(Exception):
    """A failed run of the compiler. The message is its first error."""


def _run(command: Command) -> str:
    """Runs the compiler, and returns what it prints."""
    try:
        process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise _CompilerError(f"{command[0]} does not run: {error.strerror}") from None
    if process.returncode == 0:
        return process.stdout
    lines = process.stderr.replace(f"{SOURCES}{os.sep}", "").strip().splitlines()
    errors = [line for line in lines if "error" in line.lower()] or lines[-1:]
    cause = errors[0] if errors else f"{command[0]} ended with status {process.returncode}"
    raise _CompilerError(cause[:_MAX_CAUSE_LENGTH])


def _split_variable(variable: str) -> list[str]:
    """Returns the words of an environment variable, as a shell would split them."""
    return shlex.split(os.environ.get(variable, ""), posix=os.name != "nt")


def _can_build(compiler: Command) -> bool:
    try:
        _run([*compiler, *_FLAGS, "-fsyntax-only", str(SOURCES / _ANY_CPU)])
    except _CompilerError:
        return False
    return True


def choose_compiler() -> Command | None:
    """Returns the compiler that CXX names, or else the system's if it can build the kernels, or else Zig's."""
    if _split_variable("CXX"):
        return _split_variable("CXX")
    # On Windows, MSVC lacks the vector extensions, and MinGW's GCC misaligns vectors on the stack.
    names = () if sys.platform == "win32" else _SYSTEM_COMPILERS
    system = next(([path] for path in map(shutil.which, names) if path), None)
    has_zig = platform.machine().lower() in _MACHINES_WITH_ZIG
    return ZIG if has_zig and not (system and _can_build(system)) else system


def _compile(compiler: Command, folder: Path, source: Path) -> str | None:
    """Compiles one source into the folder. An instruction set that fails gets a stub, and its error is returned."""
    command = [*compiler, f"-I{SOURCES}", "-c", "-o", str(folder / f"{source.stem}.o")]
    try:
        _run([*command, str(source)])
    except _CompilerError as error:
        if not source.name.startswith("isa_") or source.name == _ANY_CPU:
            raise
        name = source.stem.removeprefix("isa_")
        stub = folder / source.name
        stub.write_text(f'#include "api.h"\nextern const Kernels {name}_kernels = {{"{name}"}};\n', "utf-8")
        _run([*command, str(stub)])
        return str(error)
    return None


def _compile_and_link(library: Path, compiler: Command, flags: Command) -> dict[str, str]:
    """Builds the library, and returns the compiler's error for each instruction set that was left out."""
    # By default Zig builds for this very CPU, but the library must choose its instruction set at run time.
    portable = ["-mcpu=baseline"] if tuple(compiler) == ZIG else []
    command = [*compiler, *_FLAGS, *portable, *flags]
    sources = sorted(SOURCES.glob("*.cpp"))
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        errors = list(pool.map(partial(_compile, command, Path(scratch)), sources))
        linked = Path(scratch, library.name)  # a linker may write more files beside it
        _run([*command, "-shared", "-o", str(linked), *(str(Path(scratch, f"{each.stem}.o")) for each in sources)])
        shutil.copy(linked, library)
    return {each.stem.removeprefix("isa_"): error for each, error in zip(sources, errors, strict=True) if error}


def build(library: Path, compiler: Command | None, flags: Command = ()) -> BuildRecord:
    """Builds the library, and writes the record beside it. A failure leaves no library, and raises nothing."""
    library.parent.mkdir(parents=True, exist_ok=True)
    library.unlink(missing_ok=True)
    record = BuildRecord()
    try:
        if compiler is None:
            raise _CompilerError("no C++ compiler was found")
        record.compiler = _run([*compiler, "--version"]).partition("\n")[0]
        record.left_out = _compile_and_link(library, compiler, [*_split_variable("CXXFLAGS"), *flags])
    except _CompilerError as error:
        record.failure = str(error)
    record.write(library.parent)
    return record
