"""The sources of a dynamic-graph (eager) model: a caller's layer, or the files of a host such as PaddleNLP.

A skeleton is a model whose parameters are not allocated. A result is a quantized model's folder that we wrote.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import paddle
from paddle.nn import Layer

from ...checkpoints.float_model import FloatModel, already_quantized_error, require_plain_float_tensors
from ...checkpoints.integrity import require_same_settings, verify
from ...checkpoints.lazy_tensors import LazyTensor, QuantizedState
from ...checkpoints.weight_files import Weights, open_weights
from ...errors import QuantizationError
from ...evaluation.report import LayerReport, Report, Size
from ...manifest import Manifest, read_manifest
from ...nn.copying import copy_model
from ...nn.state import get_state, is_being_prepared
from ...nn.tensors import fill
from ...result_files import CONFIG_NAME, MANIFEST_NAME, TRAINING_PLAN_NAME
from ...runtime.checksums import checksum
from ...runtime.model_folders import names_left_out, read_json
from ..backend import StoredModel
from .adapter import get_adapter
from .building import build_model, describe_manifest, describe_runtime

_LEGACY_CONFIG_NAME = "model_config.json"


class ModelSource(ABC):
    """The source of a float model. `companions` maps the names of its tokenizer and config files to their paths."""

    weights: list[Path]
    companions: Mapping[str, Path]

    @abstractmethod
    def open_float(self) -> FloatModel:
        """Returns the float model, whose weights may be read only when they are needed."""

    def source_files(self) -> list[Path]:
        return self.weights

    def files_left_out(self) -> list[str]:
        """Returns the names of the files in the source's folder that are not copied into the result."""
        return []

    def identity(self) -> object:
        """Returns the name and the checksum of every file that the model reads."""
        return [(path.name, checksum(path)) for path in (*self.weights, *self.companions.values())]

    def spare_model(self) -> Layer:
        """Returns another model of the same structure, which the caller may change, as to try out a quantization."""
        return self.open_float().model

    def leave_out(self, names: Collection[str]) -> None:  # noqa: B027
        """Drops the companions of these names, unless the model needs them."""

    def fetch_tokenizer(self, scratch: Path) -> None:  # noqa: B027
        """Gets the tokenizer's files, if they did not come with the weights."""

    def has_tokenizer(self) -> bool:
        return False

    def tokenizer(self) -> Any:
        """Returns the tokenizer, or None.

        A tokenizer in files is loaded anew each time, since it can take more memory than a transformer block.
        """
        return None

    @abstractmethod
    def provenance(self) -> dict[str, Any]:
        """Returns what the manifest records: the model's `name`, and what else it takes to find it again."""

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.weights)


class LiveModel(ModelSource):
    """A caller's model that is in memory already."""

    def __init__(self, model: Layer, tokenizer: Any = None) -> None:
        self.weights = []
        self.companions = {}
        self._model = model
        self._tokenizer = tokenizer

    def open_float(self) -> FloatModel:
        return FloatModel.live(self._model)

    def spare_model(self) -> Layer:
        return copy_model(self._model)

    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    def tokenizer(self) -> Any:
        return self._tokenizer

    def provenance(self) -> dict[str, Any]:
        return {"name": None}

    @property
    def weight_bytes(self) -> int:
        return self.open_float().float32_bytes


def to_float32_model(layer: Layer, inplace: bool) -> Layer:
    """Returns a caller's layer or a copy of it, in float32, after checking that it can be quantized."""
    if not isinstance(layer, Layer):
        raise QuantizationError(
            f"Expected a paddle.nn.Layer, not a {type(layer).__name__}. "
            "For a folder, use from_pretrained(path, quantize=...), or in PaddleX create_model(..., quantize=...)."
        )
    if is_being_prepared(layer):
        raise QuantizationError("The model is already being calibrated or trained. Finish that with convert(model).")
    require_plain_float_tensors(layer.state_dict())
    model = layer if inplace else copy_model(layer)
    for original, copied in zip(layer.parameters(), model.parameters(), strict=True):
        copied.name = original.name  # an optimizer's checkpoint knows parameters by these
    for tensor in model.parameters() + model.buffers():
        if tensor.dtype in (paddle.float16, paddle.bfloat16, paddle.float64):
            fill(tensor, tensor.astype("float32").numpy())
    get_adapter(model).expose_heads()
    return model


