"""Exports the format onnx. The model is traced and converted, and its weights are replaced by their integers."""

import logging
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import paddle
from paddle.nn import Layer

from ..engines.engine import ONNX_RUNTIME, load_onnx
from ..errors import QuantizationError
from ..graphs import conversion, simplify
from ..graphs.centering import center_blocks
from ..graphs.encoder_blocks import Encoder, list_norm_outputs, replace_blocks
from ..graphs.files import STEM, GraphFiles
from ..graphs.lowering import LoweringWriter, TracedWeight, digest_weight, remove_fake_quantizers
from ..graphs.matmuls import Arithmetic
from ..graphs.network import Network
from ..importers.companions import MODULES_NAME
from ..nn.convolution import QuantizedConvolution
from ..nn.fused.encoder import computing_padding
from ..nn.fused.transformer import Transformer
from ..nn.state import find_state
from ..nn.surgery import evaluating, is_within, join_path, sublayer
from ..nn.tensors import flatten_outputs, to_tensor
from ..nn.traceable import make_traceable
from ..numerics.weight import to_standard_format
from ..plugin_api import Export
from ..runtime.staging import scratch_folder
from .check import (
    INT8_TOLERANCE,
    NOISE_MARGIN,
    Outputs,
    excessive_error,
    largest_error,
    typical_error,
    typically_has_wrong_scale,
)
from .graph_folder import add_speed, finish_folder, has_int8_activations, require_same_outputs
from .tracing import MASK, GraphModel

_log = logging.getLogger(__name__)
_NOT_FOUND = "the graph does not use it, or not in a form with an integer kernel"
_REMEDY = "Export for Paddle instead."
_SENTENCE_TRANSFORMERS_FILE = "onnx/model.onnx"
_SLOWER = "The model's activations have such outliers that they need a scale for every 64 values, which is slower."


class _TracedGraph:
    """A model's float ONNX graph, from which it is written with any arithmetic.

    Attributes:
        encoder: The blocks that are written with fused operators, if the model has such.
        float_layers: The reason for each quantized layer that the latest `write` left in float.
    """

    def __init__(self, job: Export, graph: GraphModel) -> None:
        if 4 * sum(each.inputs * each.outputs for each in job.quantized.layers.values()) > conversion.MAX_WEIGHT_BYTES:
            raise QuantizationError(f"The export passes through a float graph, which holds at most 2 GB. {_REMEDY}")
        names = list(job.quantized.layers)
        traceable = make_traceable(graph.model, for_onnx=True)
        self.encoder: Encoder | None = None
        if transformer := _find_plain_encoder(job):
            self.encoder = _describe_encoder(transformer)
            blocks_path = join_path(transformer.base_path, transformer.table.blocks)
            _mark_blocks(sublayer(traceable, blocks_path))
            names = [name for name in names if not is_within(name, blocks_path)]
        self._weights = {name: _describe_weight(sublayer(job.model, name)) for name in names}
        self.float_layers: dict[str, str] = {}
        with scratch_folder() as scratch:
            converted = conversion.convert_to_onnx(graph.trace(traceable, scratch), scratch, _REMEDY)
            self._network = simplify.fold_constants(onnx.load(converted), scratch, into_weights=False)
        if self.encoder and all(each.activations != "static" for each in job.quantized.layers.values()):
            self.encoder = self.encoder._replace(blocks=center_blocks(self.encoder.blocks, self._measure_norms(graph)))

    def _measure_norms(self, graph: GraphModel) -> list[np.ndarray]:
        """Returns the mean output of each norm in the blocks."""
        model = self.write("fast")
        del model.graph.output[:]
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, list_norm_outputs(model)))
        run = load_onnx(model)
        return list(np.mean([[rows.mean(0) for rows in run(feed)] for feed in graph.feeds], 0))

    def _with_blocks(self, arithmetic: Arithmetic) -> Network:
        return replace_blocks(self._network, self.encoder, arithmetic) if self.encoder else self._network

    def write_in_float(self) -> onnx.ModelProto:
        return remove_fake_quantizers(self._with_blocks("float")).model()

    def write(self, arithmetic: Arithmetic) -> onnx.ModelProto:
        writer = LoweringWriter(self._with_blocks(arithmetic), self._weights.values(), arithmetic)
        model = writer.rewrite().model()
        self.float_layers = {
            name: _NOT_FOUND for name, each in self._weights.items() if each.digest not in writer.lowered
        }
        return model


