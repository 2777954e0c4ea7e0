"""Builds a quantized folder in a hidden folder, and puts it in place only when it is complete.

It also turns file errors into messages that name the disk that is really full. The "target" is the user's work-dir. A
"foreign" file is a file in the target that we did not write.
"""

import contextlib
import errno
import logging
import os
import re
import shutil
import signal
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import filelock
from safetensors import SafetensorError

from ..errors import QuantizationError, UnfinishedError
from ..result_files import MANIFEST_NAME
from .checksums import folder_checksums, manifest_checksum, nested_files
from .model_folders import read_json, write_json

_log = logging.getLogger(__name__)

# A model does not load without its entry file. It is removed first and written last, so half a model never loads.
_ENTRY = re.compile(r"config\.json|pipeline\.yaml|(inference|model)\.(json|pdmodel|onnx)")
_WEIGHTS = re.compile(
    r"(model|model_state|pytorch_model).*\.(safetensors|pdparams|bin)(\.index\.json)?|inference\.(json|pd\w+|onnx)"
)
_RESUME_POINTS = ("block-*.safetensors", "training.safetensors")  # finished transformer blocks, and a QAT checkpoint
_EXPORT_LIST = "export.json"  # lists the files that we wrote into a folder that has no manifest
_HIDDEN = ".paddle-quant-partial"

_FULL_BYTES = 1 << 20  # a disk with less free space than this counts as full


