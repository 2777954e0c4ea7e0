"""Matches a checkpoint's tensors to a PaddleNLP model's parameters, in Paddle's layout or in Hugging Face's.

Here a parameter has a *name*, and a checkpoint's tensor has a *key*. Either is *bare* once the base model's prefix is
removed. A *skeleton* is the model without its weights. PaddleNLP has a *conversion table* from keys to names for most
families.
"""

import copy
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import paddle
import paddlenlp.transformers as zoo
from paddle.nn import Layer
from paddlenlp.transformers.conversion_utils import StateDictNameMapping

from ..checkpoints.lazy_tensors import LazyTensor, QuantizedState
from ..checkpoints.weight_files import Weights
from ..errors import QuantizationError
from ..nn.surgery import sublayer, tensor_aliases
from ..nn.vocabulary_head import HEAD, is_output_head, is_transposed_head
from .folder_kinds import ModelConfig
from .hugging_face.config import check_head, check_settings, mark_as_in_transformers

_HUGGING_FACE_PREFIXES = ("model", "transformer")
# How a head's names start in PaddleNLP, and its keys in Hugging Face. The conversion tables cover only some heads.
_HEAD_PREFIXES = {
    "classifier.": "qa_outputs.",
    "linear.": "classifier.",
    "cls.predictions.transform.": "cls.predictions.transform.dense.",
    "cls.predictions.layer_norm.": "cls.predictions.transform.LayerNorm.",
    "cls.predictions.decoder_": "cls.predictions.",
    "lm_head.decoder_bias": "lm_head.bias",
    "lm_head.decoder_weight": "lm_head.decoder.weight",
    f"lm_head.{HEAD}.": "lm_head.",
    f"{HEAD}.": "lm_head.",
}
# MPNet has no conversion table. These substitutions turn its names into Hugging Face's keys.
_MPNET_SUBSTITUTIONS = {
    r"attention\.([qkvo])\.": r"attention.attn.\1.",
    r"(attention|embeddings)\.layer_norm": r"\1.LayerNorm",
    r"(\d)\.layer_norm": r"\1.output.LayerNorm",
    r"\.ffn\.": ".intermediate.dense.",
    r"\.ffn_output\.": ".output.dense.",
}
_BODY_PARAMETER = re.compile(r"(\.\d+\.|\bembeddings\.).*\.(weight|bias)$")
_NEVER_READ = (
    ".attn.bias",  # GPT-2's causal mask
    ".EncDecAttention.relative_attention_bias.weight",  # in the first T5 checkpoints; transformers drops it too
)


def match_checkpoint(model: Layer, weights: Weights, config: ModelConfig, source: str) -> dict[str, LazyTensor]:
    """Returns the checkpoint's tensors under the skeleton's names and in its layout. Raises if they do not fit it.

    For a Hugging Face checkpoint, the skeleton is also set up to compute what transformers does.

    Args:
        config: The checkpoint's config, with the caller's changes.
        source: What messages call the checkpoint.
    """
    layout = _detect_layout(model, weights, config, source)
    if layout.hugging_face:
        check_settings(config, type(model.config))
        check_head(config, model)
        mark_as_in_transformers(model, config)
    _check_fit(model, layout, weights, source)
    return layout.tensors