def write_onnx(job: Export) -> dict[str, Any]:
    graph = GraphModel(job)
    traced = _TracedGraph(job, graph)
    with computing_padding(traced.encoder is None):
        expected = graph.run(graph.model)
    in_float = load_onnx(traced.write_in_float())
    try:
        float_outputs = list(map(in_float, graph.feeds))
    except QuantizationError as error:
        _log.info("%s", error)
        raise QuantizationError(f"paddle2onnx makes a graph of this model that does not run. {_REMEDY}") from None

    path = job.folder / f"{STEM}.onnx"
    notes = []
    arithmetic: Arithmetic
    for arithmetic in ("fast", "blocks"):
        onnx.save(traced.write(arithmetic), path)
        in_integers = load_onnx(path)
        exported = list(map(in_integers, graph.feeds))
        if _is_close(expected, exported, float_outputs, has_int8_activations(job), traced.encoder is not None):
            break
        notes = [_SLOWER]
    else:
        require_same_outputs(expected, exported, has_int8_activations(job))

    is_reranker = len(job.quantized.config.get("id2label", ())) == 1
    if graph.is_embedder or is_reranker or MODULES_NAME in job.companions:
        _link(path, job.folder / _SENTENCE_TRANSFORMERS_FILE)
    report = finish_folder(job, graph, GraphFiles(path), expected, exported, traced.float_layers)
    add_speed(report, in_integers, in_float, f"{ONNX_RUNTIME.title} float32", graph.feeds[0])
    return report | {"notes": notes}


def _link(file: Path, other_name: Path) -> None:
    other_name.parent.mkdir()
    try:
        other_name.hardlink_to(file)
    except OSError:  # some file systems have no links
        shutil.copyfile(file, other_name)


def _is_close(expected: Outputs, exported: Outputs, in_float: Outputs, has_int8: bool, is_encoder: bool) -> bool:
    """Returns whether an export matches the model, or differs from it only as much as rounded activations explain.

    An encoder is judged by its typical sample. Any other model may have a branch that only some samples take.
    """
    if len(exported[0]) != len(expected[0]):
        return False
    if excessive_error(expected, exported, has_int8) is None:
        return True
    if is_encoder and has_int8:
        if typically_has_wrong_scale(expected, exported):
            return False
        own_noise = typical_error(in_float, expected)
        return own_noise <= INT8_TOLERANCE and typical_error(in_float, exported) <= NOISE_MARGIN * own_noise
    is_same_model = excessive_error(expected, in_float, has_int8) is None
    return is_same_model and largest_error(in_float, exported) <= NOISE_MARGIN * largest_error(in_float, expected)


def _find_plain_encoder(job: Export) -> Transformer | None:
    """Returns the model's blocks if they are on our fused path, and are such as BERT has."""
    state = find_state(job.model)
    if job.input_spec is not None or state is None or state.fusion is None:
        return None
    transformer = state.fusion.transformer
    table = transformer.table
    has_decoder = table.causal or "decoder" in transformer.base._sub_layers
    if has_decoder or table.pre_norm or table.rotary or len(transformer.projections.qkv) == 1:
        return None
    with evaluating(job.model):
        return transformer if state.fusion.route().stack and _hides_padding(transformer) else None


def _hides_padding(transformer: Transformer) -> bool:
    """Returns whether a zero in the mask hides its token. Some families add the mask to their scores as it is."""
    ids = np.stack([transformer.trial_ids()] * 2)
    ids[1, -1] = ids[1, 0]
    mask = np.ones_like(ids)
    mask[:, -1] = 0
    states = flatten_outputs(transformer.base(input_ids=to_tensor(ids), attention_mask=to_tensor(mask)))[0]
    return np.allclose(states[0, 0], states[1, 0], atol=1e-4)


def _describe_encoder(transformer: Transformer) -> Encoder:
    blocks = list(map(transformer.current_block, range(len(transformer.blocks))))
    bias = transformer.distance_bias(transformer.dimensions.context_limit)
    # The first column, from the bottom, and then the first row hold every distance.
    return Encoder(blocks, MASK, None if bias is None else np.hstack([bias[:, :0:-1, 0], bias[:, 0]]))


def _mark_blocks(blocks: paddle.nn.LayerList) -> None:
    """Keeps only the first block, and puts the operator that `replace_blocks` looks for before and after it."""

    def mark(layer: Layer, *arguments: Any) -> Any:
        values = arguments[-1]  # the block's inputs or its outputs, which start with the hidden states
        return (paddle.atan(values[0]), *values[1:]) if isinstance(values, tuple | list) else paddle.atan(values)

    del blocks[1:]
    blocks[0].register_forward_pre_hook(mark)
    blocks[0].register_forward_post_hook(mark)


def _describe_weight(layer: Layer) -> TracedWeight:
    """Returns a quantized layer's integers, with the digest by which its weight is found in the traced graph."""
    if isinstance(layer, QuantizedConvolution):
        codes = layer.qweight.numpy()
        scales = layer.weight_scales.numpy()
        return TracedWeight(digest_weight(codes * scales), codes, scales)

    weight = to_standard_format(layer.matrix().unpack())
    scales = weight.grid.scales
    signed_codes = weight.codes.astype(np.int16) - weight.grid.zeros[:1]
    codes = signed_codes.astype(np.int8) if weight.format.symmetric else signed_codes
    if layer.spec.kind == "embedding":
        digest = digest_weight(weight.dequantize().T)
        return TracedWeight(digest, np.ascontiguousarray(codes.T), np.ascontiguousarray(scales.T))
    return TracedWeight(digest_weight(weight.dequantize()), codes, scales, layer.matrix())
