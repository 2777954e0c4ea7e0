"""Finds the operators of a live PIR program that are to get fake quantizers."""

from collections.abc import Iterator
from dataclasses import dataclass

from paddle.pir import Block, Operation, Program, Value

from .program import channel_axis, operator_kind
from .training_config import QuantAwareConfig

# Positions among the operands of a convolution or a matmul, and of its gradient.
INPUT = 0
WEIGHT = 1
# A program's Python object is made anew at each use, so what we did to it is noted on its operators.
MARK = "paddle_quant_weight"


@dataclass(frozen=True)
class Site:
    """An operator with a weight. `key` is the same in a training program and in its test program."""

    op: Operation
    weight_name: str
    key: str
    channel_axis: int

    @property
    def is_quantized(self) -> bool:
        return self.op.has_attr(MARK)

    def matches(self, pattern: str) -> bool:
        """A PIR program keeps no name scopes, so the names of the operator's layers and of its weight stand in."""
        return pattern in self.op.attrs().get("struct_name", "") or pattern in self.weight_name


def all_ops(block: Block) -> Iterator[Operation]:
    for op in block.ops:
        yield op
        for inner in op.blocks():
            yield from all_ops(inner)


def parameter_name(value: Value) -> str | None:
    op = value.get_defining_op()
    if op is None or op.name() != "builtin.parameter":
        return None
    return op.attrs()["parameter_name"]


def _unrounded_weight(op: Operation) -> Value:
    weight = op.operand_source(WEIGHT)
    if op.has_attr(MARK):  # a fake quantizer ends in `weight + rounding error`
        return weight.get_defining_op().operand_source(0)
    return weight


def sites_of(program: Program, settings: QuantAwareConfig) -> list[Site]:
    sites: list[Site] = []
    kinds = settings.kinds
    for op in all_ops(program.global_block()):
        _, _, name = op.name().partition(".")
        kind = operator_kind(name)
        if kind not in kinds:
            continue
        weight_name = parameter_name(_unrounded_weight(op))
        if not weight_name:
            continue
        attributes = op.attrs()
        transposed = bool(attributes.get("transpose_y") or attributes.get("transpose_weight"))
        earlier_uses = sum(site.weight_name == weight_name for site in sites)
        site = Site(op, weight_name, f"{weight_name}.{earlier_uses}", channel_axis(kind, WEIGHT, transposed))
        if not any(map(site.matches, settings.not_quant_pattern)):
            sites.append(site)
    return sites


def gradient_ops(op: Operation) -> list[Operation]:
    gradient_name = f"{op.name()}_grad"
    return [
        reader
        for reader in op.operand_source(WEIGHT).all_used_ops()
        if reader.name() == gradient_name and reader.operand_source(INPUT).is_same(op.operand_source(INPUT))
    ]