class _Layout:
    """The outcome of matching a checkpoint to the model, assuming that it has Paddle's layout or Hugging Face's.

    Attributes:
        tensors: The checkpoint's tensors, under the model's names and in its layout.
        missing: The parameters that have no tensor.
        misshapen: The parameters whose tensor has another shape.
        unused_keys: The tensors that no parameter takes.
        misfits: The number of parameters that are missing or misshapen.
    """

    def __init__(self, model: Layer, weights: Weights, hugging_face: bool) -> None:
        self.hugging_face = hugging_face
        matches, self.unused_keys = match_keys(model, weights.tensors, hugging_face)
        self.tensors = {name: convert(weights.tensors[key]) for name, (key, convert) in matches.items()}
        self.missing = []
        self.misshapen = []
        # PaddleNLP gives every BERT a pooler, and Hugging Face only the classes that read it.
        reads_pooler = type(model).__name__.endswith(("SequenceClassification", "MultipleChoice"))
        for name, tensor in model.state_dict().items():
            shape = tuple(tensor.shape)
            if name in self.tensors:
                if self.tensors[name].shape != shape:
                    self.misshapen.append(name)
            elif "pooler." in name and not reads_pooler:
                self.tensors[name] = LazyTensor(shape, partial(np.zeros, shape, np.float32))
            elif isinstance(tensor, paddle.base.framework.EagerParamBase):  # a buffer is computed, and may be missing
                self.missing.append(name)
        self.misfits = len(self.missing) + len(self.misshapen)


def _detect_layout(model: Layer, weights: Weights, config: ModelConfig, source: str) -> _Layout:
    """Returns the layout that fits. If both do, as with equal names and square matrices, the metadata decides."""
    as_paddle = _Layout(model, weights, hugging_face=False)
    by_transformers = _is_saved_by_transformers(weights, config)
    if weights.framework == "pd" or (by_transformers is False and not as_paddle.misfits):
        return as_paddle
    as_hugging_face = _Layout(model, weights, hugging_face=True)
    if as_paddle.misfits and as_hugging_face.misfits and by_transformers is not None:
        return as_hugging_face if by_transformers else as_paddle
    if as_paddle.misfits or as_hugging_face.misfits:
        return min(as_paddle, as_hugging_face, key=lambda layout: layout.misfits)
    if by_transformers is None:
        raise QuantizationError(
            f"The tensors of {source} fit both Paddle's layout and Hugging Face's, and no file says which it is. "
            "Save the model again with save_pretrained."
        )
    return as_hugging_face


def _is_saved_by_transformers(weights: Weights, config: ModelConfig) -> bool | None:
    """Returns whether transformers saved the checkpoint, by the weights' metadata or else the config.

    None is unknown.
    """
    if weights.framework in ("pt", "pd"):
        return weights.framework == "pt"
    if "paddlenlp_version" in config:
        return False
    if "transformers_version" in config:
        return True
    return False if weights.framework == "np" else None  # PaddleNLP marks its safetensors "np"


def _check_fit(model: Layer, layout: _Layout, weights: Weights, source: str) -> None:
    """Raises if a parameter has no tensor of its shape, or if a tensor that matters has no parameter."""
    model_class = type(model).__name__
    left_over = [key for key in layout.unused_keys if _affects_output(key, weights.tensors[key])]
    if layout.hugging_face and left_over:
        raise QuantizationError(
            f"paddle-quant-plugin cannot read a {model_class} from this Hugging Face checkpoint: it knows no place for "
            f"{left_over[0]} in PaddleNLP's class. {source} itself may well be sound."
        )
    if layout.misshapen:
        name = layout.misshapen[0]
        raise QuantizationError(
            f"{name} has shape {list(layout.tensors[name].shape)} in {source}, and {model.state_dict()[name].shape} "
            f"in the {model_class} that PaddleNLP builds from its config. "
            "Either the config is another model's, or PaddleNLP lacks this form of the model."
        )
    if layout.missing and layout.hugging_face:
        unused = f", and no place for its {layout.unused_keys[0]}" if layout.unused_keys else ""
        raise QuantizationError(
            f"paddle-quant-plugin finds no tensor for {layout.missing[0]} of a {model_class} in {source}{unused}. "
            "Either another class saved it, or we lack Hugging Face's names for this one."
        )
    if layout.missing:
        raise QuantizationError(
            f"{source} has no tensor for {layout.missing[0]}, which a {model_class} needs. "
            "Load it with the class that saved it."
        )
    if left_over:
        raise QuantizationError(
            f"{source} holds {left_over[0]}, for which the {model_class} of its config has no place, so it would run "
            "wrong. If a class of your own saved it, load it with that class, and call paddle_quant_plugin.quantize."
        )


