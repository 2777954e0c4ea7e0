"""Reaches one block of any model by running the model's own forward pass, with the finished blocks' outputs replayed.

So the host computes masks, positions and whatever else lies between its blocks, and none of that needs describing.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import paddle
from paddle.utils import map_structure

from ..checkpoints.float_model import FloatModel
from ..nn.surgery import replacing_forward, sublayer
from ..nn.tensors import to_tensor
from .batches import Forward
from .spill import Spill


@dataclass(frozen=True)
class BlockCall:
    """A call of a block's own `forward`, not yet made."""

    forward: Callable
    args: tuple
    kwargs: dict[str, Any]

    def __call__(self) -> object:
        return self.forward(*self.args, **self.kwargs)

    def copy(self) -> "BlockCall":
        """Returns the call with copies of its tensors, which a block may change in place."""

        def copied(value: object) -> object:
            return value.clone() if isinstance(value, paddle.Tensor) else value

        return BlockCall(self.forward, *map_structure(copied, (self.args, self.kwargs)))


Visitor = Callable[[BlockCall], object]
Output = TypeVar("Output")


@dataclass(frozen=True)
class _Slot:
    """A placeholder for a float tensor of a recorded output, which lies in the spill under `key`."""

    key: object
    shape: tuple[int, ...]


class _Reached(BaseException):
    """Leaves the forward pass once the wanted block has run."""


class Replay:
    """Runs a model while the blocks at `paths` return their recorded outputs.

    A block with no recorded output runs in float, with its weights loaded for that call.
    """

    def __init__(self, float_model: FloatModel, paths: Collection[str], spill: Spill) -> None:
        self._float_model = float_model
        self._layers = {path: sublayer(float_model.model, path) for path in paths}
        self._spill = spill
        self._recorded: dict[str, dict[int, object]] = {path: {} for path in paths}
        self._keys: dict[str, list[object]] = {path: [] for path in paths}
        self._forgotten: set[str] = set()
        self.calls: Counter[str] = Counter()  # of each block in the latest run, in the order of their first calls

    def record(self, path: str, batch: int, output: object) -> None:
        def spilled(value: object) -> object:
            if not (isinstance(value, paddle.Tensor) and value.dtype == paddle.float32):
                return value
            key = object()
            self._spill[key] = value.numpy()
            self._keys[path].append(key)
            return _Slot(key, tuple(value.shape))

        self._recorded[path][batch] = map_structure(spilled, output)

    def forget(self, path: str) -> None:
        """Frees the outputs of a block that no later one depends on. From now on it returns ones."""
        self._forgotten.add(path)
        for key in self._keys[path]:
            self._spill.discard(key)

    def restore(self, path: str, batch: int, ones: dict[tuple[int, ...], paddle.Tensor] | None = None) -> object:
        """Returns a block's recorded output. Given `ones`, a cache of tensors by shape, its values are all ones."""

        def restored(value: object) -> object:
            if not isinstance(value, _Slot):
                return value
            if ones is None:
                return to_tensor(self._spill[value.key])
            if value.shape not in ones:
                ones[value.shape] = paddle.ones(value.shape, "float32")
            return ones[value.shape]

        return map_structure(restored, self._recorded[path][batch])

    def run(self, batch: int, forward: Callable[[], Output], visitors: Mapping[str, Visitor] | None = None) -> Output:
        """Runs the model on a batch. A visitor is given the first call of its block, and returns its output."""
        ones: dict[tuple[int, ...], paddle.Tensor] = {}
        self.calls = Counter()

        def intercept(path: str, own_forward: Callable, /, *args: Any, **kwargs: Any) -> object:
            self.calls[path] += 1
            is_first = self.calls[path] == 1
            if is_first and visitors and path in visitors:
                return visitors[path](BlockCall(own_forward, args, kwargs))
            if is_first and batch in self._recorded[path]:
                return self.restore(path, batch, ones if path in self._forgotten else None)
            with self._float_model.loaded(self._float_model.names_within(path)):
                return own_forward(*args, **kwargs)

        with replacing_forward(
            {layer: partial(intercept, path, layer.forward) for path, layer in self._layers.items()}
        ):
            return forward()

    def run_block(self, path: str, batch: int, forward: Forward) -> list[object]:
        """Runs the model as far as this block. Returns a list of its output, empty if the batch does not reach it."""
        outputs = []

        def visit(call: BlockCall) -> None:
            outputs.append(call())
            raise _Reached

        with contextlib.suppress(_Reached):
            self.run(batch, forward, {path: visit})
        return outputs
