"""Exports the format gguf: one file for llama.cpp and Ollama, with the model's own integers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gguf
import numpy as np

from ...errors import QuantizationError
from ...nn.fused.transformer import NotFusable, Transformer
from ...nn.surgery import join_path, sublayer
from ...numerics.weight import QuantizedWeight
from ...plugin_api import Export, ModelView
from ...workflows.dynamic.adapter import get_adapter
from ..decoder import HEAD, DecoderWeights, Matrix, read_matrix, split_blocks
from .blocks import Tensor, pack_blocks, store_floats
from .vocabulary import add_vocabulary

FILE_NAME = "model.gguf"
_MAX_ERROR = 0.01  # of a matrix, from rounding its scales to float16
_CHECKED_ROWS = 256
_ROPE_TOLERANCE = 1e-3


class _Target(NamedTuple):
    """One of llama.cpp's architectures, and the `activations` that equal the one that it computes."""

    name: str
    activations: tuple[str, ...] = ("silu",)


_GELUS = ("gelu", "gelu_tanh")
_LLAMA = _Target("llama")
_GEMMA = _Target("gemma", _GELUS)
_GPT2 = _Target("gpt2", _GELUS)
_OTHER_TARGETS = {"mistral": _LLAMA, "gemma": _GEMMA, "gpt": _GPT2}  # any other family has its own name there


@dataclass(frozen=True)
class _Source:
    """The model's weights, and the description of its blocks."""

    view: ModelView
    decoder: DecoderWeights
    transformer: Transformer
    target: _Target

    def matrix(self, name: str) -> Matrix:
        layer = self.decoder.layers.get(name)
        return layer.weight if layer else self.decoder.float_matrices[name]


def write_gguf(job: Export) -> dict[str, Any]:
    view = job.quantized
    decoder = split_blocks(view, "gguf")
    try:
        transformer = get_adapter(job.model).transformer()
    except NotFusable as reason:
        raise QuantizationError(f"llama.cpp would compute another model, since {reason}.") from None
    source = _Source(view, decoder, transformer, _OTHER_TARGETS.get(view.family, _Target(view.family)))
    if transformer.dimensions.activation not in source.target.activations:
        raise QuantizationError(
            f"llama.cpp has no {view.family} with a {transformer.dimensions.activation} activation."
        )

    path = job.folder / FILE_NAME
    writer = gguf.GGUFWriter(path, source.target.name)
    notes = _add_settings(writer, source)
    warnings = add_vocabulary(writer, job.companions, view.config)
    tensors = dict(_list_tensors(source))
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.values, raw_dtype=tensor.type)
    types = Counter(tensor.type.name for tensor in tensors.values() if tensor.values.ndim == 2)
    ((commonest, _),) = types.most_common(1)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{commonest}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    if view.kv_cache:
        notes.append("The file does not say how to cache. For an int8 cache, add -ctk q8_0 -ctv q8_0.")
    notes.append("A sample of its weights was read back and compared. The file has not been run.")
    notes.append(f"To serve it, run in that folder: llama-server -m {FILE_NAME}")
    return {"bytes": path.stat().st_size, "layers": dict(types), "notes": notes, "warnings": warnings}


def _add_settings(writer: gguf.GGUFWriter, source: _Source) -> list[str]:
    """Adds the model's sizes, and returns any notes."""
    transformer = source.transformer
    dimensions = transformer.dimensions
    config = source.view.config
    blocks = list(map(transformer.current_block, range(len(transformer.blocks))))
    context = min([dimensions.context_limit, *(block.window for block in blocks if block.window)])
    writer.add_context_length(context)
    writer.add_block_count(len(blocks))
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(dimensions.heads)
    writer.add_head_count_kv(dimensions.kv_heads)
    writer.add_key_length(dimensions.head_dim)
    writer.add_value_length(dimensions.head_dim)
    if source.target is _GPT2:
        writer.add_layer_norm_eps(blocks[0].mlp_norm.epsilon)
    else:
        writer.add_layer_norm_rms_eps(blocks[0].mlp_norm.epsilon)
        writer.add_rope_freq_base(float(config["rope_theta"]))
        writer.add_rope_dimension_count(dimensions.head_dim)
    note = f"llama.cpp has no sliding window for this family, so its context ends at the window's {context} tokens."
    return [note] if context < dimensions.context_limit else []


def _list_tensors(source: _Source) -> Iterator[tuple[str, Tensor]]:
    transformer = source.transformer
    table = transformer.table
    yield from _list_vocabulary_tensors(source)
    if table.position_embedding:  # llama.cpp looks positions up in float32 or float16
        positions = read_matrix(source.view, join_path(source.view.base_path, table.position_embedding))
        yield "position_embd.weight", store_floats(_to_floats(positions).T)
    else:
        yield from _list_rope_factors(source)
    yield from _list_norm_tensors(source, "output_norm", table.final_norm or "")
    for index in range(len(transformer.blocks)):
        path = f"{table.blocks}.{index}"
        norms = {"attn_norm": table.attention_norm, "ffn_norm": table.mlp_norm}
        norms |= {f"attn_{name}": f"{table.attention}.{name}" for name in ("q_norm", "k_norm")}
        for name, norm in norms.items():
            yield from _list_norm_tensors(source, f"blk.{index}.{name}", f"{path}.{norm}")
        for name, projections in _name_projections(source).items():
            yield from _list_linear_tensors(source, f"blk.{index}.{name}", [f"{path}.{each}" for each in projections])