def _affects_output(key: str, stored: LazyTensor) -> bool:
    """Returns whether an unused tensor matters.

    Outside the blocks and embeddings, it belongs to another task's head.
    """
    if not _BODY_PARAMETER.search(key) or key.endswith(_NEVER_READ):
        return False
    return not key.endswith("_proj.bias") or bool(stored.read().any())  # PaddleNLP gives a merged LoRA a zero bias


class TensorMatch(NamedTuple):
    """The source of a parameter: the tensor under `key`, which `convert` brings into the model's layout."""

    key: str
    convert: Callable[[LazyTensor], LazyTensor] = lambda stored: stored


def match_keys(model: Layer, keys: Collection[str], hugging_face: bool) -> tuple[dict[str, TensorMatch], list[str]]:
    """Finds the parameters among a checkpoint's keys.

    Returns the matches by name, in which a tied parameter appears under each of its names, and the unused keys.
    """
    bare = _make_prefix_stripper(model, hugging_face)
    full_keys = {bare(key): key for key in keys}
    mappings = {bare(mapping.target_name): mapping for mapping in _read_conversion_table(model)} if hugging_face else {}
    matches: dict[str, TensorMatch] = {}
    used_keys = set()
    for names in tensor_aliases(model):
        for name in names:
            mapping = mappings.get(bare(name))
            candidates = _list_candidates(model, name, bare(mapping.source_name if mapping else name), hugging_face)
            key = next((key for key in candidates if key in full_keys), None)
            if key is None:
                continue
            used_keys.add(key)
            if name in matches:  # tied parameters all take the first tensor that is found
                continue
            found = TensorMatch(full_keys[key])
            if mapping and mapping.action:
                found = TensorMatch(found.key, partial(_convert, mapping))
            elif hugging_face and not mapping and _has_inputs_first(sublayer(model, name.rpartition(".")[0])):
                found = TensorMatch(found.key, LazyTensor.transposed)
            matches |= dict.fromkeys(names, found)
    if hugging_face and model.config.tie_word_embeddings:
        _match_tied_heads(model, matches)
    # Bare keys are compared, because a layer that stands in two places may be saved from both.
    return matches, [key for key in keys if bare(key) not in used_keys]


def _make_prefix_stripper(model: Layer, hugging_face: bool) -> Callable[[str], str]:
    """Returns a function that makes a name or key bare, so that a checkpoint fits the model with or without a head."""
    prefixes = [re.escape(model.base_model_prefix), *(_HUGGING_FACE_PREFIXES if hugging_face else ())]
    leading_prefixes = re.compile(rf"^(({'|'.join(prefixes)})\.)+")

    def bare(name: str) -> str:
        name = leading_prefixes.sub("", name)
        # The first BERT checkpoints keep TensorFlow's words.
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")

    return bare


def make_alias_finder(model: Layer, groups: Iterable[list[str]], hugging_face: bool) -> Callable[[str], list[str]]:
    """Returns a function from a name, bare or not, to the one of `groups` that holds it, or to an empty list.

    Each group lists the names of one tensor.
    """
    bare = _make_prefix_stripper(model, hugging_face)
    groups_by_name = {bare(name): names for names in groups for name in names}
    return lambda name: groups_by_name.get(bare(name), [])


def _read_conversion_table(model: Layer) -> list[StateDictNameMapping]:
    """Returns PaddleNLP's conversion table from Hugging Face's keys to the names of the base model."""
    is_ernie = model.config.model_type == "ernie"  # ERNIE has no conversion table, but uses BERT's names
    base_class = zoo.BertModel if is_ernie else type(model.base_model)
    config = copy.copy(model.config)
    config.architectures = [base_class.__name__.replace("GPT", "GPT2")]  # the table goes by Hugging Face's classes
    try:
        return base_class._get_name_mappings(config)
    except NotImplementedError:
        return []


