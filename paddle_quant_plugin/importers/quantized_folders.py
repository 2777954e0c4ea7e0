"""Presents another tool's quantized folder as one of ours, with the same integers.

That folder knows a layer by Hugging Face's name for it, its `stored_name`. The model knows it by PaddleNLP's `name`.
"""

import contextlib
import functools
from collections.abc import Iterator
from types import ModuleType
from typing import NoReturn, cast

import numpy as np
import paddle
from paddle.nn import Layer

from ..checkpoints import encoding
from ..checkpoints.foreign import awq, compressed_tensors
from ..checkpoints.foreign.layers import ForeignLayer, QuantizationConfig
from ..checkpoints.lazy_tensors import LazyTensor, QuantizedState
from ..checkpoints.weight_files import Weights
from ..errors import QuantizationError
from ..manifest import Manifest, installed_versions
from ..nn.layers import is_plain
from ..nn.surgery import sublayer
from ..nn.vocabulary_head import is_output_head
from ..numerics.activations import Precision
from ..numerics.spec import LayerKind, LayerSpec
from .layouts import matched_tensors
from .locate import ModelFiles
from .tensor_names import match

_FORMATS: dict[str, ModuleType] = {compressed_tensors.METHOD: compressed_tensors, awq.METHOD: awq}


class _ForeignFolder:
    """Reads the quantized layers of a folder in one of the `_FORMATS`."""

    def __init__(self, files: ModelFiles, weights: Weights) -> None:
        self.name = files.name
        self.settings: QuantizationConfig = files.config["quantization_config"]
        self.method: str = self.settings["quant_method"]
        self._tensors = weights.tensors
        with self._explaining_errors():
            if self.method not in _FORMATS:
                raise ValueError(f"only {' and '.join(_FORMATS)} are read")
            self._format = _FORMATS[self.method]
            self._format.check(self.settings)

        mark = f".{self._format.MARK}"
        self.stored_names = [key.removesuffix(mark) for key in self._tensors if key.endswith(mark)]

    def float_tensors(self) -> dict[str, LazyTensor]:
        """All but those that make up the quantized weights."""
        quantized = {f"{layer}.{part}" for layer in self.stored_names for part in self._format.OWN_TENSORS}
        return {key: stored for key, stored in self._tensors.items() if key not in quantized}

    def read_layer(self, stored_name: str) -> ForeignLayer:
        def read_part(part: str) -> np.ndarray | None:
            stored = self._tensors.get(f"{stored_name}.{part}")
            return stored.read() if stored else None

        with self._explaining_errors(stored_name):
            return self._format.read(read_part, self.settings)

    @contextlib.contextmanager
    def _explaining_errors(self, stored_name: str = "") -> Iterator[None]:
        """A format's reader raises ValueError for what it does not support, and anything on malformed files."""
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
            cause = str(error) if isinstance(error, ValueError) else f"it is damaged ({error!r})"
            where = f" at {stored_name}" if stored_name else ""
            raise QuantizationError(
                f"Cannot open the {self.method} model {self.name}{where}: {cause}. "
                "Quantize its float original here instead."
            ) from None


def import_quantized_folder(model: Layer, files: ModelFiles, weights: Weights) -> QuantizedState:
    """The manifest and tensors that we would have stored. `model` is a skeleton built from the folder's config."""
    folder = _ForeignFolder(files, weights)
    stored_names = _stored_names(model, folder)
    if not stored_names:
        raise QuantizationError(f"{files.name} has no layer in the {folder.method} format. Download it again.")
    specs: dict[str, LayerSpec] = {}

    @functools.lru_cache(maxsize=1)  # a layer's tensors are read one after another
    def encoded(name: str) -> encoding.Tensors:
        return _encode(name, specs[name], folder.read_layer(stored_names[name]))

    def read_encoded(name: str, key: str) -> np.ndarray:
        return encoded(name)[key]

    quantized_tensors = {}
    for name, stored_name in stored_names.items():
        kind = _kind_of(model, name)
        if kind is None:
            raise QuantizationError(f"{files.name} has {stored_name} quantized, and only linear layers are read so.")
        specs[name] = _spec(folder.read_layer(stored_name), kind)
        for key, values in encoded(name).items():
            quantized_tensors[key] = LazyTensor(values.shape, functools.partial(read_encoded, name, key))

    # The folder must fit the model as a float one would, so each quantized weight is checked by its shape.
    shapes = {stored_names[name]: (spec.outputs, spec.inputs) for name, spec in specs.items()}
    as_if_float = folder.float_tensors()
    for stored_name in folder.stored_names:
        as_if_float[f"{stored_name}.weight"] = LazyTensor(shapes.get(stored_name, ()), _no_float_values)
    tensors = matched_tensors(model, Weights(as_if_float, framework="pt"), files.config, files.name) | quantized_tensors
    return QuantizedState(_manifest(folder, specs, tensors), tensors)


def _stored_names(model: Layer, folder: _ForeignFolder) -> dict[str, str]:
    """Of the model's layers that the folder holds quantized, by their names in the model."""
    layer_of_key = {f"{stored_name}.weight": stored_name for stored_name in folder.stored_names}
    matching = match(model, [*folder.float_tensors(), *layer_of_key], hugging_face=True)
    return {
        parameter.removesuffix(".weight"): layer_of_key[found.key]
        for parameter, found in matching.matches.items()
        if found.key in layer_of_key
    }


def _kind_of(model: Layer, name: str) -> LayerKind | None:
    """None for a layer that cannot take another tool's quantized weight."""
    layer = sublayer(model, name)
    if is_plain(layer, paddle.nn.Linear):
        return "linear"
    if is_output_head(layer) and not model.config.tie_word_embeddings:
        return "head"
    return None


def _spec(layer: ForeignLayer, kind: LayerKind) -> LayerSpec:
    format = layer.weight.format
    inputs, outputs = layer.weight.codes.shape
    if layer.activations != "float":
        return LayerSpec(kind, inputs, outputs, format, cast(Precision, layer.activations))
    # The native kernels round the activations all the same, as they do for our own weight-only schemes.
    rounding: Precision = "int8" if format.bits == 4 else "int16"
    return LayerSpec(kind, inputs, outputs, format, rounding, weight_only=True)


def _encode(name: str, spec: LayerSpec, layer: ForeignLayer) -> encoding.Tensors:
    tensors = encoding.encode(name, spec, layer.weight)
    if spec.activations == "static":
        tensors[encoding.input_step_name(name)] = np.array([layer.step], np.float32)
    return tensors


def _no_float_values() -> NoReturn:
    raise AssertionError("A quantized weight is read through its codes.")


def _manifest(folder: _ForeignFolder, specs: dict[str, LayerSpec], tensors: dict[str, LazyTensor]) -> Manifest:
    manifest = Manifest(
        recipe={"scheme": folder.method, "algorithm": "another tool"}, layers=specs, versions=installed_versions()
    )
    for key, stored in tensors.items():
        name = key.removesuffix(".weight")
        is_matrix = len(stored.shape) > 1 and "@" not in key  # scales and zero points have an @ in their names
        if is_matrix and name not in specs:
            manifest.float_layers[name] = "its source has it in float"
    if folder.settings.get("kv_cache_scheme"):
        manifest.notes.append("The source's KV cache scales go unused: the cache is float32.")
    return manifest