class Staging:
    """The hidden folder, `root`, in which one run builds what goes into `target`.

    Its subfolder `output` receives the new files. Its subfolder `resume` holds finished work, and outlives an
    interruption. If `overwrite` is set, the target need not be empty, and an earlier run's files are replaced.
    """

    def __init__(self, target: Path, overwrite: bool) -> None:
        self.target = Path(os.path.realpath(target.expanduser()))
        self._overwrite = overwrite
        beside = self.target.parent / f".{self.target.name}{_HIDDEN}"
        # An existing folder may be a mount point or someone's current directory, so it is never replaced.
        self.root = self.target / _HIDDEN if self.target.is_dir() and not beside.is_dir() else beside
        self.output = self.root / "output"
        self.resume = self.root / "resume"
        # Lists the old and the new files while they are swapped, so that a run after a crash knows them as ours.
        self._journal = self.root / "replacing.json"

    def refuse_source(self, files: Iterable[Path], own_their_folder: bool = True) -> None:
        """Refuses a target that contains the source model's `files`.

        If `own_their_folder` is set, their folder belongs to the model, and a target inside it is refused too.
        """
        for file in files:
            folder = file.parent.resolve()
            if self.target == folder or self.target in (*folder.parents, *file.resolve().parents):
                raise QuantizationError(
                    f"The work-dir {self.target} is or contains the source model. Choose another folder."
                )
            if own_their_folder and folder in self.target.parents:
                raise QuantizationError(
                    f"The work-dir {self.target} lies inside the source model. Choose a folder outside it."
                )

    def foreign_files(self) -> set[str]:
        """Returns the names of the target's files that no earlier run wrote."""
        if not self.target.is_dir():
            return set()
        return set(os.listdir(self.target)) - self._own_files() - {_HIDDEN}

    def check(self, names: Iterable[str] = ()) -> None:
        """Refuses a target that is not empty, unless `overwrite` is set or an interrupted replacement left its files.

        It always refuses a target with foreign weights, or with a foreign file that the manifest or one of `names`
        would replace.
        """
        if not self.target.exists():
            return
        if not self.target.is_dir():
            raise QuantizationError(f"The work-dir {self.target} is a file. Choose a folder.")
        foreign = self.foreign_files()
        holds_result = self._own_files() and not self._journal.exists()
        if not self._overwrite and (foreign or holds_result):
            raise QuantizationError(
                f"The work-dir {self.target} is not empty. "
                "Choose another, or pass --overwrite to replace an earlier result."
            )
        written = {MANIFEST_NAME, *names}
        clashes = sorted(name for name in foreign if name in written or _WEIGHTS.fullmatch(name))
        if clashes:
            raise QuantizationError(
                f"{self.target} holds {clashes[0]}, which paddle-quant-plugin did not write and will not "
                "replace. Choose another folder."
            )

    @contextlib.contextmanager
    def publishing(self, may_replace: Collection[str] = ()) -> Iterator[Path]:
        """Yields the empty folder to fill, and puts its files in place unless there is an error.

        `may_replace` names files of the target that may be replaced even though they are foreign.
        """
        with explaining_disk_errors(self.target), self._locked():
            keeps_resume_points = False
            try:
                self.check()  # another run may have finished since the caller looked
                shutil.rmtree(self.output, ignore_errors=True)
                self.output.mkdir()
                with explaining_disk_errors(self.target):  # sees the disk before the clean-up below frees space
                    yield self.output
                _record_files(self.output)
                self.check(name for name in os.listdir(self.output) if name not in may_replace)
                self._put_in_place()
            except BaseException as error:
                keeps_resume_points = self._can_resume_after(error)
                if keeps_resume_points and isinstance(error, KeyboardInterrupt):
                    _log.warning("Stopped. The same command resumes from the work that is saved.")
                raise
            finally:
                shutil.rmtree(self.output if keeps_resume_points else self.root, ignore_errors=True)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.root / "lock").acquire(timeout=0)
        except filelock.Timeout:
            raise QuantizationError(
                f"Another run is writing to {self.target}. Wait for it, or choose another work-dir."
            ) from None
        with held:
            yield

    def _can_resume_after(self, error: BaseException) -> bool:
        """Returns whether the hidden folder holds something that the next run needs after this error."""
        if self._journal.exists():
            return True
        is_interruption = isinstance(error, KeyboardInterrupt | UnfinishedError | MemoryError)
        return is_interruption and any(any(self.resume.glob(pattern)) for pattern in _RESUME_POINTS)

    def _own_files(self) -> set[str]:
        """Returns the names of the target's files that an earlier run wrote."""
        names = _read_file_list(self._journal, self.target)
        for list_name in (MANIFEST_NAME, _EXPORT_LIST):
            listed = _read_file_list(self.target / list_name)
            if list_name in listed:  # a user's own file of that name does not list itself
                names |= listed
        return names

    def _put_in_place(self) -> None:
        """Flushes the new files to disk, and moves them into the target in place of an earlier run's files."""
        for path in filter(Path.is_file, self.output.rglob("*")):
            flush_to_disk(path)
        with _deferring_interrupts():
            if not self.target.exists():
                self.output.rename(self.target)
                return
            old = self._own_files()
            write_json(self._journal, {"files": sorted(old.union(os.listdir(self.output)))})
            _remove_own_files(self.target, old)
            _move_contents(self.output, self.target)


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _record_files(folder: Path) -> None:
    """Records the folder's file names and checksums in its manifest, or else in export.json.

    A later run replaces only the files that are listed there.
    """
    names = [*os.listdir(folder), *nested_files(folder)]
    checksums = folder_checksums(folder)
    if MANIFEST_NAME not in names:
        write_json(folder / _EXPORT_LIST, {"files": sorted({_EXPORT_LIST, *names}), "checksums": checksums})
        return
    manifest = read_json(folder / MANIFEST_NAME)
    checksums[MANIFEST_NAME] = manifest_checksum(manifest)
    write_json(folder / MANIFEST_NAME, manifest | {"files": sorted(names), "checksums": checksums})
    for stage_manifest in folder.glob(f"*/{MANIFEST_NAME}"):
        _record_files(stage_manifest.parent)


def _read_file_list(path: Path, folder: Path | None = None) -> set[str]:
    """Returns the files that the JSON file at `path` lists as written by an earlier run.

    A name that leads out of `folder`, by default the folder of `path`, is left out.
    """
    with contextlib.suppress(QuantizationError, TypeError):
        names = read_json(path).get("files", ())
        return {name for name in names if _stays_inside(folder or path.parent, name)}
    return set()


def _stays_inside(folder: Path, name: str) -> bool:
    """Returns whether a name stays in the folder, or in a direct subfolder that is no link."""
    subfolder, _, file_name = name.rpartition("/")
    parts = [subfolder, file_name] if "/" in name else [name]
    are_plain = all(Path(part).name == part and part not in ("", "..") for part in parts)
    return are_plain and not (subfolder and (folder / subfolder).is_symlink())


