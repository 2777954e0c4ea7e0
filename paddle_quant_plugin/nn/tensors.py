"""Converts between Paddle tensors and NumPy arrays, without copies where that is safe, and manages tensors' memory."""

import contextlib
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle.base.core import Place

CPU = paddle.CPUPlace()
_Operand = TypeVar("_Operand")
_operands: "weakref.WeakKeyDictionary[paddle.nn.Layer, CachedValue]" = weakref.WeakKeyDictionary()

TokenIds = int | Sequence["TokenIds"] | None


def to_tensor(array: np.ndarray) -> paddle.Tensor:
    """Returns a CPU tensor over the array's memory."""
    if not array.size:
        return paddle.zeros(array.shape, array.dtype.name)
    if not (array.flags.c_contiguous and array.flags.writeable):
        array = array.copy()
    return paddle.Tensor(value=array, place=CPU, zero_copy=True)


def is_dense(tensor: object) -> bool:
    """Returns whether this is a non-empty, contiguous float32 CPU tensor, which a kernel can read by its address."""
    return (
        isinstance(tensor, paddle.Tensor)
        and tensor.dtype == paddle.float32
        and tensor._is_initialized()
        and tensor.is_dense()
        and tensor.is_contiguous()
        and tensor.place.is_cpu_place()
        and tensor.ndim > 0
        and 0 not in tensor.shape
        and paddle.in_dynamic_mode()
    )


def to_tensor_like(array: np.ndarray, other: paddle.Tensor) -> paddle.Tensor:
    """Returns the array as a tensor on the device of the `other`."""
    tensor = to_tensor(array)
    return tensor if other.place.is_cpu_place() else tensor._copy_to(other.place, True)


def is_cpu(place: Place) -> bool:
    """Returns whether a place is the CPU. Classes such as `CPUPlace` lack the methods of the general `Place`."""
    general = Place()
    general.set_place(place)
    return general.is_cpu_place()


def _require_tensor(tensor: object, name: str) -> None:
    if isinstance(tensor, paddle.Tensor):
        return
    if not paddle.in_dynamic_mode():
        raise TypeError("Quantized layers run in dynamic graphs only; they cannot go through to_static or jit.save.")
    raise TypeError(f"{name} must be a paddle.Tensor, not {type(tensor).__name__}")


def _require_cpu_tensor(tensor: paddle.Tensor, name: str) -> None:
    _require_tensor(tensor, name)
    if not tensor.place.is_cpu_place():
        raise ValueError(f"{name} is on {tensor.place}, but the quantized layer is on the CPU")


def view(tensor: paddle.Tensor) -> np.ndarray:
    """Returns an array over a parameter's memory, which the array keeps alive."""
    _require_cpu_tensor(tensor, "a weight")
    if tensor.dtype not in (paddle.float32, paddle.int32):
        raise TypeError(f"a quantized model computes in float32, but one of its weights is {tensor.dtype}")
    return np.from_dlpack(tensor.detach())


def cached_operand(layer: paddle.nn.Layer, build: Callable[[paddle.nn.Layer], _Operand], *settings: object) -> _Operand:
    """Returns `build(layer)`: a kernel operand over a small float layer's parameters, which every call needs.

    The operand is cached until a parameter has other memory, or one of the `settings` changes.
    """
    key = [each.data_ptr() for each in layer._parameters.values() if each is not None], settings
    cached = _operands.setdefault(layer, CachedValue())
    if cached.key != key:
        cached.value = build(layer)
        cached.key = key
    return cached.value


def to_array(tensor: paddle.Tensor, name: str, integers: bool | None = None) -> np.ndarray:
    """Checks a tensor's type, and returns a copy of it as an array.

    Args:
        tensor: Whatever a caller passed. Anything but a tensor is refused.
        name: What an error message calls it.
        integers: True accepts only integers, False only float32 on the CPU, and None any type.
    """
    if integers is False:
        _require_cpu_tensor(tensor, name)
    else:
        _require_tensor(tensor, name)
    if integers is True and tensor.dtype not in (paddle.int64, paddle.int32):  # OldIrGuard rebinds these names
        raise TypeError(f"{name} must be int64 or int32, not {tensor.dtype}")
    if integers is False and tensor.dtype != paddle.float32:
        raise TypeError(f"{name} must be float32, not {tensor.dtype}")
    if tensor.dtype == paddle.bfloat16:
        tensor = tensor.astype("float32")
    return np.asarray(tensor.numpy(), order="C")


def flatten_outputs(output: object) -> list[np.ndarray]:
    """Returns every tensor or array of a layer's output, in order, however it is nested."""
    if isinstance(output, paddle.Tensor):
        return [output.numpy()]
    if isinstance(output, np.ndarray):
        return [output]
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, list | tuple):
        return [array for part in output for array in flatten_outputs(part)]
    return []


def fill(parameter: paddle.Tensor, array: np.ndarray) -> None:
    """Gives a parameter, initialized or not, a copy of the array."""
    parameter.get_tensor().set(np.require(array, requirements="C"), CPU)


def share_memory(tensor: paddle.Tensor, owner: paddle.Tensor) -> None:
    """Makes `tensor` use the memory of `owner`.

    `get_tensor` does not keep its tensor alive, so it must not be called on a temporary. The arguments hold both here.
    """
    tensor.get_tensor()._share_data_with(owner.get_tensor())


@contextlib.contextmanager
def borrowing(pairs: Iterable[tuple[paddle.Tensor, paddle.Tensor]]) -> Iterator[None]:
    """Temporarily makes the first tensor of each pair, which may be uninitialized, use the memory of the second."""
    with contextlib.ExitStack() as undo:
        for borrower, lender in pairs:
            memory = borrower.get_tensor()
            if borrower._is_initialized():
                own = paddle.base.core.DenseTensor()
                own._share_data_with(memory)
                undo.callback(memory._share_data_with, own)
            else:
                undo.callback(memory._clear)
            share_memory(borrower, lender)
        yield


def move(model: paddle.nn.Layer, device: str, staying: Container[int] = ()) -> None:
    """Moves the model's tensors to `device` in place, except for those whose `id` is in `staying`."""
    place = paddle.device._convert_to_place(device)
    members = [*model.parameters(), *model.buffers()]
    for layer in model.sublayers(include_self=True):
        members.extend(vars(layer).values())  # some models keep tensors as plain attributes
    for tensor in members:
        is_movable = isinstance(tensor, paddle.Tensor) and id(tensor) not in staying and tensor._is_initialized()
        if is_movable and not tensor.place._equals(place):
            share_memory(tensor, tensor._copy_to(place, True))  # True waits for the copy


def release(parameter: paddle.Tensor) -> None:
    """Frees a parameter's memory. `fill` gives it new memory."""
    parameter.get_tensor()._clear()


class CachedValue:
    """A slot for something computed from live tensors. Copies and pickles of its owner start without it.

    Attributes:
        key: What `value` was computed from. The owner computes it again when that changes.
    """

    key: object = None
    value: Any = None

    def __reduce__(self) -> tuple[type, tuple]:
        return CachedValue, ()


def flatten_ids(ids: TokenIds) -> list[int]:
    """Returns token ids as a flat list, whether they are one id, nested lists or None."""
    if isinstance(ids, Sequence):
        return [token for each in ids for token in flatten_ids(each)]
    return [] if ids is None else [ids]
