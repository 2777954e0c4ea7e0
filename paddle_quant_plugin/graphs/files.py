"""Finds a static model's files. It imports little, since every run of `quantize` asks it first."""

from dataclasses import dataclass
from pathlib import Path

from ..errors import QuantizationError
from ..marks import has_manifest
from ..runtime.checksums import fingerprint

STEM = "inference"
PADDLEX_CONFIG = "inference.yml"
PIR_SUFFIX = ".json"
LEGACY_SUFFIX = ".pdmodel"
ONNX_SUFFIX = ".onnx"
PARAMETERS_SUFFIX = ".pdiparams"

_OLDEST_PROGRAM_NAME = "__model__"
_OLDEST_PARAMETERS_NAMES = ("__params__", "params")
_SUFFIXES_BY_PREFERENCE = (PIR_SUFFIX, LEGACY_SUFFIX, ONNX_SUFFIX, "")  # the last is that of the oldest name
_DYNAMIC_WEIGHTS_SUFFIXES = (".safetensors", ".pdparams", ".bin")
_COMPANION_SUFFIXES = (".yml", ".yaml", ".txt", ".pkl")  # a time series model has its scaler in the last


class NotConvertible(QuantizationError):
    """A Paddle program has no ONNX form. `cause` says so without the remedy."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}")
        self.cause = cause


@dataclass(frozen=True)
class GraphFiles:
    """`parameters` is None for ONNX, and where each parameter has a file of its own."""

    program: Path
    parameters: Path | None = None

    @property
    def folder(self) -> Path:
        return self.program.parent

    @property
    def is_onnx(self) -> bool:
        return self.program.suffix == ONNX_SUFFIX

    @property
    def is_pir(self) -> bool:
        return self.program.suffix == PIR_SUFFIX

    @property
    def is_quantized(self) -> bool:
        return has_manifest(self.folder)

    @property
    def companions(self) -> list[Path]:
        """Preprocessing settings, labels and dictionaries."""
        return [path for path in _files_in(self.folder) if path.suffix in _COMPANION_SUFFIXES]

    @property
    def weights(self) -> list[Path]:
        if self.is_onnx:
            external_data = self.folder.glob(f"{self.program.name}[._]data")
            return [self.program, *external_data]
        if self.parameters:
            return [self.parameters]
        others = {self.program, *self.companions}
        return [path for path in _files_in(self.folder) if path not in others]

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.weights)

    def fingerprint(self) -> str:
        paths = [self.program, *self.weights]
        config = self.folder / PADDLEX_CONFIG
        if config.exists():
            paths.append(config)
        return fingerprint(paths)


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_file())


def _with_parameters(program: Path) -> GraphFiles:
    if program.suffix == ONNX_SUFFIX:
        return GraphFiles(program)
    for name in (program.stem + PARAMETERS_SUFFIX, *_OLDEST_PARAMETERS_NAMES):
        parameters = program.parent / name
        if parameters.is_file():
            return GraphFiles(program, parameters)
    return GraphFiles(program)


def _is_program(path: Path) -> bool:
    if path.suffix == PIR_SUFFIX:  # which configs and vocabularies share
        return path.stem == STEM or path.with_suffix(PARAMETERS_SUFFIX).is_file()
    return path.suffix in (LEGACY_SUFFIX, ONNX_SUFFIX) or path.name == _OLDEST_PROGRAM_NAME


def _program_of_file(path: Path) -> Path | None:
    """The file itself, or the program whose parameters it holds."""
    candidates = [path]
    if path.suffix == PARAMETERS_SUFFIX:
        candidates = [path.with_suffix(PIR_SUFFIX), path.with_suffix(LEGACY_SUFFIX)]
    return next((each for each in candidates if each.is_file() and _is_program(each)), None)


def _holds_dynamic_model(folder: Path) -> bool:
    names = [path.name for path in folder.iterdir()]
    if PADDLEX_CONFIG in names:
        return False
    return "config.json" in names and any(name.endswith(_DYNAMIC_WEIGHTS_SUFFIXES) for name in names)


def _program_in_folder(folder: Path) -> Path | None:
    if _holds_dynamic_model(folder):
        return None
    programs = [path for path in _files_in(folder) if _is_program(path)]
    stems = {path.stem for path in programs}
    if STEM in stems:
        programs = [path for path in programs if path.stem == STEM]
    elif len(stems) > 1:
        raise QuantizationError(f"{folder} holds several programs ({', '.join(sorted(stems))}). Name one's file.")
    return min(programs, key=lambda path: _SUFFIXES_BY_PREFERENCE.index(path.suffix), default=None)


def find_graph(path: Path) -> GraphFiles | None:
    """The static model at a folder or one of its files. A folder with a dynamic checkpoint counts as that."""
    path = path.expanduser().absolute()
    program = None
    if path.is_file():
        program = _program_of_file(path)
    elif path.is_dir():
        program = _program_in_folder(path)
    return _with_parameters(program) if program else None
