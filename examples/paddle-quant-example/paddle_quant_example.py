"""A plugin with an algorithm, a scheme, a model family, an export format and a verb."""

import json
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import paddle_quant_plugin as pq

if TYPE_CHECKING:
    from paddle.nn import Layer


def trim(problem: pq.Problem) -> pq.Grid:
    """Each group's grid leaves out its outermost weights."""
    inputs = len(problem.weight)
    length = problem.format.group_length(inputs)
    groups = np.split(problem.weight, range(length, inputs, length))
    low = np.array([np.quantile(group, 0.002, axis=0) for group in groups], np.float32)
    high = np.array([np.quantile(group, 0.998, axis=0) for group in groups], np.float32)
    return problem.grid(low, high)


@pq.hookimpl
def paddle_quant_algorithms() -> list[pq.Algorithm]:
    return [pq.Algorithm("trim", clip=trim)]


@pq.hookimpl
def paddle_quant_schemes() -> list[pq.Scheme]:
    weights = pq.WeightFormat(bits=4, group_size=64, symmetric=False)
    return [pq.Scheme("w4-trimmed", weights, algorithm="trim+gptq")]


GPTJ = pq.Architecture(
    name="gptj",
    blocks="h",
    inputs={
        "normed": pq.BlockInput(("attn.q_proj", "attn.k_proj", "attn.v_proj", "mlp.fc_in"), source="ln_1"),
        "attended": pq.BlockInput(("attn.out_proj",), source="attn.v_proj", through_attention=True),
    },
)


@pq.hookimpl
def paddle_quant_architectures() -> list[pq.Architecture]:
    return [GPTJ]


def write_npz(job: pq.Export) -> dict[str, object]:
    """One NumPy archive with the codes, scales and zero points of each quantized layer, and all float tensors."""
    model: pq.ModelView = job.quantized
    if model.kv_cache or any(layer.activations == "static" for layer in model.layers.values()):
        raise pq.QuantizationError("npz holds only weights. Quantize again without static scales or kvint8.")

    arrays = {**model.tensors, **model.float_matrices}
    for name, layer in model.layers.items():
        weight: pq.QuantizedWeight = layer.weight()
        arrays[f"{name}.codes"] = weight.codes
        arrays[f"{name}.scales"] = weight.grid.scales
        arrays[f"{name}.zeros"] = weight.grid.zeros
        arrays[f"{name}.group_length"] = np.array(layer.format.group_length(layer.inputs))
    path = job.folder / "model.npz"
    np.savez_compressed(path, **arrays)
    return {"bytes": path.stat().st_size}


@pq.hookimpl
def paddle_quant_exporters() -> list[pq.Exporter]:
    return [pq.Exporter("npz", write_npz)]


def greet(name: str) -> None:
    """Say hello."""
    print(f"Hello, {name}")


@pq.hookimpl
def paddle_quant_commands() -> list[Callable[..., None]]:
    return [greet]


class Perceptrons(pq.Host):
    """A library of MLPs. A model's folder has the widths of its layers in mlp.json, and its data is a NumPy file."""

    name = "perceptrons"
    companions = ("mlp.json",)

    def claims(self, location: pq.Location) -> bool:
        return Path(location.model, "mlp.json").is_file()

    def build(self, folder: Path) -> "Layer":
        from paddle import nn  # every command imports this plugin, and some need no Paddle

        widths = json.loads((folder / "mlp.json").read_text())
        layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
        return nn.Sequential(*layers[:-1])

    def read_batches(self, path: str) -> list[np.ndarray]:
        rows = np.load(path)
        return [rows[start : start + 32] for start in range(0, len(rows), 32)]


@pq.hookimpl
def paddle_quant_hosts() -> list[pq.Host]:
    return [Perceptrons()]
