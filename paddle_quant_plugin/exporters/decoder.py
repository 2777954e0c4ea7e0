"""A quantized language model, taken apart into the separate projections that other formats name."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .. import plugins
from ..checkpoints.encoding import Tensors, encode_float
from ..checkpoints.foreign.common import ForeignLayer
from ..checkpoints.weight_files import write_weights
from ..errors import QuantizationError
from ..nn.surgery import is_within, join_path, relative_path
from ..numerics.weight import QuantizedWeight
from ..plugin_api import ModelView

HEAD = "lm_head"
EMBEDDING = "embed_tokens"
_FLOAT16_PEAKS = (1e-2, 6e4)  # between which float16 holds a dequantized embedding table closely enough

ColumnSelection = np.ndarray | slice
Matrix = QuantizedWeight | np.ndarray  # [inputs, outputs]


@dataclass
class DecoderWeights:
    """A language model's tensors, with a matrix for each projection. Their names lack the base model's path.

    Attributes:
        layers: The quantized projections.
        float_matrices: The other projections and an untied head, as [inputs, outputs].
        others: The embedding, the norms and the biases, by the names of their tensors.
    """

    layers: dict[str, ForeignLayer] = field(default_factory=dict)
    float_matrices: Tensors = field(default_factory=dict)
    others: Tensors = field(default_factory=dict)


def split_blocks(view: ModelView, format: str) -> DecoderWeights:
    """Returns a language model's tensors, without its embeddings and its head."""
    table = plugins.registry("architectures")[view.family]
    blocks = join_path(view.base_path, table.blocks)
    if "head_dim" not in view.config:
        raise QuantizationError(f"{format} holds only the usual blocks of {view.family}, and this model has others.")
    decoder = DecoderWeights()
    for name in (*view.layers, *view.float_matrices):
        if is_within(name, blocks):
            _add_projection(decoder, view, name)
    if not decoder.layers:
        raise QuantizationError(f"No projection is quantized, so {format} has nothing to hold. Use --scheme w4a16.")
    for name in view.tensors:
        if "norm" in name:
            decoder.others[relative_path(name, view.base_path)] = view.tensors[name]
    return decoder


def split_decoder(view: ModelView, format: str) -> DecoderWeights:
    """Returns a language model's tensors, with its embedding and any untied head in float."""
    decoder = split_blocks(view, format)
    table = _float_vocabulary_matrix(view, join_path(view.base_path, EMBEDDING))
    head = _float_vocabulary_matrix(view, HEAD)
    decoder.others[f"{EMBEDDING}.weight"] = table.T
    if not np.array_equal(table, head):
        decoder.float_matrices[HEAD] = head
    return decoder


def read_matrix(view: ModelView, name: str) -> Matrix:
    return view.layers[name].weight() if name in view.layers else view.float_matrices[name]


def _add_projection(decoder: DecoderWeights, view: ModelView, name: str) -> None:
    """Adds a layer to `decoder`, as several projections if it is a joint QKV or gate-and-up layer."""
    layer = view.layers.get(name)
    weight = read_matrix(view, name)
    outputs = layer.outputs if layer else weight.shape[1]  # type: ignore[union-attr]
    for part, columns in _split_fused(view.config, relative_path(name, view.base_path), outputs):
        if isinstance(weight, np.ndarray):
            decoder.float_matrices[part] = encode_float(weight[:, columns])
        elif layer:
            decoder.layers[part] = ForeignLayer(weight.columns(columns), layer.activations, layer.input_step or 0.0)
        if f"{name}.bias" in view.tensors:
            decoder.others[f"{part}.bias"] = view.tensors[f"{name}.bias"][columns]


def _split_fused(config: Mapping[str, Any], name: str, outputs: int) -> Iterator[tuple[str, ColumnSelection]]:
    """Yields the projections that one layer holds, and their columns in it."""
    parent, _, child = name.rpartition(".")
    if child == "qkv_proj":
        by_head = np.arange(outputs).reshape(config["num_key_value_heads"], -1, config["head_dim"])
        yield f"{parent}.q_proj", by_head[:, :-2].ravel()
        yield f"{parent}.k_proj", by_head[:, -2].ravel()
        yield f"{parent}.v_proj", by_head[:, -1].ravel()
    elif child == "gate_up_fused_proj":
        yield f"{parent}.gate_proj", slice(outputs // 2)
        yield f"{parent}.up_proj", slice(outputs // 2, None)
    else:
        yield name, slice(None)


def _float_vocabulary_matrix(view: ModelView, name: str) -> np.ndarray:
    """Returns the embedding or the head as [width, vocabulary]. The formats keep both in float."""
    if name in view.float_matrices:
        return encode_float(view.float_matrices[name])
    values = view.layers[name].weight().dequantize()
    smallest, largest = _FLOAT16_PEAKS
    return values.astype(np.float16) if smallest < np.abs(values).max() < largest else values


def write_tensors(folder: Path, groups: Iterable[Tensors], framework: str) -> int:
    """Writes the tensors as safetensors files, and returns their size in bytes."""
    contiguous = ({name: np.ascontiguousarray(array) for name, array in group.items()} for group in groups)
    write_weights(folder, contiguous, framework=framework)
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))
