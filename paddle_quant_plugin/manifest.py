"""quantization.json: what a quantized folder holds, and how it was made. docs/format.md describes it."""

from __future__ import annotations

import sys
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, TypeVar

import pydantic
from typing_extensions import NotRequired, TypedDict

from . import plugins
from .errors import QuantizationError
from .numerics.schemes import LayerSpec
from .numerics.weight import MIDDLE_BITS
from .result_files import MANIFEST_NAME, redact_data_paths
from .runtime.model_folders import read_json, write_json
from .version import __version__

FORMAT_VERSION = 2  # the latest. Only a result that needs it has it, as docs/format.md says.

CacheKind = Literal["int8", "static"]
EngineName = Literal["paddle_static", "onnxruntime"]


class CalibrationFacts(TypedDict):
    """How much data a model was calibrated on, and a digest of it."""

    samples: int
    tokens: NotRequired[int]
    fingerprint: str


class BaseManifest(pydantic.BaseModel):
    """What every kind of result records.

    Attributes:
        float_layers: The reason for each layer that stays in float.
        errors: Each layer's relative error: of its output if it was calibrated, else of its weight.
        source: The float model's name and fingerprint, and where a hub has it.
        files: The folder's files that are ours. They are listed as the folder is put in place.
        checksums: The digest of each of those files. Results of early releases have none.
    """

    format_version: int = 1
    recipe: dict[str, Any]
    float_layers: dict[str, str] = {}
    errors: dict[str, float] = {}
    notes: list[str] = []
    source: dict[str, str | None] = {}
    calibration: CalibrationFacts | None = None
    versions: dict[str, str] = {}
    files: list[str] = []
    checksums: dict[str, str] = {}

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json") | {"recipe": redact_data_paths(self.recipe)}

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST_NAME, self.as_json())


class Manifest(BaseManifest):
    """The manifest of a dynamic model.

    Attributes:
        kv_cache: The cache of each attention layer that does not keep it in float32.
        settings: The entries of the model's config that its weights were solved for.
        batch_norms: The batch norm that is folded into each convolution. Such a model is exported, and never stored.
    """

    layers: dict[str, LayerSpec]
    kv_cache: dict[str, CacheKind] = {}
    settings: dict[str, Any] = {}
    batch_norms: dict[str, str] = pydantic.Field(default={}, exclude=True)

    def as_json(self) -> dict[str, Any]:
        document = super().as_json()
        for layer in document["layers"].values():
            if layer["rotated"] or layer["format"]["bits"] in MIDDLE_BITS:
                document["format_version"] = 2
            if not layer["rotated"]:
                del layer["rotated"]
        return document


class GraphLayer(pydantic.BaseModel):
    """The manifest's entry for one quantized weight of a static model."""

    operator: str
    bits: int
    activations: Literal["float", "static", "dynamic"] = "float"


class GraphManifest(BaseManifest):
    """The manifest of a static model, which its engine runs without us. `fingerprint` digests its own files."""

    engine: EngineName
    layers: dict[str, GraphLayer]
    fingerprint: str


class PipelineManifest(BaseManifest):
    """The manifest of a pipeline. Each of its `stages` is a folder with a quantized model."""

    stages: list[str]


ManifestType = TypeVar("ManifestType", bound=BaseManifest)


def read_manifest(path: Path, kind: type[ManifestType]) -> ManifestType:
    document = read_json(path)
    version = document.get("format_version")
    if type(version) is not int or version < 1:
        raise QuantizationError(f"{path} has no valid format_version. Restore the file or quantize the model again.")
    if version > FORMAT_VERSION:
        raise QuantizationError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade paddle-quant-plugin."
        )
    try:
        return kind.model_validate(document)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise QuantizationError(
            f"{path} is damaged at {where}: {first['msg']}. Restore it or quantize the model again."
        ) from None


def installed_version(distribution: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=distribution)), None)


def installed_versions() -> dict[str, str]:
    """Returns the versions that a manifest records: ours, Paddle's and those of the installed hosts."""
    versions = {"paddle-quant-plugin": __version__, "paddle": sys.modules["paddle"].__version__}
    hosts = {name: installed_version(name) for name in plugins.registry("hosts")}
    return versions | {name: version for name, version in hosts.items() if version}
