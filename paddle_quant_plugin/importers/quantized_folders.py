"""Presents another tool's quantized folder (AWQ or compressed-tensors) as one of ours, with the same integers.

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
from ..checkpoints.foreign.common import ForeignLayer, QuantizationConfig
from ..checkpoints.lazy_tensors import LazyTensor, QuantizedState
from ..checkpoints.weight_files import Weights
from ..errors import QuantizationError
from ..manifest import Manifest, installed_versions
from ..nn.layers import is_plain
from ..nn.surgery import sublayer
from ..nn.vocabulary_head import is_output_head
from ..numerics.activations import Precision
from ..numerics.schemes import LayerKind, LayerSpec
from .locate import ModelFiles
from .tensor_names import match_checkpoint, match_keys

_FORMATS: dict[str, ModuleType] = {compressed_tensors.METHOD: compressed_tensors, awq.METHOD: awq}


class _ForeignFolder:
    """Another tool's folder. `stored_names` are its quantized layers, and `float_tensors` are its other tensors."""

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
        quantized = {f"{layer}.{part}" for layer in self.stored_names for part in self._format.OWN_TENSORS}
        self.float_tensors = {key: stored for key, stored in self._tensors.items() if key not in quantized}

    def read_layer(self, stored_name: str) -> ForeignLayer:
        def read_part(part: str) -> np.ndarray | None:
            stored = self._tensors.get(f"{stored_name}.{part}")
            return stored.read() if stored else None

        with self._explaining_errors(f" at {stored_name}"):
            return self._format.read(read_part, self.settings)

    @contextlib.contextmanager
    def _explaining_errors(self, where: str = "") -> Iterator[None]:
        """Rewords a reader's errors: a ValueError for what it does not support, and any other for malformed files."""
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
            cause = str(error) if isinstance(error, ValueError) else f"it is damaged ({error!r})"
            raise QuantizationError(
                f"Cannot open the {self.method} model {self.name}{where}: {cause}. "
                "Quantize its float original here instead."
            ) from None


def import_quantized_folder(model: Layer, files: ModelFiles, weights: Weights) -> QuantizedState:
    """Returns the manifest and tensors that we would have stored for this folder.

    `model` is built from the folder's config, and needs no weights.
    """
    folder = _ForeignFolder(files, weights)
    stored_names = _match_quantized_layers(model, folder)
    if not stored_names:
        raise QuantizationError(f"{files.name} has no layer in the {folder.method} format. Download it again.")
    specs: dict[str, LayerSpec] = {}

    @functools.lru_cache(maxsize=1)  # a layer's tensors are read one after another
    def encode_layer(name: str) -> encoding.Tensors:
        layer = folder.read_layer(stored_names[name])
        encoded = encoding.encode(name, specs[name], layer.weight)
        if specs[name].activations == "static":
            encoded[encoding.input_scale_name(name)] = np.array([layer.step], np.float32)
        return encoded

    def read_encoded(name: str, key: str) -> np.ndarray:
        return encode_layer(name)[key]

    quantized_tensors = {}
    for name, stored_name in stored_names.items():
        layer = sublayer(model, name)
        is_linear = is_plain(layer, paddle.nn.Linear)
        if not (is_linear or (is_output_head(layer) and not model.config.tie_word_embeddings)):
            raise QuantizationError(f"{files.name} has {stored_name} quantized, and only linear layers are read so.")
        specs[name] = _make_spec(folder.read_layer(stored_name), "linear" if is_linear else "head")
        for key, values in encode_layer(name).items():
            quantized_tensors[key] = LazyTensor(values.shape, functools.partial(read_encoded, name, key))

    # The folder must fit the model as a float checkpoint would, so each quantized weight is checked by its shape.
    shapes = {stored_names[name]: (spec.outputs, spec.inputs) for name, spec in specs.items()}
    as_float = Weights(dict(folder.float_tensors), framework="pt")
    for stored_name in folder.stored_names:
        as_float.tensors[f"{stored_name}.weight"] = LazyTensor(shapes.get(stored_name, ()), _refuse_float_read)
    tensors = match_checkpoint(model, as_float, files.config, files.name) | quantized_tensors
    return QuantizedState(_make_manifest(folder, specs, tensors), tensors)


def _match_quantized_layers(model: Layer, folder: _ForeignFolder) -> dict[str, str]:
    """Returns the stored name of each layer that the folder holds quantized, by the layer's name in the model."""
    layers = {f"{stored_name}.weight": stored_name for stored_name in folder.stored_names}
    matches, _ = match_keys(model, [*folder.float_tensors, *layers], hugging_face=True)
    return {name.removesuffix(".weight"): layers[found.key] for name, found in matches.items() if found.key in layers}


def _make_spec(layer: ForeignLayer, kind: LayerKind) -> LayerSpec:
    """Returns our description of another tool's layer: its shape, weight format and activation precision."""
    format = layer.weight.format
    inputs, outputs = layer.weight.codes.shape
    if layer.activations != "float":
        return LayerSpec(kind, inputs, outputs, format, cast(Precision, layer.activations))
    # The native kernels quantize the activations all the same, as they do for our own weight-only schemes.
    return LayerSpec(kind, inputs, outputs, format, "int8" if format.bits == 4 else "int16", weight_only=True)


def _refuse_float_read() -> NoReturn:
    """Refuses to read the placeholder of a quantized weight, which exists only so that its shape can be checked."""
    raise AssertionError("A quantized weight is read through its codes.")


def _make_manifest(folder: _ForeignFolder, specs: dict[str, LayerSpec], tensors: dict[str, LazyTensor]) -> Manifest:
    recipe = {"scheme": folder.method, "algorithm": "another tool"}
    manifest = Manifest(recipe=recipe, layers=specs, versions=installed_versions())
    for key, stored in tensors.items():
        name = key.removesuffix(".weight")
        is_matrix = len(stored.shape) > 1 and "@" not in key  # scales and zero points have an @ in their names
        if is_matrix and name not in specs:
            manifest.float_layers[name] = "its source has it in float"
    if folder.settings.get("kv_cache_scheme"):
        manifest.notes.append("The source's KV cache scales go unused: the cache is float32.")
    return manifest
