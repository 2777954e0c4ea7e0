"""Finds a static-graph model's files. It imports little, since every `quantize` job calls it first."""

import glob
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ..errors import QuantizationError
from ..result_files import has_manifest
from ..runtime.checksums import fingerprint
from ..runtime.model_folders import is_own_file, licence_and_card, needed_files, require_own_file

STEM = "inference"
PADDLEX_CONFIG = "inference.yml"
PIR_SUFFIX = ".json"
LEGACY_SUFFIX = ".pdmodel"
ONNX_SUFFIX = ".onnx"
PARAMETERS_SUFFIX = ".pdiparams"

# The shape and the NumPy dtype name of each of a graph's inputs, by name. A free axis has the size -1.
DeclaredInputs = Mapping[str, tuple[list[int], str]]
FileFormat = Literal["onnx", "pir", "legacy"]
_FORMAT_OF_SUFFIX: dict[str, FileFormat] = {ONNX_SUFFIX: "onnx", PIR_SUFFIX: "pir"}
_OLDEST_PROGRAM_NAME = "__model__"
_STANDARD_PROGRAM_NAMES = (_OLDEST_PROGRAM_NAME, "model.pdmodel", "model.json")
_OLDEST_PARAMETERS_NAMES = ("__params__", "params")
_SUFFIXES_BY_PREFERENCE = (PIR_SUFFIX, LEGACY_SUFFIX, ONNX_SUFFIX, "")  # `__model__` has no suffix
_DYNAMIC_WEIGHTS_SUFFIXES = (".safetensors", ".pdparams", ".bin")
_SETTINGS_SUFFIXES = (".yml", ".yaml", ".txt", ".pkl")
# The files read by PaddleX, and by the deployment code of PaddleDetection, PaddleSeg, PaddleOCR and PaddleNLP.
_SETTINGS = (PADDLEX_CONFIG, "scaler.pkl", "infer_cfg.yml", "deploy.yaml", "label_list.txt", "dict.txt", "ppocr*.txt")
_TOKENIZER = (
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_COMPANIONS = (*_SETTINGS, *_TOKENIZER, *(f"tokenizer/{name}" for name in _TOKENIZER))


class UnsupportedGraphError(QuantizationError):
    """A valid model cannot be quantized as asked. A PaddleX pipeline reports the `cause`, and skips the model."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}")
        self.cause = cause


class ConversionError(UnsupportedGraphError):
    """A model cannot be converted to an ONNX graph that computes the same."""


@dataclass(frozen=True)
class GraphFiles:
    """The files of a static-graph model: a Paddle program or an ONNX graph.

    Attributes:
        program: The graph's file, also for ONNX.
        parameters: The combined parameters file. It is None for ONNX, and where each parameter has a file of its own.
        is_loose: The other files in the program's folder are unrelated to it, so it has no `companions`.
    """

    program: Path
    parameters: Path | None = None
    is_loose: bool = False

    @property
    def folder(self) -> Path:
        return self.program.parent

    @property
    def format(self) -> FileFormat:
        return _FORMAT_OF_SUFFIX.get(self.program.suffix, "legacy")

    @property
    def is_quantized(self) -> bool:
        return has_manifest(self.folder)

    @property
    def companions(self) -> dict[str, Path]:
        """Returns the preprocessing settings, dictionaries, licence and model card, by their names in the folder."""
        return {} if self.is_loose else needed_files(self.folder, _COMPANIONS) | licence_and_card(self.folder)

    @property
    def weights(self) -> list[Path]:
        """Returns the files that hold the weights. For ONNX, those are the graph and its external data."""
        if self.format == "onnx":
            return [self.program, *needed_files(self.folder, [f"{glob.escape(self.program.name)}[._]data"]).values()]
        if self.parameters:
            return [self.parameters]
        others = (path for path in _files_in(self.folder) if path != self.program and is_own_file(path, self.folder))
        return [path for path in others if path.suffix not in _SETTINGS_SUFFIXES]

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.weights)

    def fingerprint(self) -> str:
        """Returns one digest of the program, its weights and any inference.yml."""
        paths = [self.program, *self.weights]
        config = self.companions.get(PADDLEX_CONFIG)
        return fingerprint([*paths, config] if config else paths)


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_file())


def _with_parameters(program: Path) -> GraphFiles:
    """Returns the files of a program, with its combined parameters file if there is one."""
    if program.suffix == ONNX_SUFFIX:
        return GraphFiles(program)
    for name in (program.stem + PARAMETERS_SUFFIX, *_OLDEST_PARAMETERS_NAMES):
        parameters = program.parent / name
        if parameters.is_file():
            return GraphFiles(program, require_own_file(parameters, program.parent))
    return GraphFiles(program)


def _is_program(path: Path) -> bool:
    if path.suffix == PIR_SUFFIX:  # configs and vocabularies have this suffix too
        return path.stem == STEM or path.with_suffix(PARAMETERS_SUFFIX).is_file()
    return path.suffix in (LEGACY_SUFFIX, ONNX_SUFFIX) or path.name == _OLDEST_PROGRAM_NAME


def _program_in_folder(folder: Path) -> Path | None:
    """Returns a folder's preferred program, or None if it has none or holds a dynamic-graph (eager) checkpoint."""
    names = [path.name for path in folder.iterdir()]
    is_dynamic = "config.json" in names and any(name.endswith(_DYNAMIC_WEIGHTS_SUFFIXES) for name in names)
    if is_dynamic and PADDLEX_CONFIG not in names:
        return None
    programs = [path for path in _files_in(folder) if _is_program(path)]
    stems = {path.stem for path in programs}
    if STEM in stems:
        programs = [path for path in programs if path.stem == STEM]
    elif len(stems) > 1:
        raise QuantizationError(f"{folder} holds several programs ({', '.join(sorted(stems))}). Name one's file.")
    program = min(programs, key=_preference, default=None)
    return program and require_own_file(program, folder)


def _preference(program: Path) -> tuple[bool, int]:
    """Returns a sort key that puts complete models first. PaddleX's ONNX downloads include a weightless program."""
    is_whole = program.suffix == ONNX_SUFFIX or _with_parameters(program).parameters is not None
    return not is_whole, _SUFFIXES_BY_PREFERENCE.index(program.suffix)


def _is_loose(program: Path) -> bool:
    """Returns whether a program is unrelated to the rest of its folder.

    That is assumed if its name is not a standard one, unless it is the only program beside an inference.yml.
    """
    if program.stem == STEM or program.name in _STANDARD_PROGRAM_NAMES:
        return False
    stems = {path.stem for path in _files_in(program.parent) if _is_program(path)}
    return len(stems) > 1 or not (program.parent / PADDLEX_CONFIG).exists()


def find_graph(path: Path) -> GraphFiles | None:
    """Finds a static-graph model from its folder or one of its files. A dynamic-graph model's folder gives None."""
    path = path.expanduser().absolute()
    if path.is_file():
        suffixes = (PIR_SUFFIX, LEGACY_SUFFIX) if path.suffix == PARAMETERS_SUFFIX else (path.suffix,)
        program = next((each for each in map(path.with_suffix, suffixes) if each.is_file() and _is_program(each)), None)
        return replace(_with_parameters(program), is_loose=_is_loose(program)) if program else None
    program = _program_in_folder(path) if path.is_dir() else None
    return _with_parameters(program) if program else None


def prefer_onnx(files: GraphFiles) -> GraphFiles:
    """Returns the ONNX file of the same name beside a program, if there is one, or else the program."""
    path = files.program.with_suffix(ONNX_SUFFIX)
    return replace(files, program=path, parameters=None) if is_own_file(path, files.folder) else files