def _entry_last(names: Iterable[str]) -> list[str]:
    """Sorts the names so that the file without which nothing loads comes last."""
    return sorted(names, key=lambda name: bool(_ENTRY.fullmatch(name)))


def _remove_own_files(folder: Path, names: Iterable[str]) -> None:
    """Removes the named files, entry file first. In a named subfolder, it removes only files that we have listed."""
    for name in reversed(_entry_last(sorted(names))):  # a subfolder follows its files
        path = folder / name
        if path.is_dir() and not path.is_symlink():  # it may hold one model of a pipeline
            _remove_own_files(path, _read_file_list(path / MANIFEST_NAME))
            with contextlib.suppress(OSError):  # it holds someone else's file
                path.rmdir()
        elif path.parent.is_dir():
            path.unlink(missing_ok=True)


def _move_contents(source: Path, target: Path) -> None:
    """Moves all that `source` holds into `target`, entry file last, and merges subfolders that both have."""
    for name in _entry_last(os.listdir(source)):
        if (target / name).is_dir():
            _move_contents(source / name, target / name)
        else:
            shutil.move(source / name, target / name)


@contextlib.contextmanager
def _deferring_interrupts() -> Iterator[None]:
    """Holds Ctrl-C and SIGTERM back until the block ends.

    Outside the main thread it does nothing: only the main thread can set signal handlers, or be interrupted.
    """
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


def _error_number(error: BaseException) -> int | None:
    """Returns the errno of an OSError, or the errno that safetensors quotes in its message."""
    if isinstance(error, OSError):
        return error.errno
    found = re.search(r"os error (\d+)", str(error))
    return int(found[1]) if found else None


def _free_bytes(path: Path) -> int:
    existing = next(each for each in (path, *path.parents) if each.exists())
    return shutil.disk_usage(existing).free


def _no_temporary_space() -> QuantizationError:
    return QuantizationError(
        f"No space is left in the temporary folder {tempfile.gettempdir()}. Free some, or set TMPDIR to another."
    )


@contextlib.contextmanager
def explaining_temporary_space() -> Iterator[None]:
    """Reports any error as a lack of space if the temporary folder's disk is full.

    When paddle2onnx or an inference engine cannot write, it raises an error of its own, so the type does not tell.
    """
    try:
        yield
    except Exception as error:
        is_disk_error = isinstance(error, OSError | SafetensorError) and _error_number(error) == errno.ENOSPC
        if is_disk_error or _free_bytes(Path(tempfile.gettempdir())) < _FULL_BYTES:
            raise _no_temporary_space() from error
        raise


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields a temporary folder, and explains errors that come from its disk being full."""
    with explaining_temporary_space(), tempfile.TemporaryDirectory() as name, explaining_temporary_space():
        yield Path(name)  # the inner check sees the disk before the folder's removal frees it


def _names_file_in(error: BaseException, target: Path) -> bool:
    """Returns whether the error names a path in the target, a parent of the target, or the hidden folder beside it."""
    names = [getattr(error, "filename", None), getattr(error, "filename2", None)]
    paths = [Path(name) for name in names if isinstance(name, str | Path)]
    prefixes = (str(target), str(target.parent / f".{target.name}."))
    return any(str(path).startswith(prefixes) or target.is_relative_to(path) for path in paths)


@contextlib.contextmanager
def explaining_disk_errors(target: Path) -> Iterator[None]:
    """Explains the file errors of a run that writes `target`, and names the disk that is full."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        number = _error_number(error)
        temporary_is_fuller = _free_bytes(Path(tempfile.gettempdir())) + _FULL_BYTES < _free_bytes(target)
        if number == errno.ENOSPC and temporary_is_fuller and not _names_file_in(error, target):
            raise _no_temporary_space() from None
        if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise QuantizationError(
                f"No space is left on the disk of {target} ({os.strerror(number)}). "
                "Free some, or choose another work-dir."
            ) from None
        if getattr(error, "filename", None) and not _names_file_in(error, target):
            raise QuantizationError(f"Cannot use a file: {error}.") from None
        raise QuantizationError(f"Cannot write {target}: {error}. Choose a work-dir that you can write to.") from None
