"""Merges a LoRA adapter, PaddleNLP's or PEFT's, into each weight as it is read."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pydantic
from paddlenlp.utils import env

from ..checkpoints.float_model import MERGE_FIRST
from ..checkpoints.lazy_tensors import LazyTensor
from ..checkpoints.weight_files import open_weights
from ..errors import QuantizationError
from ..runtime.model_folders import needed_files, read_json, require_own_file
from ..runtime.sandbox import first_match

_PEFT_CONFIG = "adapter_config.json"
_WEIGHTS = (
    env.LORA_WEIGHTS_NAME,
    env.SAFE_PEFT_WEIGHTS_NAME,
    "peft_model-*.safetensors",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_FACTOR = re.compile(r"(?P<layer>.+)\.lora_(?P<is_embedding>embedding_)?(?P<factor>A|B|AB)(\.weight)?")
# With any of these, the merged weight is not simply the base weight plus the product of the factors.
_OTHER_METHODS = (
    "pissa",
    "use_mora",
    "do_qat",
    "use_dora",
    "use_qalora",
    "alora_invocation_tokens",
    "layer_replication",
)
_PLAIN_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal")  # the others rewrite the base's weights


class _LoRASettings(pydantic.BaseModel):
    """The settings of an adapter's config that the merge needs, from either library."""

    r: pydantic.PositiveInt
    lora_alpha: pydantic.FiniteFloat
    is_rank_stabilized: bool = pydantic.Field(False, validation_alias=pydantic.AliasChoices("rslora", "use_rslora"))
    loraga: bool = False
    fan_in_fan_out: bool = False
    rank_pattern: dict[str, pydantic.PositiveInt] | None = None
    alpha_pattern: dict[str, pydantic.FiniteFloat] | None = None


class LoRA:
    """The adapter in the folder `name`. If `is_peft` is set, its tensors have Hugging Face's names and layout."""

    def __init__(self, name: str) -> None:
        folder = Path(name).expanduser().absolute()
        configs = [path for path in (folder / env.LORA_CONFIG_NAME, folder / _PEFT_CONFIG) if path.is_file()]
        if not configs:
            raise QuantizationError(
                f"{folder} has no {env.LORA_CONFIG_NAME} or {_PEFT_CONFIG}. Give the adapter's own folder."
            )
        files = next(filter(None, (needed_files(folder, [pattern]) for pattern in _WEIGHTS)), None)
        if not files:
            raise QuantizationError(f"{folder} has no adapter's weights. Expected one of: {', '.join(_WEIGHTS)}.")
        self.folder = folder
        self.files = list(files.values())
        self.is_peft = configs[0].name == _PEFT_CONFIG
        self._settings = _read_settings(require_own_file(configs[0], folder))

    def merge(self, base: Mapping[str, LazyTensor], find_aliases: Callable[[str], list[str]]) -> dict[str, LazyTensor]:
        """Returns the `base` tensors with the adapter merged in.

        `find_aliases` maps one of the adapter's keys to the names that this tensor has in `base`.
        """
        merged = dict(base)

        def find_names(key: str, shape: tuple[int, ...]) -> list[str]:
            names = find_aliases(key)
            if not names:
                raise QuantizationError(
                    f"The adapter {self.folder} changes {key}, which the base model lacks. Give the base that it was "
                    "trained on, saved with the same head."
                )
            if base[names[0]].shape != shape:
                raise QuantizationError(
                    f"{key} has shape {list(shape)} in the adapter {self.folder}, and {list(base[names[0]].shape)} in "
                    "the base model. Give the base that it was trained on."
                )
            return names

        factors: dict[str, dict[str, LazyTensor]] = {}
        embeddings = set()
        for key, stored in open_weights(self.files).tensors.items():
            key = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
            match = _FACTOR.fullmatch(key)
            if match is None:  # a layer that was trained whole, such as a classifier
                merged |= dict.fromkeys(find_names(key, stored.shape), stored)
                continue
            factors.setdefault(match["layer"], {})[match["factor"]] = stored
            if match["is_embedding"]:
                embeddings.add(match["layer"])
        if not factors:
            raise QuantizationError(f"{self.files[0]} holds no LoRA tensor. Save the adapter again.")

        for layer, layer_factors in factors.items():
            chain, scaling = self._read_update(layer, layer_factors, is_embedding=layer in embeddings)
            shape = (chain[0].shape[0], chain[-1].shape[1])
            names = find_names(f"{layer}.weight", shape)
            merged |= dict.fromkeys(names, LazyTensor(shape, partial(_add_product, merged[names[0]], chain, scaling)))
        return merged

    def _read_update(
        self, layer: str, factors: Mapping[str, LazyTensor], is_embedding: bool
    ) -> tuple[list[LazyTensor], float]:
        """Returns a layer's factors, ordered so that their product has the weight's layout, and the LoRA scaling."""
        settings = self._settings
        chain = [factors[name] for name in ("A", "AB", "B") if name in factors]
        if self.is_peft:
            chain = [each.transposed() for each in chain] if is_embedding or settings.fan_in_fan_out else chain[::-1]
        rank = _look_up_pattern(settings.rank_pattern, layer, settings.r)
        # LoRA-GA saves the factors that it started from beside the trained ones, to subtract their product again.
        stored_rank = rank * (2 if settings.loraga else 1)
        inner_sizes = [size for each in chain for size in each.shape][1:-1]
        if not factors.keys() >= {"A", "B"} or inner_sizes != [stored_rank] * 2 * (len(chain) - 1):
            raise QuantizationError(
                f"The adapter {self.folder} has no two factors of rank {stored_rank:g} for {layer}. {MERGE_FIRST}"
            )
        alpha = _look_up_pattern(settings.alpha_pattern, layer, settings.lora_alpha)
        return chain, alpha / (math.sqrt(rank) if settings.is_rank_stabilized else rank)


def _look_up_pattern(by_pattern: Mapping[str, float] | None, layer: str, default: float) -> float:
    """Returns the value of the first pattern that matches the end of the layer's name, or else the default."""
    if not by_pattern:
        return default
    index = first_match([rf"(.*\.)?({pattern})" for pattern in by_pattern], layer)
    return default if index is None else list(by_pattern.values())[index]


def _read_settings(path: Path) -> _LoRASettings:
    """Reads an adapter's config, and refuses any method but plain LoRA."""
    config = read_json(path)
    others = [name for name in _OTHER_METHODS if config.get(name)]
    if config.get("peft_type", "LORA") != "LORA":
        others.append("peft_type")
    if config.get("init_lora_weights") not in _PLAIN_INITIALIZATIONS:
        others.append("init_lora_weights")
    if others:
        name = others[0]
        raise QuantizationError(f"{path} sets {name} to {config[name]}, which is no plain LoRA. {MERGE_FIRST}")
    try:
        return _LoRASettings.model_validate(config)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise QuantizationError(f"{path} is damaged at {first['loc'][0]}: {first['msg']}.") from None


def _add_product(weight: LazyTensor, chain: list[LazyTensor], scaling: float) -> np.ndarray:
    product = np.linalg.multi_dot([each.read().astype(np.float32) for each in chain])
    return weight.read().astype(np.float32) + np.float32(scaling) * product
