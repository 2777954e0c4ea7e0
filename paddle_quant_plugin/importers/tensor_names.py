"""Matches a checkpoint's tensors to a model's parameters, in Paddle's or in Hugging Face's layout.

Here a parameter has a name, and a checkpoint's tensor has a key.
"""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import paddle
import paddlenlp.transformers as zoo
from paddle.nn import Layer
from paddlenlp.transformers.conversion_utils import StateDictNameMapping

from ..checkpoints.lazy_tensors import LazyTensor, QuantizedState
from ..checkpoints.weight_files import Weights
from ..manifest import Manifest
from ..nn.surgery import sublayer, tensor_aliases
from ..nn.vocabulary_head import HEAD, is_output_head, is_transposed_head

if TYPE_CHECKING:
    pass

_HUGGING_FACE_PREFIXES = ("model", "transformer")
# How a head's names start in PaddleNLP, and its keys in Hugging Face. The host's tables cover heads only in part.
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
# The host has no table for MPNet. Each part of a name here has another in Hugging Face's key.
_MPNET_PARTS = {
    r"attention\.([qkvo])\.": r"attention.attn.\1.",
    r"(attention|embeddings)\.layer_norm": r"\1.LayerNorm",
    r"(\d)\.layer_norm": r"\1.output.LayerNorm",
    r"\.ffn\.": ".intermediate.dense.",
    r"\.ffn_output\.": ".output.dense.",
}


@dataclass(frozen=True)
class TensorMatch:
    """Where a parameter's values come from: the tensor under `key`, through `convert` if its layout differs."""

    key: str
    convert: Callable[[LazyTensor], LazyTensor] | None = None

    def tensor(self, weights: Weights) -> LazyTensor:
        stored = weights.tensors[self.key]
        return self.convert(stored) if self.convert else stored


class Matching(NamedTuple):
    """`matches` has each parameter that was found, under every one of its names."""

    matches: dict[str, TensorMatch]
    unused_keys: list[str]


def bare_names(model: Layer, hugging_face: bool = False) -> Callable[[str], str]:
    """A function that strips the base model's prefix, so that a checkpoint fits the model with or without a head."""
    prefixes = [re.escape(model.base_model_prefix)]
    if hugging_face:
        prefixes.extend(_HUGGING_FACE_PREFIXES)
    leading_prefixes = re.compile(rf"^(({'|'.join(prefixes)})\.)+")

    def bare(name: str) -> str:
        name = leading_prefixes.sub("", name)
        # The first BERT checkpoints keep TensorFlow's words.
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
        return name.replace("LayerNorm.beta", "LayerNorm.bias")

    return bare


def same_tensors(model: Layer, groups: Iterable[list[str]], hugging_face: bool) -> Callable[[str], list[str]]:
    """A function that finds the group which holds a name, with or without the base model's prefix."""
    bare = bare_names(model, hugging_face)
    group_of = {bare(name): names for names in groups for name in names}
    return lambda name: group_of.get(bare(name), [])


def match(model: Layer, keys: Collection[str], hugging_face: bool) -> Matching:
    """Finds each parameter among a checkpoint's `keys`, which are in Hugging Face's layout or else in Paddle's."""
    matcher = _Matcher(model, keys, hugging_face)
    matches: dict[str, TensorMatch] = {}
    used_keys = set()
    for names in tensor_aliases(model):
        for name in names:
            found = matcher.find(name)
            if found is None:
                continue
            used_keys.add(found.key)
            if name not in matches:  # tied parameters all take the first tensor that is found
                matches |= dict.fromkeys(names, found)
    if hugging_face and model.config.tie_word_embeddings:
        _tie_bare_heads(model, matches)
    bare = bare_names(model, hugging_face)  # a layer that stands in two places may be saved from both
    used = set(map(bare, used_keys))
    return Matching(matches, unused_keys=[key for key in keys if bare(key) not in used])


def _tie_bare_heads(model: Layer, matches: dict[str, TensorMatch]) -> None:
    """Hugging Face leaves a tied head out of its checkpoint."""
    heads = [
        names for names in tensor_aliases(model) if names[-1].endswith(f"{HEAD}.weight") and names[0] not in matches
    ]
    if not heads:
        return
    table = model.get_input_embeddings().weight
    table_name = next(name for name, tensor in model.state_dict().items() if tensor is table)
    if table_name in matches:
        matches |= {name: matches[table_name] for names in heads for name in names}


