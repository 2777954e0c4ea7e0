"""Guesses from a model's tree of layers which of them can be calibrated one after another."""

from collections.abc import Collection, Iterator, Sequence

from paddle.nn import Layer, LayerDict, LayerList, Sequential

from ..architectures.tables import BoundTable
from ..nn.surgery import is_within, join_path, sublayer, weight_matrices


def _children_with_weights(layer: Layer) -> Iterator[tuple[str, Layer]]:
    for name, child in layer._sub_layers.items():
        if child is not None and any(map(weight_matrices, child.sublayers(include_self=True))):
            yield name, child


def find_table_blocks(model: Layer, bound: BoundTable) -> list[str]:
    """Returns the paths of the blocks in the list that a table names, or none if the model lacks that list."""
    path = join_path(bound.base_path, bound.table.blocks)
    try:
        return [join_path(path, name) for name, _ in _children_with_weights(sublayer(model, path))]
    except KeyError:
        return []


def listed_blocks(model: Layer, tables: Sequence[BoundTable]) -> list[str]:
    """Returns the blocks that tables name, and elsewhere the members of the outermost lists of like layers."""
    named = [path for bound in tables for path in find_table_blocks(model, bound)]
    return list(walk_blocks(model, named, only_in_lists=True))


def walk_blocks(layer: Layer, known: Collection[str], only_in_lists: bool, path: str = "") -> Iterator[str]:
    """Yields the `known` blocks, and the largest layers with weights beside them, such as an embedding or a head.

    With `only_in_lists`, such a layer counts only if it stands in a list of like layers.
    """
    children = dict(_children_with_weights(layer))
    has_like_children = len(set(map(type, children.values()))) < len(children)
    may_hold_blocks = not only_in_lists or (isinstance(layer, LayerList | Sequential) and has_like_children)
    for name, child in children.items():
        child_path = join_path(path, name)
        is_container = isinstance(child, LayerList | LayerDict) or any(is_within(each, child_path) for each in known)
        if child_path in known or (may_hold_blocks and not is_container):
            yield child_path
        else:
            yield from walk_blocks(child, known, only_in_lists, child_path)
