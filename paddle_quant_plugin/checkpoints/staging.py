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

# Nothing loads without its entry file.
_ENTRY = re.compile(r"config\.json|pipeline\.yaml|(inference|model)\.(json|pdmodel|onnx)")
_RESUME_POINTS = ("block-*.safetensors", "training.safetensors")
_EXPORT_LIST = "export.json"
_HIDDEN = ".paddle-quant-partial"
_WEIGHTS = re.compile(
    r"(model|model_state|pytorch_model).*\.(safetensors|pdparams|bin)(\.index\.json)?|inference\.(json|pd\w+|onnx)"
)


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
        return present - self._ours() - {_HIDDEN}

    def check(self, names: Iterable[str]) -> None:
        """Refuses a target in which writing these files would destroy something."""
        if not self.target.exists():
            return
        if not self.target.is_dir():
            raise QuantizationError(f"The work-dir {self.target} is a file. Choose a folder.")
        foreign = self.foreign()
        if not self._overwrite and (foreign or (self._ours() and not self._journal.exists())):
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
                resumable = self._journal.exists() or (
                    interrupted and any(path for name in _RESUME_POINTS for path in self.resume.glob(name))
                )
                raise
            finally:
                shutil.rmtree(self.output if resumable else self.root, ignore_errors=True)
                lock.release()

    def list_output(self) -> None:
        """Notes the files of a result that has no manifest, so that a later run may replace them."""
        if not (self.output / MANIFEST_NAME).exists():
            write_json(self.output / _EXPORT_LIST, {"files": sorted([_EXPORT_LIST, *os.listdir(self.output)])})

    def _ours(self) -> set[str]:
        lists = (self.target / MANIFEST_NAME, self.target / _EXPORT_LIST, self._journal)
        return {name for path in lists for name in self._listed(path)}

    def publish(self) -> None:
        names = _entry_last(os.listdir(self.output))
        for path in filter(Path.is_file, self.output.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        with _uninterrupted():
            if not self.target.exists():
                self.output.rename(self.target)
                return
            old = self._ours()
            write_json(self._journal, {"files": sorted(old | set(names))})
            self._remove(self.target, old)
            _move(self.output, self.target)

    def _remove(self, folder: Path, names: Iterable[str]) -> None:
        for path in (folder / name for name in reversed(_entry_last(names))):
            if path.is_dir() and not path.is_symlink():  # a pipeline's stage
                self._remove(path, self._listed(path / MANIFEST_NAME))
                with contextlib.suppress(OSError):  # it holds someone else's file
                    path.rmdir()
            else:
                path.unlink(missing_ok=True)


def _entry_last(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: bool(_ENTRY.fullmatch(name)))


def _move(source: Path, target: Path) -> None:
    for name in _entry_last(os.listdir(source)):
        (_move if (target / name).is_dir() else shutil.move)(source / name, target / name)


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