class _Matcher:
    def __init__(self, model: Layer, keys: Iterable[str], hugging_face: bool) -> None:
        self._model = model
        self._hugging_face = hugging_face
        self._bare = bare_names(model, hugging_face)
        self._full_keys = {self._bare(key): key for key in keys}
        mappings = _host_mappings(model) if hugging_face else []
        self._mappings = {self._bare(mapping.target_name): mapping for mapping in mappings}

    def find(self, name: str) -> TensorMatch | None:
        mapping = self._mappings.get(self._bare(name))
        for bare_key in self._candidates(name, mapping):
            if bare_key in self._full_keys:
                return TensorMatch(self._full_keys[bare_key], self._conversion(name, mapping))
        return None

    def _candidates(self, name: str, mapping: StateDictNameMapping | None) -> list[str]:
        """The bare keys that the parameter may be stored under, the likeliest first."""
        candidates = [self._bare(mapping.source_name if mapping else name)]
        if type(self._model).__name__ in ("UIE", "UIEM", "UIEX"):  # their first checkpoints call the base `encoder`
            candidates.append(f"encoder.{candidates[0]}")
        if not self._hugging_face:
            return candidates
        if self._model.config.model_type == "mpnet":
            for pattern, replacement in _MPNET_PARTS.items():
                candidates[0] = re.sub(pattern, replacement, candidates[0])
        for name_prefix, key_prefix in _HEAD_PREFIXES.items():
            if name.startswith(name_prefix):
                candidates.append(key_prefix + name.removeprefix(name_prefix))
        if name == "lm_head.weight" and self._model.config.tie_word_embeddings:
            candidates.append("embed_tokens.weight")  # the host's Mistral cannot tie, and takes a copy
        return candidates

    def _conversion(self, name: str, mapping: StateDictNameMapping | None) -> Callable[[LazyTensor], LazyTensor] | None:
        if mapping:
            return partial(_converted, mapping) if mapping.action else None
        layer = sublayer(self._model, name.rpartition(".")[0])
        if self._hugging_face and _has_inputs_first(layer):
            return LazyTensor.transposed
        return None


def _host_mappings(model: Layer) -> list[StateDictNameMapping]:
    """PaddleNLP's table from Hugging Face's keys to the names of the base model."""
    is_ernie = model.config.model_type == "ernie"  # which has no table, and the names of BERT
    base_class = zoo.BertModel if is_ernie else type(model.base_model)
    config = copy.copy(model.config)
    config.architectures = [base_class.__name__.replace("GPT", "GPT2")]  # the table goes by Hugging Face's classes
    try:
        return base_class._get_name_mappings(config)
    except NotImplementedError:
        return []


def _has_inputs_first(layer: Layer) -> bool:
    """Whether its weight is [inputs, outputs], where PyTorch has [outputs, inputs]."""
    if is_output_head(layer):
        return not is_transposed_head(layer)
    return isinstance(layer, paddle.nn.Linear)


def _converted(mapping: StateDictNameMapping, stored: LazyTensor) -> LazyTensor:
    def convert(array: np.ndarray) -> np.ndarray:
        return mapping.run({mapping.source_name: array}, mapping.source_name)

    zeros = np.broadcast_to(np.float32(0), stored.shape)  # they take no memory, and show the new shape
    return LazyTensor(convert(zeros).shape, lambda: convert(stored.read()))


def rename_for_class(model: Layer, manifest: Manifest, tensors: Mapping[str, LazyTensor]) -> QuantizedState:
    """Renames a result's layers for a class with or without the head of the one that was saved."""
    if type(model).__name__ == "ErnieEncoder" and "classifier.weight" not in tensors:
        del model.classifier  # a dual encoder has one that it never calls, and its checkpoints need not
    bare = bare_names(model)
    present = {bare(name) for name, _ in model.named_sublayers()}
    base_children = {name for name, _ in model.base_model.named_children()}
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."

    def is_in_base(name: str) -> bool:
        return bare(name).partition(".")[0] in base_children

    def renamed(name: str) -> str:
        return prefix + bare(name) if is_in_base(name) else name

    layers = {
        renamed(name): replace(spec, tied_to=spec.tied_to and renamed(spec.tied_to))
        for name, spec in manifest.layers.items()
        if bare(name) in present or is_in_base(name)
    }
    kv_cache = {renamed(name): kind for name, kind in manifest.kv_cache.items()}
    manifest = manifest.model_copy(update={"layers": layers, "kv_cache": kv_cache})
    return QuantizedState(manifest, {renamed(name): stored for name, stored in tensors.items()})
