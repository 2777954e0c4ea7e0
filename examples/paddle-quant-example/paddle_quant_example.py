"""A plugin with a scheme, an algorithm and a verb."""

from typing import Any

import numpy as np

import paddle_quant_plugin as pq


def trim(problem: Any) -> Any:
    """Each output channel's grid leaves out its outermost weights."""
    low, high = np.quantile(problem.weight, [0.002, 0.998], axis=0, keepdims=True).astype(np.float32)
    return problem.grid(low, high)


def greet(name: str) -> None:
    """Say hello."""
    print(f"Hello, {name}")


@pq.hookimpl
def paddle_quant_algorithms() -> list[pq.Algorithm]:
    return [pq.Algorithm("trim", clip=trim)]


@pq.hookimpl
def paddle_quant_schemes() -> list[pq.Scheme]:
    return [pq.Scheme("w4-trimmed", pq.WeightFormat(bits=4, symmetric=False), algorithm="trim")]


@pq.hookimpl
def paddle_quant_commands() -> list[Any]:
    return [greet]
