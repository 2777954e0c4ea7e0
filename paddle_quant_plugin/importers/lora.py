"""Merges a LoRA adapter, PaddleNLP's or PEFT's, into each weight as it is read."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pydantic
from paddlenlp.utils import env

from ..checkpoints.float_model import MERGE_FIRST
from ..checkpoints.lazy_tensors import LazyTensor
from ..checkpoints.weight_files import open_weights
from ..errors import QuantizationError
from ..runtime.json_io import read_json
from ..runtime.model_folders import needed_files, own_file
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
# With any of these, a merged weight is something else than the base's plus the product of the factors.
_OTHER_METHODS = (
    "pissa",
    "use_mora",
    "do_qat",
    "use_dora",
    "use_qalora",
    "alora_invocation_tokens",
    "layer_replication",
)
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # the others rewrite the base's weights


class _Settings(pydantic.BaseModel):
    r: pydantic.PositiveInt
    lora_alpha: pydantic.FiniteFloat
    is_rank_stabilized: bool = pydantic.Field(False, validation_alias=pydantic.AliasChoices("rslora", "use_rslora"))
    loraga: bool = False
    fan_in_fan_out: bool = False
    rank_pattern: dict[str, pydantic.PositiveInt] | None = None
    alpha_pattern: dict[str, pydantic.FiniteFloat] | None = None

    def rank(self, layer: str) -> float:
        return _for_layer(self.rank_pattern, layer, self.r)

    def scaling(self, layer: str) -> float:
        alpha = _for_layer(self.alpha_pattern, layer, self.lora_alpha)
        return alpha / (math.sqrt(self.rank(layer)) if self.is_rank_stabilized else self.rank(layer))


def _for_layer(by_pattern: Mapping[str, float] | None, layer: str, usual: float) -> float:
    if not by_pattern:
        return usual
    index = first_match([rf"(.*\.)?({pattern})" for pattern in by_pattern], layer)
    return usual if index is None else list(by_pattern.values())[index]


def weights_in(folder: Path) -> list[Path]:
    return next(filter(None, (list(needed_files(folder, [pattern]).values()) for pattern in _WEIGHTS)), [])


@dataclass(frozen=True)
class LoRA:
    """`is_peft` if its tensors have Hugging Face's names and layout, and not PaddleNLP's."""

    folder: Path
    files: list[Path]
    is_peft: bool
    settings: _Settings

    @classmethod
    def at(cls, name: str) -> "LoRA":
        folder = Path(name).expanduser().absolute()
        configs = [path for path in (folder / env.LORA_CONFIG_NAME, folder / _PEFT_CONFIG) if path.is_file()]
        if not configs:
            raise QuantizationError(
                f"{folder} has no {env.LORA_CONFIG_NAME} or {_PEFT_CONFIG}. Give the adapter's own folder."
            )
        files = weights_in(folder)
        if not files:
            raise QuantizationError(f"{folder} has no adapter's weights. Expected one of: {', '.join(_WEIGHTS)}.")
        return cls(folder, files, configs[0].name == _PEFT_CONFIG, _read_settings(own_file(configs[0], folder)))

    def merged(self, tensors: Mapping[str, LazyTensor], names_of: Callable[[str], list[str]]) -> dict[str, LazyTensor]:
        """The base's `tensors` with the adapter's changes. `names_of` gives those that one of its names stands for."""
        merged = dict(tensors)
        factors: dict[str, dict[str, LazyTensor]] = {}
        embeddings = set()
        for key, stored in open_weights(self.files).tensors.items():
            key = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
            match = _FACTOR.fullmatch(key)
            if match is None:  # a layer that was trained whole, such as a classifier
                merged |= dict.fromkeys(self._places(key, stored.shape, tensors, names_of), stored)
                continue
            factors.setdefault(match["layer"], {})[match["factor"]] = stored
            if match["is_embedding"]:
                embeddings.add(match["layer"])
        if not factors:
            raise QuantizationError(f"{self.files[0]} holds no LoRA tensor. Save the adapter again.")

        for layer, own in factors.items():
            chain = self._chain(layer, own, inputs_first=layer in embeddings or self.settings.fan_in_fan_out)
            shape = (chain[0].shape[0], chain[-1].shape[1])
            names = self._places(f"{layer}.weight", shape, tensors, names_of)
            read = partial(_with_product, merged[names[0]], chain, self.settings.scaling(layer))
            merged |= dict.fromkeys(names, LazyTensor(shape, read))
        return merged

    def _chain(self, layer: str, factors: Mapping[str, LazyTensor], inputs_first: bool) -> list[LazyTensor]:
        """The factors whose product has the layout of the layer's weight."""
        chain = [factors[name] for name in ("A", "AB", "B") if name in factors]
        if self.is_peft:
            chain = [each.transposed() for each in chain] if inputs_first else chain[::-1]
        # LoRA-GA saves the factors that it started from beside the trained ones, to take their product out again.
        rank = self.settings.rank(layer) * (2 if self.settings.loraga else 1)
        inner_sizes = [size for each in chain for size in each.shape][1:-1]
        if not factors.keys() >= {"A", "B"} or inner_sizes != [rank] * 2 * (len(chain) - 1):
            raise QuantizationError(
                f"The adapter {self.folder} has no two factors of rank {rank:g} for {layer}. {MERGE_FIRST}"
            )
        return chain

    def _places(
        self, key: str, shape: tuple[int, ...], tensors: Mapping[str, LazyTensor], names_of: Callable[[str], list[str]]
    ) -> list[str]:
        names = names_of(key)
        if not names:
            raise QuantizationError(
                f"The adapter {self.folder} changes {key}, which the base model lacks. Give the base that it was "
                "trained on, saved with the same head."
            )
        if tensors[names[0]].shape != shape:
            raise QuantizationError(
                f"{key} has shape {list(shape)} in the adapter {self.folder}, and {list(tensors[names[0]].shape)} in "
                "the base model. Give the base that it was trained on."
            )
        return names


def _read_settings(path: Path) -> _Settings:
    config = read_json(path)
    others = [name for name in _OTHER_METHODS if config.get(name)]
    if config.get("peft_type", "LORA") != "LORA":
        others.append("peft_type")
    if config.get("init_lora_weights") not in _PLAIN_STARTS:
        others.append("init_lora_weights")
    if others:
        raise QuantizationError(
            f"{path} sets {others[0]} to {config[others[0]]}, which is no plain LoRA. {MERGE_FIRST}"
        )
    try:
        return _Settings.model_validate(config)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise QuantizationError(f"{path} is damaged at {first['loc'][0]}: {first['msg']}.") from None


def _with_product(weight: LazyTensor, chain: list[LazyTensor], scaling: float) -> np.ndarray:
    product = np.linalg.multi_dot([each.read().astype(np.float32) for each in chain])
    return weight.read().astype(np.float32) + np.float32(scaling) * product
