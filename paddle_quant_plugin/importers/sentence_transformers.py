"""The files with which sentence-transformers makes an embedding model of an encoder."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from ..errors import QuantizationError
from ..runtime.json_io import read_json

MODULES_NAME = "modules.json"
_USUAL_POOLING = "1_Pooling"
Pool = Callable[[np.ndarray], np.ndarray]

# In the order in which the library joins them. Each has the name of its flag, and that of its newer `pooling_mode`.
_POOLS: dict[tuple[str, str], Pool] = {
    ("cls_token", "cls"): lambda states: states[0],
    ("max_tokens", "max"): lambda states: states.max(0),
    ("mean_tokens", "mean"): lambda states: states.mean(0),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"): lambda states: states.sum(0) / np.sqrt(len(states)),
    ("weightedmean_tokens", "weightedmean"): lambda states: np.average(states, 0, np.arange(1, len(states) + 1)),
    ("lasttoken", "lasttoken"): lambda states: states[-1],
}


def module_folders(path: Path) -> dict[str, str]:
    """The kind of each module in a modules.json, by its folder."""
    try:
        return {module["path"]: module["type"].rpartition(".")[2] for module in json.loads(path.read_bytes())}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise QuantizationError(f"{path} is damaged ({error!r}). Download or copy it again.") from None


def pooling_of(companions: Mapping[str, Path]) -> Pool | None:
    """None unless the files name one."""
    modules = module_folders(companions[MODULES_NAME]) if MODULES_NAME in companions else {_USUAL_POOLING: "Pooling"}
    folder = next((folder for folder, kind in modules.items() if kind == "Pooling"), None)
    path = companions.get(f"{folder}/config.json")
    if path is None:
        return None
    settings = read_json(path)
    named = np.ravel(settings.get("pooling_mode") or []).tolist()
    pools = [pool for (flag, name), pool in _POOLS.items() if name in named or settings.get(f"pooling_mode_{flag}")]
    if len(pools) < max(1, len(named)):
        known = ", ".join(name for _, name in _POOLS)
        raise QuantizationError(f"{path} names no pooling that paddle-quant-plugin knows: {known}.")
    return partial(_joined, pools)


def _joined(pools: list[Pool], states: np.ndarray) -> np.ndarray:
    return np.concatenate([pool(states) for pool in pools])