class Checkpoint(StoredModel, ModelSource):
    """A dynamic-graph model's files, float or quantized. Each host's subclass builds the model and names its tensors.

    Attributes:
        manifest: The path of quantization.json, if the files are one of our results.
    """

    manifest: Path | None

    @abstractmethod
    def at(self, folder: Path) -> "Checkpoint":
        """Returns the checkpoint in another folder, of the same host."""

    @abstractmethod
    def build_skeleton(self, weights: Weights) -> Layer:
        """Builds the model in float32 and eval mode, without allocating its parameters."""

    @abstractmethod
    def match_tensors(self, model: Layer, weights: Weights) -> dict[str, LazyTensor]:
        """Returns the float tensors under the skeleton's names, and in its layout."""

    def read_weights(self) -> Weights:
        return open_weights(self.weights)

    def rename_for_model(self, model: Layer, contents: QuantizedState) -> QuantizedState:
        """Returns a result's contents under the skeleton's names."""
        return contents

    def is_in_training(self) -> bool:
        """Returns whether the files were saved from a model that `prepare_qat` returned."""
        return False

    def require_text_model(self) -> None:
        """Raises if the model is known, even before it is loaded, to take no text prompt."""

    def provenance(self) -> dict[str, Any]:
        return {"name": self.name}

    def files_left_out(self) -> list[str]:
        folder = Path(self.name)
        describing = [folder / name for name in (CONFIG_NAME, _LEGACY_CONFIG_NAME, TRAINING_PLAN_NAME)]
        used = [*self.source_files(), *self.companions.values(), *describing, *folder.glob("*.index.json")]
        return names_left_out(folder, used)

    def open_float(self) -> FloatModel:
        if self.manifest:
            raise already_quantized_error(f"{self.name} is an output of paddle-quant-plugin")
        weights = self.read_weights()
        require_plain_float_tensors(weights.tensors)
        model = self.build_skeleton(weights)
        return FloatModel(model, self.match_tensors(model, weights))

    def manifest_path(self) -> Path:
        if not self.manifest:
            raise QuantizationError(
                f"{self.name} has no {MANIFEST_NAME}, so it is no complete quantized model. "
                "Give the work-dir of `quantize`."
            )
        return self.manifest

    def load(self) -> Layer:
        """Verifies the files of a quantized model, and builds it on the CPU."""
        folder = self.manifest_path().parent
        manifest = read_manifest(self.manifest_path(), Manifest)
        weights = self.read_weights()
        others = set(self.companions.values())
        config = folder / CONFIG_NAME
        if config.is_file():  # a caller may have given a config instead
            require_same_settings(config, read_json(config), manifest)
            others.add(config)
        verify(folder, manifest, self.weights, sorted(others))
        model = self.build_skeleton(weights)
        return build_model(
            model, self.rename_for_model(model, QuantizedState(manifest, weights.tensors)), self.companions
        )

    def inspect(self) -> Report:
        """Loads a quantized model, and describes it for the `inspect` command."""
        model = self.load()
        manifest = get_state(model).manifest
        report = describe_manifest(manifest, Size(bytes=self.weight_bytes))
        for name, entry in manifest.model_dump(mode="json")["layers"].items():
            report.per_layer[name] = LayerReport(**entry, **report.per_layer[name].model_dump())
        report.format_version = manifest.format_version
        report.runtime = describe_runtime(model)
        return report
