"""The parts of a graph that are to run on integer kernels, and what each of its layers adds to the gain."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from . import profit
from .layers import WeightedNode
from .network import Network
from .steps import IntegerOp, Shapes, steps_of


@dataclass(frozen=True)
class KernelPlan:
    network: Network
    shapes: Shapes
    steps: Sequence[IntegerOp] = ()
    matmuls: Sequence[WeightedNode] = ()

    @classmethod
    def fastest(cls, network: Network, layers: Sequence[WeightedNode], shapes: Shapes, takes_all: bool) -> "KernelPlan":
        """With those of the `layers` that pay, or with all of them."""
        possible = steps_of(network, layers, shapes)
        required = [step for step in possible if step.layer and takes_all]
        matmuls = [layer for layer in layers if not layer.is_convolution]
        paying = [layer for layer in matmuls if takes_all or profit.matmul_pays(layer, shapes)]
        return cls(network, shapes, profit.fastest_steps(network, possible, shapes, required), paying)

    @property
    def convolutions(self) -> list[WeightedNode]:
        return [step.layer for step in self.steps if step.layer]

    @property
    def layers(self) -> list[WeightedNode]:
        return [*self.convolutions, *self.matmuls]

    def only(self, names: Collection[str]) -> "KernelPlan":
        """With just these layers. The steps between them are chosen anew, since some may no longer pay."""
        allowed = [step for step in self.steps if step.layer is None or step.layer.name in names]
        required = [step for step in allowed if step.layer]
        steps = profit.fastest_steps(self.network, allowed, self.shapes, required)
        return replace(self, steps=steps, matmuls=[layer for layer in self.matmuls if layer.name in names])

    def without(self, names: Collection[str]) -> "KernelPlan":
        return self.only({layer.name for layer in self.layers} - set(names))

    def gain(self) -> float:
        """In float multiply-adds."""
        of_matmuls = sum(profit.saved_multiply_adds(layer, self.shapes) for layer in self.matmuls)
        return of_matmuls + profit.gain_of_steps(self.network, self.steps, self.shapes)

    def shares_of_gain(self) -> dict[str, float]:
        """What is lost without each layer. Amid others it costs two conversions too, so the shares add up to over 1."""
        gain = self.gain()
        losses = {layer.name: profit.saved_multiply_adds(layer, self.shapes) for layer in self.layers}
        for layer in self.convolutions:
            losses[layer.name] = max(losses[layer.name], gain - self.without([layer.name]).gain())
        whole = gain if gain > 0 else sum(losses.values())  # a tiny model gains nothing
        return {name: min(1, loss / max(whole, 1)) for name, loss in losses.items()}
