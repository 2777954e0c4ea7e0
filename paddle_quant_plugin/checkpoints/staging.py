"""Builds a result out of sight, and then puts it in place whole."""

import contextlib
import errno
import os
import re
import shutil
import signal
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock
from safetensors import SafetensorError

from ..errors import QuantizationError, UnfinishedError
from ..marks import MANIFEST_NAME
from .documents import read_json, write_json

CONFIG_NAME = "config.json"
_HIDDEN = ".paddle-quant-partial"
_WEIGHTS = re.compile(r"(model|model_state|pytorch_model).*\.(safetensors|pdparams|bin)(\.index\.json)?")


class Staging:
    """`output` receives the result. `resume` outlives an interrupted run."""

    def __init__(self, target: Path, overwrite: bool) -> None:
        self.target, self._overwrite = Path(os.path.realpath(target.expanduser())), overwrite
        beside = self.target.parent / f".{self.target.name}{_HIDDEN}"
        # An existing folder may be a mount point or someone's current directory, so it is never replaced.
        self.root = self.target / _HIDDEN if self.target.is_dir() and not beside.is_dir() else beside
        self.output, self.resume, self._journal = (
            self.root / "output",
            self.root / "resume",
            self.root / "replacing.json",
        )

    def refuse_source(self, files: Iterable[Path]) -> None:
        for file in files:
            folder = file.parent.resolve()
            if self.target == folder or self.target in (*folder.parents, *file.resolve().parents):
                raise QuantizationError(
                    f"The work-dir {self.target} is or contains the source model. Choose another folder."
                )
            if folder in self.target.parents:
                raise QuantizationError(
                    f"The work-dir {self.target} lies inside the source model. Choose a folder outside it."
                )

    def _listed(self, path: Path) -> set[str]:
        """The files that an earlier run says it wrote."""
        with contextlib.suppress(QuantizationError, TypeError):
            return {
                name for name in read_json(path).get("files", ()) if Path(name).name == name and name not in ("", "..")
            }
        return set()

    def foreign(self) -> set[str]:
        present = {path.name for path in self.target.iterdir()} if self.target.is_dir() else set()
        return present - self._listed(self.target / MANIFEST_NAME) - self._listed(self._journal) - {_HIDDEN}

    def check(self, names: Iterable[str]) -> None:
        """Refuses a target in which writing these files would destroy something."""
        if not self.target.exists():
            return
        if not self.target.is_dir():
            raise QuantizationError(f"The work-dir {self.target} is a file. Choose a folder.")
        foreign = self.foreign()
        if not self._overwrite and (foreign or (self.target / CONFIG_NAME).exists()):
            raise QuantizationError(
                f"The work-dir {self.target} is not empty. "
                "Choose another, or pass --overwrite to replace an earlier result."
            )
        if clashes := sorted(foreign & {MANIFEST_NAME, *names} | set(filter(_WEIGHTS.fullmatch, foreign))):
            raise QuantizationError(
                f"{self.target} holds {clashes[0]}, which paddle-quant-plugin did not write and will not "
                "replace. Choose another folder."
            )

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with _explaining_disk_errors(self.target):
            self.root.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.root / "lock")
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                raise QuantizationError(
                    f"Another run is writing to {self.target}. Wait for it, or choose another work-dir."
                ) from None
            resumable = False
            try:
                shutil.rmtree(self.output, ignore_errors=True)
                self.output.mkdir()
                yield
            except BaseException as error:
                interrupted = isinstance(error, KeyboardInterrupt | UnfinishedError | MemoryError)
                resumable = self._journal.exists() or (interrupted and any(self.resume.glob("block-*.safetensors")))
                raise
            finally:
                shutil.rmtree(self.output if resumable else self.root, ignore_errors=True)
                lock.release()

    def publish(self) -> None:
        names = sorted((path.name for path in self.output.iterdir()), key=CONFIG_NAME.__eq__)
        for name in names:
            with (self.output / name).open("r+b") as file:
                os.fsync(file.fileno())
        with _uninterrupted():
            if not self.target.exists():
                self.output.rename(self.target)
                return
            # Nothing loads without its config, so that goes first and comes back last.
            old = self._listed(self.target / MANIFEST_NAME) | self._listed(self._journal)
            write_json(self._journal, {"files": sorted(old | set(names))})
            for name in sorted(old, key=CONFIG_NAME.__ne__):
                (self.target / name).unlink(missing_ok=True)
            for name in names:
                shutil.move(self.output / name, self.target / name)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C and SIGTERM back. Only the main thread can, and only it is interrupted."""
    held: list[int] = []
    handlers = {}
    with contextlib.suppress(ValueError):
        for number in (signal.SIGINT, signal.SIGTERM):
            handlers[number] = signal.signal(number, lambda number, frame: held.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        for caught in held:
            signal.raise_signal(caught)


@contextlib.contextmanager
def _explaining_disk_errors(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        code = error.errno if isinstance(error, OSError) else int((re.findall(r"os error (\d+)", str(error)) or [0])[0])
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise QuantizationError(
                f"No space is left on the disk of {target} ({os.strerror(code)}). "
                "Free some, or choose another work-dir."
            ) from None
        raise QuantizationError(f"Cannot write {target}: {error}. Choose a work-dir that you can write to.") from None
