"""Where a dynamic float model comes from: a caller's layer, or a host's files."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import paddle
from paddle.nn import Layer

from ...checkpoints.float_model import FloatModel, refuse_quantized_tensors
from ...errors import QuantizationError
from ...nn.copying import copy_of
from ...nn.state import is_being_prepared
from ...nn.tensors import fill
from ..hosts import adapter_of, check_tensors


class Origin(ABC):
    """`companions` are the tokenizer's and other files that go with the weights, by their names in a folder."""

    weights: list[Path]
    companions: Mapping[str, Path]

    @abstractmethod
    def open_float(self) -> FloatModel: ...

    def source_files(self) -> list[Path]:
        return self.weights

    def files_left_out(self) -> list[str]:
        return []

    def spare_model(self) -> Layer:
        """Another model of the same structure, to assemble a trial in."""
        return self.open_float().model

    def leave_out(self, names: Collection[str]) -> None:  # noqa: B027
        """Drops the companions of these names, unless the model needs them."""

    def fetch_tokenizer(self, scratch: Path) -> None:  # noqa: B027
        """Gets the tokenizer's files, if they did not come with the weights."""

    @abstractmethod
    def has_tokenizer(self) -> bool: ...

    @abstractmethod
    def tokenizer(self) -> Any:
        """Loads it anew, since it can take more memory than a block. None if there is none."""

    @abstractmethod
    def provenance(self) -> dict[str, Any]:
        """For the manifest: the model's `name`, and what else it takes to find it again."""

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.weights)


class LiveOrigin(Origin):
    def __init__(self, model: Layer, tokenizer: Any = None) -> None:
        self.weights = []
        self.companions = {}
        self._model = model
        self._tokenizer = tokenizer

    def open_float(self) -> FloatModel:
        return FloatModel.live(self._model)

    def spare_model(self) -> Layer:
        return copy_of(self._model)

    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    def tokenizer(self) -> Any:
        return self._tokenizer

    def provenance(self) -> dict[str, Any]:
        return {"name": None}

    @property
    def weight_bytes(self) -> int:
        return self.open_float().float32_bytes


def float32_model(layer: Layer, inplace: bool) -> Layer:
    """A caller's layer or its copy, fit to be quantized."""
    if not isinstance(layer, Layer):
        raise QuantizationError(
            f"Expected a paddle.nn.Layer, not a {type(layer).__name__}. "
            "For a folder, use from_pretrained(path, quantize=...), or in PaddleX create_model(..., quantize=...)."
        )
    if is_being_prepared(layer):
        raise QuantizationError("The model is already being calibrated or trained. Finish that with convert(model).")
    refuse_quantized_tensors(layer.state_dict())
    check_tensors(layer.state_dict())

    model = layer if inplace else copy_of(layer)
    for original, copied in zip(layer.parameters(), model.parameters(), strict=True):
        copied.name = original.name  # an optimizer's checkpoint knows parameters by these
    for tensor in model.parameters() + model.buffers():
        if tensor.dtype in (paddle.float16, paddle.bfloat16, paddle.float64):
            fill(tensor, tensor.astype("float32").numpy())
    adapter_of(model).expose_heads()
    return model
