"""What a third party's plugin implements: the hooks of the entry-point group `paddle_quant`, a host, and an exporter.

A host is a library whose models we quantize, such as PaddleNLP.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pluggy

from .errors import QuantizationError

if TYPE_CHECKING:
    import numpy as np
    from paddle.nn import Layer

    from .algorithms.problem import Algorithm
    from .architectures.tables import Architecture
    from .kernels.interface import Kernels
    from .numerics.observers import Observer
    from .numerics.schemes import Scheme
    from .numerics.weight import QuantizedWeight, WeightFormat

GROUP = "paddle_quant"
hookimpl = pluggy.HookimplMarker(GROUP)
_hookspec = pluggy.HookspecMarker(GROUP)


@_hookspec
def paddle_quant_schemes() -> Iterable[Scheme]:
    """Returns values for `--scheme`."""


@_hookspec
def paddle_quant_algorithms() -> Iterable[Algorithm]:
    """Returns values for `--algorithm`. Each can be used alone, or joined with others as in "awq+gptq"."""


@_hookspec
def paddle_quant_observers() -> Iterable[Observer]:
    """Returns values for `--observer`."""


@_hookspec
def paddle_quant_kernels() -> Iterable[Kernels]:
    """Returns the kernels that run on this machine."""


@_hookspec
def paddle_quant_architectures() -> Iterable[Architecture]:
    """Returns model families, each named by its config's `model_type` or its class name."""


@_hookspec
def paddle_quant_exporters() -> Iterable[Exporter]:
    """Returns values for `export --format`."""


@_hookspec
def paddle_quant_commands() -> Iterable[Callable[..., None]]:
    """Returns Typer command functions. Each becomes a subcommand under its own name."""


@_hookspec
def paddle_quant_hosts() -> Iterable[Host]:
    """Returns hosts: libraries whose models the commands accept."""


@dataclass(frozen=True)
class Location:
    """A model as the user names it.

    Attributes:
        model: A path, a host's own name for the model, or its id on a hub.
        subfolder: The value of `--subfolder`.
        hub: The value of `--source`.
        adapter: The folder of a LoRA adapter to merge into the model.
    """

    model: str
    subfolder: str = ""
    hub: str = "auto"
    adapter: str | None = None


class Host:
    """A library whose models the commands accept. A plugin subclasses it, and defines `name`, `claims` and `build`.

    A model is a folder with .safetensors or .pdparams files, whose tensors have the names of its state dict.

    Attributes:
        name: The name of the library's distribution. Each quantized folder records that distribution's version.
        priority: If several hosts claim a model, the highest priority wins. The built-in hosts have 10 to 30.
        companions: Globs for the files that `build` reads, such as configs. They are copied into each quantized folder.
    """

    name: str
    priority = 100
    companions: Sequence[str] = ("config.json",)

    def claims(self, location: Location) -> bool:
        """Returns whether the model, float or quantized, belongs to this library. It is called for every model."""
        raise NotImplementedError

    def find_folder(self, location: Location) -> Path:
        """Returns the folder of a model that this host claims. It may download the model first."""
        return Path(location.model, location.subfolder)

    def build(self, folder: Path) -> Layer:
        """Constructs the float model from the folder's `companions`, and loads no weights into it."""
        raise NotImplementedError

    def read_batches(self, path: str) -> Iterable[Any]:
        """Turns the value of `--calib` or `--eval` into the model's input batches, as `quantize` takes them."""
        raise QuantizationError(f"The host {self.name} reads no data. Leave --calib and --eval out.")

    # Only the built-in hosts override these two methods. They do so to support static-graph models, pipelines and the
    # fused path (whole transformer blocks in one native call).

    def _find(self, location: Location) -> Any:
        """Returns a `StoredModel` that can open the model, or None to have it opened through the public methods."""

    def _adapt(self, model: Layer) -> Any:
        """Returns an `Adapter` with what this host knows about the model, or None if it knows nothing special."""


@dataclass(frozen=True, kw_only=True)
class LayerView:
    """One quantized layer. Whatever its kind, its weight is a matrix [inputs, outputs].

    Attributes:
        kind: An embedding has a column for each token. A convolution has a row for each input channel of a group
            and each position of its kernel.
        activations: Whether its input stays "float", is "int8" with dynamic scales, or has a "static" scale.
        input_step: The input's static scale, or None.
        tied_to: The layer whose weight it shares, or None.
        weight: Call it to unpack a copy of the integer codes, scales and zero points.
    """

    kind: Literal["linear", "embedding", "head", "convolution"]
    inputs: int
    outputs: int
    format: WeightFormat
    activations: Literal["float", "int8", "static"]
    input_step: float | None
    tied_to: str | None
    weight: Callable[[], QuantizedWeight]


@dataclass(frozen=True, kw_only=True)
class ModelView:
    """A quantized model as plain data, for exporters. Layers are keyed by path. Each array is a copy, made when read.

    `layers`, `float_matrices` and `tensors` together hold all of the model's weights.

    Attributes:
        family: The `model_type` of its config, or else its class name.
        base_path: The path of the model without its task's head.
        config: Its sizes and settings under Hugging Face's names. It is empty for a model without a config.
        recipe: The fields of the recipe that made it.
        layers: The quantized layers.
        float_matrices: The weights [inputs, outputs] of the linear layers, embeddings and heads that stay in float.
        tensors: All else in its state dict, such as biases and norms, with the state dict's names and shapes.
            A batch norm that was folded into a convolution is in that layer's scales and bias. A convolution's
            activations are quantized by the `scale` and `zero_point` under its `input_rounding` and `output_rounding`.
        kv_cache: The attention layers whose cache is int8. Each maps to its static scales [keys and values, heads],
            or to None if its scales are dynamic.
    """

    family: str
    base_path: str
    config: Mapping[str, Any]
    recipe: Mapping[str, Any]
    layers: Mapping[str, LayerView]
    float_matrices: Mapping[str, np.ndarray]
    tensors: Mapping[str, np.ndarray]
    kv_cache: Mapping[str, np.ndarray | None]


@dataclass(frozen=True)
class Export:
    """One job for an exporter.

    Attributes:
        model: The quantized model, to run or to trace. Do not change it.
        folder: The empty folder to fill. It reaches the user only if `Exporter.write` returns without an error.
        companions: The tokenizer's files, the licence and the like, by the names that they should have in `folder`.
        input_spec: What the user gave as `input_spec`, or None.
        examples: Batches to check the export on, or None.
        quantized: The model's weights and settings.
    """

    model: Layer
    folder: Path
    companions: Mapping[str, Path]
    input_spec: Any
    examples: Any
    quantized: ModelView


@dataclass(frozen=True)
class Exporter:
    """A value for `export --format`.

    Attributes:
        write: Fills the folder, checks what it wrote, and returns what the report should say, as JSON values. The
            command prints the keys `bytes` and `notes`. If the format cannot hold the model, `write` raises
            QuantizationError.
        options: The options that `--export-to` chooses, unless the user has. Any `scheme` is also what `auto` takes.
        check: Raises QuantizationError if the format cannot hold a model with these quantized layers. It is called
            before `write`, and for `--export-to` also before any work, so it must read no weights.
        bits: The widths that the format stores, to which a budget keeps. With only one, a budget changes no layer.
    """

    name: str
    write: Callable[[Export], dict[str, Any]]
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    check: Callable[[Layer, Mapping[str, LayerView]], None] = lambda model, layers: None
    bits: Collection[int] = (4, 8)
