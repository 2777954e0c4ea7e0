"""quantization.json: what a quantized folder holds, and how it was made."""

from importlib import metadata
from pathlib import Path
from typing import Any, Literal, TypeVar

import pydantic

from .. import __version__
from ..errors import QuantizationError
from ..marks import MANIFEST_NAME
from ..numerics.spec import LayerSpec
from .documents import read_json, write_json

FORMAT_VERSION = 1


def _versions() -> dict[str, str]:
    import paddle

    return {
        "paddle-quant-plugin": __version__,
        "paddle": paddle.__version__,
        "paddlenlp": metadata.version("paddlenlp"),
    }


class _Common(pydantic.BaseModel):
    format_version: int = FORMAT_VERSION
    recipe: dict[str, Any]
    float_layers: dict[str, str] = {}  # the reason for each
    errors: dict[str, float] = {}  # each layer's relative error, of its output if calibrated, else of its weight
    notes: list[str] = []
    source: dict[str, Any] = {}
    calibration: dict[str, Any] | None = None
    versions: dict[str, str] = pydantic.Field(default_factory=_versions)
    files: list[str] = []

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST_NAME, self.model_dump(mode="json"))


class Manifest(_Common):
    layers: dict[str, LayerSpec]
    kv_cache: dict[str, Literal["int8", "static"]] = {}  # by attention layer; any other is float32


class GraphLayer(pydantic.BaseModel):
    operator: str
    bits: int
    activations: Literal["float", "static"] = "float"


class GraphManifest(_Common):
    """Of a static model, which its engine runs without us."""

    engine: Literal["paddle_static", "onnxruntime"]
    layers: dict[str, GraphLayer]
    fingerprint: str


_Kind = TypeVar("_Kind", bound=_Common)


def read_manifest(path: Path, kind: type[_Kind]) -> _Kind:
    document = read_json(path)
    version = document.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise QuantizationError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade paddle-quant-plugin."
        )
    try:
        if type(version) is not int or version < 1:
            raise QuantizationError(
                f"{path} has no valid format_version. Restore the file or quantize the model again."
            )
        return kind.model_validate(document)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise QuantizationError(
            f"{path} is damaged at {where}: {first['msg']}. Restore it or quantize the model again."
        ) from None
