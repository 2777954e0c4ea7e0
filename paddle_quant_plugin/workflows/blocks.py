"""Calibrates and solves one block of a known family."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from .. import plugins
from ..algorithms.chain import find_scales
from ..checkpoints import encoding
from ..checkpoints.assemble import cache_format
from ..checkpoints.manifest import Manifest
from ..kernels.cache import CacheFormat
from ..kernels.memory import release_unused
from ..kernels.operands import Matrix
from ..numerics.spec import LayerSpec
from ..recipe import Recipe, algorithms, has_budget
from . import folding, solving
from .parts import Part
from .ranks import Ranks
from .statistics import Moments, Ranges
from .stream import Stream, build_block, stack_of

_SENSITIVITY_TOKENS = 512


@dataclass
class BlockSolver:
    """`sample_count` counts all ranks' samples, of which `stream` holds every `ranks.size`th."""

    recipe: Recipe
    manifest: Manifest
    stream: Stream
    ranks: Ranks
    sample_count: int
    index: int

    def __post_init__(self) -> None:
        self.family = self.stream.family
        self.name, self.attention = self.family.block_names[self.index], self.family.attention_names()[self.index]
        layers = {
            layer: self.manifest.layers.get(f"{self.name}.{layer}") for site in self.family.sites for layer in site
        }
        self.specs = {layer: spec for layer, spec in layers.items() if spec}

    def solve(self, arrays: dict[str, np.ndarray]) -> Part:
        """`arrays` are the block's float tensors, by their names in the block. They are rescaled in place."""
        solved = self._solve_weights(arrays) if self.specs else {}
        part = Part(
            {
                f"{self.name}.{name}": encoding.encode_float(array)
                for name, array in arrays.items()
                if name.removesuffix(".weight") not in solved
            }
        )
        for layer, solution in solved.items():
            float_copy = arrays[f"{layer}.weight"] if has_budget(self.recipe) else None
            solving.record(part, f"{self.name}.{layer}", self.specs[layer], solution, float_copy)
        if self.recipe.static_activations or self.recipe.static_kv:
            part.tensors |= self._static_steps(arrays)
        if has_budget(self.recipe) and self.ranks.rank == 0:
            part.sensitivities = self._sensitivities(arrays, self._matrices(part))
        return part

    def advance(self, part: Part) -> None:
        """Hands the next block this one's quantized output, computed from the stored tensors alone."""
        prefix, matrices = f"{self.name}.", self._matrices(part)
        arrays = {
            name.removeprefix(prefix): np.asarray(tensor, np.float32)
            for name, tensor in part.tensors.items()
            if "@" not in name and name.removeprefix(prefix).removesuffix(".weight") not in matrices
        }
        cache = cache_format(self.family, self.manifest, self.attention, part.tensors.__getitem__)
        self.stream.advance(build_block(self.family, self.index, arrays, matrices), cache)
        release_unused()

    def _matrices(self, part: Part) -> dict[str, Matrix]:
        def matrix(name: str, spec: LayerSpec) -> Matrix:
            step = float(part.tensors[encoding.input_step_name(name)][0]) if spec.activations == "static" else 0.0
            return Matrix.packed(
                encoding.decode(name, spec, part.tensors.__getitem__),
                part.tensors.get(f"{name}.bias"),
                spec.activations,
                step,
            )

        return {layer: matrix(f"{self.name}.{layer}", spec) for layer, spec in self.specs.items()}

    def _gather(self, arrays: dict[str, np.ndarray]) -> list[Moments]:
        moments = [Moments(f"{self.name}.{site[0]}", len(arrays[f"{site[0]}.weight"])) for site in self.family.sites]
        for seen in self.stream.observe(build_block(self.family, self.index, arrays)):
            for each, values in zip(moments, seen.inputs, strict=True):
                each.add(values)
        for each in moments:
            each.finish(self.ranks)
        return moments

    def _by_format(self, site: int) -> list[list[str]]:
        """The site's quantized layers in groups of one format, the narrowest first."""
        layers = [layer for layer in self.family.sites[site] if layer in self.specs]
        formats = sorted(dict.fromkeys(self.specs[layer].format for layer in layers), key=lambda format: format.bits)
        return [[layer for layer in layers if self.specs[layer].format == format] for format in formats]

    def _solve_weights(self, arrays: dict[str, np.ndarray]) -> dict[str, solving.Solved]:
        chain, moments = algorithms(self.recipe), self._gather(arrays)

        def weights(layers: list[str]) -> dict[str, np.ndarray]:
            return {layer: arrays[f"{layer}.weight"] for layer in layers}

        def search(site: int, producer: folding.Producer) -> np.ndarray:
            layers = self._by_format(site)[0]
            return find_scales(
                chain,
                solving.problem_of(
                    list(weights(layers).values()), self.specs[layers[0]], moments[site], producer.sources
                ),
            )

        if any(algorithm.rescale for algorithm in chain):
            producers = {
                site: each
                for site in range(4)
                if self._by_format(site) and (each := folding.producer_of(self.family, site, arrays))
            }
            searches = [
                (float(moments[site].gram.size), partial(search, site, each)) for site, each in producers.items()
            ]
            for (site, producer), scales in zip(producers.items(), self.ranks.share(searches), strict=True):  # type: ignore[arg-type]
                folding.fold(arrays, self.family.sites[site], producer, scales)
                moments[site].gram /= scales
                moments[site].gram /= scales[:, None]
                moments[site].peaks /= scales
        solves = [
            (
                float(sum(map(np.size, weights(layers).values()))),
                partial(solving.solve_together, chain, weights(layers), self.specs[layers[0]], moments[site]),
            )
            for site in range(4)
            for layers in self._by_format(site)
        ]
        return {layer: solution for group in self.ranks.share(solves) for layer, solution in group.items()}  # type: ignore[arg-type]

    def _static_steps(self, arrays: dict[str, np.ndarray]) -> encoding.Tensors:
        static = {
            site: layers
            for site, names in enumerate(self.family.sites)
            if (layers := [each for each in names if each in self.specs and self.specs[each].activations == "static"])
        }
        inputs = {site: Ranges(self.sample_count) for site in static}
        heads = (
            [Ranges(self.sample_count) for _ in range(2 * self.family.kv_heads)]
            if self.manifest.kv_cache.get(self.attention) == "static"
            else []
        )
        for seen in self.stream.observe(build_block(self.family, self.index, arrays)):
            samples = [index * self.ranks.size + self.ranks.rank for index in seen.samples]
            for site, ranges in inputs.items():
                ranges.add(seen.inputs[site], samples)
            for ranges, values in zip(
                heads, np.concatenate(seen.cache.read(seen.before.shape[1]), 1).swapaxes(0, 1), strict=False
            ):
                ranges.add(values, samples)
        observer = plugins.lookup("observers", self.recipe.observer)
        steps: encoding.Tensors = {}
        for site, ranges in inputs.items():
            step = observer.step(ranges.finish(self.ranks))
            steps |= {
                encoding.input_step_name(f"{self.name}.{layer}"): np.array([step], np.float32) for layer in static[site]
            }
        if heads:
            by_head = [observer.step(ranges.finish(self.ranks)) for ranges in heads]
            steps[encoding.cache_steps_name(self.attention)] = np.array(by_head, np.float32).reshape(2, -1)
        return steps

    def _sensitivities(self, arrays: dict[str, np.ndarray], matrices: dict[str, Matrix]) -> dict[str, float]:
        """How far each layer, quantized alone, moves the block's output, relative to each token's size."""
        inputs: list[np.ndarray] = []
        while (
            len(inputs) < len(self.stream.batches) and sum(each[..., 0].size for each in inputs) < _SENSITIVITY_TOKENS
        ):
            inputs.append(self.stream.states[len(self.stream.batches) - 1 - len(inputs)])

        def output(quantized: dict[str, Matrix]) -> np.ndarray:
            stack, states = (
                stack_of(build_block(self.family, self.index, arrays, quantized)),
                [each.copy() for each in inputs],
            )
            for hidden in states:
                self.stream.run(stack, hidden, CacheFormat())
            return np.concatenate([hidden.reshape(-1, stack.width) for hidden in states])

        exact = output({})
        sizes = np.square(exact).sum(1) + 1e-20
        return {
            f"{self.name}.{layer}": float(np.mean(np.square(output({layer: matrix}) - exact).sum(1) / sizes))
            for layer, matrix in matrices.items()
        }
