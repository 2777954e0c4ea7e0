"""The embeddings and the heads of PaddleNLP's encoders, on arrays."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import paddle
from paddle.nn import Layer

from ... import plugins
from ...nn.fused.encoder import Packing
from ...nn.fused.transformer import Transformer
from ...nn.layers import QuantizedLinear, is_plain, look_up, matrix_of
from ...nn.surgery import sublayer
from ...nn.tensors import operand_of, to_tensor


class EncoderTokens(NamedTuple):
    """Each is [batch, tokens]. Those that a call leaves to the model are None."""

    ids: np.ndarray
    segments: np.ndarray | None
    positions: np.ndarray | None


def embed(transformer: Transformer, tokens: EncoderTokens, packing: Packing) -> np.ndarray:
    """The first block's input, as packed rows."""
    embeddings = sublayer(transformer.base, transformer.table.embedding)
    parts = embeddings._sub_layers
    positions = _own_positions(transformer, embeddings, tokens.ids) if tokens.positions is None else tokens.positions
    positions = packing.pack(positions) + transformer.table.position_offset
    _require_room(transformer, parts.get("position_embeddings"), positions, int(packing.lengths.max()))
    rows = look_up(parts["word_embeddings"], packing.pack(tokens.ids))
    if "position_embeddings" in parts:
        rows += look_up(parts["position_embeddings"], positions)
    if "token_type_embeddings" in parts:
        segments = np.zeros(1, np.int64) if tokens.segments is None else packing.pack(tokens.segments)
        rows += look_up(parts["token_type_embeddings"], segments)
    if "task_type_embeddings" in parts:
        rows += look_up(parts["task_type_embeddings"], np.array([embeddings.task_id]))
    for name in parts.keys() & {"layer_norm", "LayerNorm"}:
        rows = transformer.normalize(parts[name], rows)
    if "embeddings_project" in transformer.base._sub_layers:
        rows = _multiply(transformer.base.embeddings_project, rows)
    return rows


def _require_room(transformer: Transformer, table: Layer | None, positions: np.ndarray, longest: int) -> None:
    """Refuses a text past the model's limit before any memory is spent on its tokens."""
    transformer.packed_rotary(longest)
    if table is None:
        return
    try:
        look_up(table, positions.max(keepdims=True))
    except ValueError as error:
        raise ValueError(f"a text of {longest} tokens is past the model's limit ({error})") from None


def _own_positions(transformer: Transformer, embeddings: Layer, ids: np.ndarray) -> np.ndarray:
    if not transformer.table.positions_follow_padding:
        return np.arange(ids.size).reshape(ids.shape) % ids.shape[1]
    is_real = ids != embeddings.padding_idx
    return is_real.cumsum(1) * is_real + embeddings.padding_idx


def _multiply(layer: Layer, rows: np.ndarray) -> np.ndarray:
    matrix = layer.matrix() if isinstance(layer, QuantizedLinear) else operand_of(layer, matrix_of)
    return plugins.kernels()._product(matrix, np.ascontiguousarray(rows))


class Output(NamedTuple):
    """One of a model's outputs.

    Attributes:
        steps: What the final hidden states go through, in order: linear layers by their paths, and functions.
        is_pooled: It is made of each sequence's first token alone.
    """

    steps: tuple[str | Callable[[np.ndarray], np.ndarray], ...] = ()
    is_pooled: bool = False

    def layers(self, owner: Layer) -> list[Layer]:
        """Raises KeyError if the owner lacks one."""
        return [sublayer(owner, step) for step in self.steps if isinstance(step, str)]

    def compute(self, owner: Layer, rows: np.ndarray, packing: Packing) -> np.ndarray:
        """`rows` are what `encode` gave."""
        if self.is_pooled and not packing.only_first:
            rows = rows[packing.starts]
        for step in self.steps:
            rows = _multiply(sublayer(owner, step), rows) if isinstance(step, str) else step(rows)
        return rows if self.is_pooled else packing.unpack(rows)


Head = tuple[Output | None, ...]


def has_plain_layers(owner: Layer, head: Head) -> bool:
    try:
        layers = [layer for output in head if output for layer in output.layers(owner)]
    except KeyError:
        return False
    return all(isinstance(layer, QuantizedLinear) or is_plain(layer, paddle.nn.Linear) for layer in layers)


def _relu(rows: np.ndarray) -> np.ndarray:
    return np.maximum(rows, 0)


def _gelu(rows: np.ndarray) -> np.ndarray:
    return paddle.nn.functional.gelu(to_tensor(rows)).numpy()


def _sigmoid(rows: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -rows))


def _first_column(rows: np.ndarray) -> np.ndarray:
    return rows[:, 0]


def _second_column(rows: np.ndarray) -> np.ndarray:
    return rows[:, 1]


def possible_heads(transformer: Transformer, owner: Layer) -> Iterator[Head]:
    """What the forward pass of the model, or of its base model, may compute. Only a trial tells."""
    kind = type(owner).__name__
    if owner is transformer.base:
        yield Output(), Output(("pooler.dense", np.tanh), is_pooled=True)
        yield Output(), Output(("pooler.dense",), is_pooled=True)
        yield Output(), None
        yield (Output(),)
    elif kind.endswith("ForSequenceClassification"):
        yield (Output((f"{transformer.base_path}.pooler.dense", np.tanh, "classifier"), is_pooled=True),)
        yield (Output(("pre_classifier", _relu, "classifier"), is_pooled=True),)
        for activation in (np.tanh, _gelu):
            yield (Output(("classifier.dense", activation, "classifier.out_proj"), is_pooled=True),)
    elif kind.endswith("ForTokenClassification"):
        yield (Output(("classifier",)),)
    elif kind.endswith("ForQuestionAnswering"):
        for layer in ("classifier", "qa_outputs"):
            yield Output((layer, _first_column)), Output((layer, _second_column))
    elif kind in ("UIE", "UIEM"):
        yield Output(("linear_start", _sigmoid, _first_column)), Output(("linear_end", _sigmoid, _first_column))