def _list_candidates(model: Layer, name: str, expected_key: str, hugging_face: bool) -> list[str]:
    """Returns the bare keys that a parameter may be stored under, the likeliest first."""
    candidates = [expected_key]
    if type(model).__name__ in ("UIE", "UIEM", "UIEX"):  # their first checkpoints call the base `encoder`
        candidates.append(f"encoder.{expected_key}")
    if not hugging_face:
        return candidates
    if model.config.model_type == "mpnet":
        for pattern, replacement in _MPNET_SUBSTITUTIONS.items():
            candidates[0] = re.sub(pattern, replacement, candidates[0])
    for name_prefix, key_prefix in _HEAD_PREFIXES.items():
        if name.startswith(name_prefix):
            candidates.append(key_prefix + name.removeprefix(name_prefix))
    if name == "lm_head.weight" and model.config.tie_word_embeddings:
        candidates.append("embed_tokens.weight")  # PaddleNLP's Mistral cannot tie, and takes a copy
    return candidates


def _has_inputs_first(layer: Layer) -> bool:
    """Returns whether the layer's weight is [inputs, outputs], where PyTorch has [outputs, inputs]."""
    return not is_transposed_head(layer) if is_output_head(layer) else isinstance(layer, paddle.nn.Linear)


def _convert(mapping: StateDictNameMapping, stored: LazyTensor) -> LazyTensor:
    """Applies a row of the conversion table, such as a transposition or a split, when the tensor is read."""

    def run(array: np.ndarray) -> np.ndarray:
        return mapping.run({mapping.source_name: array}, mapping.source_name)

    zeros = np.broadcast_to(np.float32(0), stored.shape)  # they take no memory, and show the new shape
    return LazyTensor(run(zeros).shape, lambda: run(stored.read()))


def _match_tied_heads(model: Layer, matches: dict[str, TensorMatch]) -> None:
    """Gives the embedding's tensor to each vocabulary head without one. Hugging Face does not save a tied head."""
    for names in tensor_aliases(model):
        if names[-1].endswith(f"{HEAD}.weight") and names[0] not in matches:
            table = model.get_input_embeddings().weight
            table_name = next(name for name, tensor in model.state_dict().items() if tensor is table)
            if table_name in matches:
                matches |= dict.fromkeys(names, matches[table_name])


def rename_for_class(model: Layer, contents: QuantizedState) -> QuantizedState:
    """Renames a quantized folder's layers and tensors to suit `model`, which may have another head than the saved one.

    The base model's prefix is added or removed, and the manifest loses the layers of a head that `model` lacks.
    """
    if type(model).__name__ == "ErnieEncoder" and "classifier.weight" not in contents.tensors:
        del model.classifier  # a dual encoder never calls this layer, so its checkpoints may lack it
    bare = _make_prefix_stripper(model, hugging_face=False)
    present = {bare(name) for name, _ in model.named_sublayers()}
    base_children = {name for name, _ in model.base_model.named_children()}
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."

    def is_in_base(name: str) -> bool:
        return bare(name).partition(".")[0] in base_children

    def rename(name: str) -> str:
        return prefix + bare(name) if is_in_base(name) else name

    layers = {
        rename(name): replace(spec, tied_to=spec.tied_to and rename(spec.tied_to))
        for name, spec in contents.manifest.layers.items()
        if bare(name) in present or is_in_base(name)
    }
    kv_cache = {rename(name): kind for name, kind in contents.manifest.kv_cache.items()}
    manifest = contents.manifest.model_copy(update={"layers": layers, "kv_cache": kv_cache})
    return QuantizedState(manifest, {rename(name): stored for name, stored in contents.tensors.items()})