def _name_projections(source: _Source) -> dict[str, Sequence[str]]:
    """Returns the paths in a block of the projections that each of llama.cpp's matrices joins."""
    table = source.transformer.table
    qkv = table.qkv[0]
    up = table.up[0]
    names: dict[str, Sequence[str]] = {"attn_output": [table.output], "ffn_up": up[-1:], "ffn_down": [table.down]}
    if source.target is _GPT2:
        return names | {"attn_qkv": qkv}
    return names | {"attn_q": qkv[:1], "attn_k": qkv[1:2], "attn_v": qkv[2:], "ffn_gate": up[:1]}


def _list_norm_tensors(source: _Source, name: str, path: str) -> Iterator[tuple[str, Tensor]]:
    for part, offset in (("weight", source.transformer.table.norm_offset), ("bias", 0)):
        if (values := source.decoder.others.get(f"{path}.{part}")) is not None:
            yield f"{name}.{part}", store_floats(values + offset)


def _list_linear_tensors(source: _Source, name: str, paths: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
    matrices = list(map(source.matrix, paths))
    biases = [source.decoder.others[bias] for path in paths if (bias := f"{path}.bias") in source.decoder.others]
    if source.target == _LLAMA and name.endswith(("attn_q", "attn_k")):
        # Its RoPE pairs neighbouring channels there, where the model pairs the two halves of a head.
        (matrix,) = matrices
        outputs = (matrix if isinstance(matrix, np.ndarray) else matrix.codes).shape[1]
        order = np.arange(outputs).reshape(-1, 2, source.transformer.dimensions.head_dim // 2).swapaxes(1, 2).ravel()
        matrices = [matrix[:, order] if isinstance(matrix, np.ndarray) else matrix.columns(order)]
        biases = [bias[order] for bias in biases]
    quantized = [matrix for matrix in matrices if isinstance(matrix, QuantizedWeight)]
    tensor = _pack(quantized) if len(quantized) == len(matrices) else _join_floats(matrices)
    if tensor is None:
        raise QuantizationError(f"{paths[0]} has 8 bits with zero points, which GGUF lacks. Quantize with --symmetric.")
    yield f"{name}.weight", tensor
    if biases:
        yield f"{name}.bias", store_floats(np.concatenate(biases))


def _list_vocabulary_tensors(source: _Source) -> Iterator[tuple[str, Tensor]]:
    """Yields the embedding and any untied head. They are in float16 if no block holds their integers."""
    path = join_path(source.view.base_path, source.transformer.table.embedding)
    embedding = read_matrix(source.view, path)
    model = source.transformer.model
    is_tied = _stored_weight(model, path) is _stored_weight(model, HEAD)
    if source.target is _GEMMA and not is_tied:
        raise QuantizationError("llama.cpp always ties Gemma's head to its embedding, and this model does not.")
    padding_id = sublayer(model, path)._padding_idx
    if padding_id is not None and source.target is not _GEMMA:
        embedding = _zero_column(embedding, padding_id)  # Paddle looks up zeros there, though a tied head reads the row
        is_tied = False
    matrices = {"token_embd": embedding} | ({} if is_tied else {"output": read_matrix(source.view, HEAD)})
    for name, matrix in matrices.items():
        packed = _pack([matrix]) if isinstance(matrix, QuantizedWeight) else None
        yield f"{name}.weight", packed or _join_floats([matrix])


def _stored_weight(model: Any, path: str) -> object:
    layer = sublayer(model, path)
    return layer.qweight if "qweight" in layer._buffers else layer.weight


def _zero_column(matrix: Matrix, column: int) -> Matrix:
    """Zeroes one output of a matrix, in place."""
    if isinstance(matrix, np.ndarray):
        matrix[:, column] = 0
    else:
        matrix.grid.scales[:, column] = 0
    return matrix


def _list_rope_factors(source: _Source) -> Iterator[tuple[str, Tensor]]:
    """Yields by how much a scaled RoPE divides each frequency, whichever way the config asks for that."""
    angles = source.transformer.rotary(np.array([1]), 2)
    assert angles is not None
    cosines, sines = np.split(angles.ravel(), 2)
    unscaled = float(source.view.config["rope_theta"]) ** -np.linspace(0, 1, len(sines), endpoint=False)
    factors = unscaled / np.arctan2(sines, cosines)
    if np.allclose(factors, 1, rtol=_ROPE_TOLERANCE):
        return
    if source.target != _LLAMA:
        raise QuantizationError(f"llama.cpp has no {source.view.family} with this model's rotary scaling.")
    yield "rope_freqs.weight", store_floats(factors)


def _to_floats(matrix: Matrix) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.dequantize()


def _join_floats(matrices: Sequence[Matrix]) -> Tensor:
    return store_floats(np.concatenate([_to_floats(matrix).T for matrix in matrices]))


def _pack(weights: Sequence[QuantizedWeight]) -> Tensor | None:
    """Packs some weights, and checks a sample of their rows as the gguf package reads them."""
    tensor = pack_blocks(weights)
    if tensor is None:
        return None
    outputs = weights[0].codes.shape[1]
    rows = slice(0, outputs, max(1, outputs // _CHECKED_ROWS))
    expected = weights[0].columns(rows).dequantize().T
    error = np.linalg.norm(gguf.dequantize(tensor.values[rows], tensor.type) - expected)
    if not error <= _MAX_ERROR * np.linalg.norm(expected):
        raise QuantizationError("The model has scales that float16 cannot hold, and GGUF stores them in that type.")
    return tensor
