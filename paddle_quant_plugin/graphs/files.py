"""Finds a static model's files. It imports little, since every run of `quantize` asks it first."""

from dataclasses import dataclass
from pathlib import Path

import xxhash

from ..errors import QuantizationError
from ..marks import MANIFEST_NAME

STEM, PADDLEX_CONFIG = "inference", "inference.yml"
_SUFFIXES = (".json", ".pdmodel", ".onnx")
_OLDEST = "__model__"
_DYNAMIC = (".safetensors", ".pdparams", ".bin")
_COMPANIONS = (".yml", ".yaml", ".txt")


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
        return self.program.suffix == ".onnx"

    @property
    def is_quantized(self) -> bool:
        return (self.folder / MANIFEST_NAME).exists()

    @property
    def companions(self) -> list[Path]:
        """Preprocessing settings, labels and dictionaries."""
        return sorted(path for path in self.folder.iterdir() if path.suffix in _COMPANIONS and path.is_file())

    @property
    def weights(self) -> list[Path]:
        if self.is_onnx:
            return [self.program, *self.folder.glob(f"{self.program.name}[._]data")]
        if self.parameters:
            return [self.parameters]
        others = {self.program, *self.companions}
        return sorted(path for path in self.folder.iterdir() if path.is_file() and path not in others)

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.weights)

    def fingerprint(self) -> str:
        return fingerprint([self.program, *self.weights, *self.folder.glob(PADDLEX_CONFIG)])


def fingerprint(paths: list[Path]) -> str:
    digest = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
        digest.update(b"\0")
    return digest.hexdigest()


def _beside(program: Path) -> GraphFiles:
    if program.suffix == ".onnx":
        return GraphFiles(program)
    names = (f"{program.stem}.pdiparams", "__params__", "params")
    return GraphFiles(program, next((path for name in names if (path := program.parent / name).is_file()), None))


def _is_program(path: Path) -> bool:
    if path.suffix == ".json":
        return path.stem == STEM or path.with_suffix(".pdiparams").is_file()
    return path.suffix in _SUFFIXES or path.name == _OLDEST


def find_graph(path: Path) -> GraphFiles | None:
    """The static model at a folder or one of its files. A folder with a dynamic checkpoint counts as that."""
    path = path.expanduser().absolute()
    if path.is_file():
        programs = [path.with_suffix(each) for each in _SUFFIXES[:2]] if path.suffix == ".pdiparams" else [path]
        return next((_beside(each) for each in programs if each.is_file() and _is_program(each)), None)
    if not path.is_dir():
        return None
    names = [each.name for each in path.iterdir()]
    if PADDLEX_CONFIG not in names and "config.json" in names and any(name.endswith(_DYNAMIC) for name in names):
        return None
    programs = sorted(filter(_is_program, filter(Path.is_file, path.iterdir())))
    programs = [each for each in programs if each.stem == STEM] or programs
    if len(stems := {each.stem for each in programs}) > 1:
        raise QuantizationError(f"{path} holds several programs ({', '.join(sorted(stems))}). Name one's file.")
    programs.sort(key=lambda each: (*_SUFFIXES, "").index(each.suffix))
    return _beside(programs[0]) if programs else None
