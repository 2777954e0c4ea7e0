"""The settings of sampling, and the NumPy form of drawing a token, which is the oracle of the native one."""

import math
from dataclasses import dataclass

import numpy as np

# A row's random number from 0 up to 1, the token that it leads to, and that token's log-probability before any of the
# settings. A row of logits with a NaN in it gives the token -1.
DRAW = np.dtype([("uniform", np.float64), ("token", np.int64), ("log_probability", np.float64)])


@dataclass(frozen=True)
class Sampling:
    """The settings of sampling, as PaddleNLP reads them. A token exactly as likely as a kept one is kept too.

    Attributes:
        top_k: Only so many of the likeliest tokens are kept. 0 keeps all.
        top_p: A token is kept if the likelier ones have at most this share of the probability, before `top_k`.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"sampling needs a temperature above 0, not {self.temperature}; greedy search takes none")
        if not (self.top_k >= 0 and self.top_p >= 0):
            raise ValueError(f"top_k and top_p must not be negative, and are {self.top_k} and {self.top_p}")


def sample(sampling: Sampling, logits: np.ndarray, draws: np.ndarray) -> None:
    """Draws a token from each row of the float32 `logits`, and writes it into that row's entry of `draws`."""
    for row, draw in zip(logits.astype(np.float64), draws, strict=True):
        if not np.isfinite(row.max()):
            draw["token"] = -1
            continue
        gaps = row - row.max()
        weights = np.exp(gaps / sampling.temperature)
        falling = np.sort(weights)[::-1][: sampling.top_k or None]
        likelier = falling.cumsum() - falling
        least = falling[likelier <= sampling.top_p * weights.sum()][-1]
        bounds = np.where(weights >= least, weights, 0).cumsum()
        draw["token"] = np.searchsorted(bounds, draw["uniform"] * bounds[-1], side="right")
        draw["log_probability"] = gaps[draw["token"]] - np.log(np.exp(gaps).sum())
