"""The float model to quantize: its layers, and its weights on demand."""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import paddle
import xxhash
from paddle.nn import Layer

from ..errors import QuantizationError
from ..nn.surgery import is_within, relative_path, tensor_aliases
from ..nn.tensors import borrowing, fill, release, share_memory, to_tensor
from .lazy_tensors import BFLOAT16, LazyTensor

_QUANTIZED_NAME = re.compile(r"(^|\.)(qweight|packed_qweight|quant_weight|weight_packed)$|@scales$")
_LORA_NAME = re.compile(r"(^|\.)lora_[AB]")
_STRIP_COLUMNS = 128
_STRIP_PADDING = 16  # a cache line of float32, so that a strip's rows do not compete for one set of the cache
_SHARED_BYTES = 32 << 20

MERGE_FIRST = (
    "Merge the adapter first: lora = LoRAModel.from_pretrained(base, adapter); lora.merge(); "
    "lora.restore_original_model().save_pretrained(folder)."
)


@dataclass
class FloatModel:
    """A float model, with an entry in `tensors` for each name in its state dict.

    If `is_live` is set, the model's parameters hold their values. Otherwise the model is a skeleton: its parameters are
    empty, and are read from the checkpoint only within `loaded`, so that the whole model need not fit in memory.
    """

    model: Layer
    tensors: dict[str, LazyTensor]
    is_live: bool = False
    _loaded: set[int] = field(default_factory=set)

    @classmethod
    def live(cls, model: Layer) -> "FloatModel":
        """Wraps a model whose parameters already hold their values."""
        state = model.state_dict()
        tensors = {
            name: LazyTensor(tuple(tensor.shape), partial(_read_live_tensor, tensor)) for name, tensor in state.items()
        }
        return cls(model, tensors, is_live=True)

    def read(self, name: str) -> np.ndarray:
        """Returns a copy of a tensor's values. Floats of any width come as float32."""
        try:
            values = self.tensors[name].read()
        except Exception as error:  # from any of the three file formats
            raise QuantizationError(
                f"Cannot read the tensor {name}: {error}. Download or copy the model again."
            ) from None
        if values.dtype.kind != "f" and values.dtype != BFLOAT16:
            if name.endswith(".weight"):
                raise already_quantized_error(f"{name} holds {values.dtype} values")
            return values
        with np.errstate(over="ignore"):
            if values.ndim == 2 and not values.flags.c_contiguous:
                return _to_row_major(values)
            return values.astype(np.float32, order="C", copy=not values.flags.writeable)

    def fingerprint(self) -> str:
        """Returns a digest of all tensors. Reading them also finds a bad tensor before the long work starts."""
        digest = xxhash.xxh3_128()
        for name, *_ in tensor_aliases(self.model):
            if name not in self.tensors:
                continue
            values = self.read(name)
            if values.size and not np.isfinite([values.min(), values.max()]).all():
                raise QuantizationError(
                    f"The tensor {name} holds NaN or infinity. Use a checkpoint from before it diverged."
                )
            digest.update(name.encode())
            digest.update(np.ascontiguousarray(values).data)
        return digest.hexdigest()

    def names_within(self, *paths: str) -> list[str]:
        """Returns the names of the tensors of the layers at these paths."""
        return [name for name in self.tensors if any(is_within(name, path) for path in paths)]

    def names_outside(self, *paths: str) -> list[str]:
        """Returns the names of all tensors that do not belong to the layers at these paths."""
        within = set(self.names_within(*paths))
        return [name for name in self.tensors if name not in within]

    def shapes_within(self, path: str) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of one layer's tensors, by their paths in it."""
        return {relative_path(name, path): self.tensors[name].shape for name in self.names_within(path)}

    @property
    def float32_bytes(self) -> int:
        return sum(4 * math.prod(parameter.shape) for parameter in self.model.parameters())

    @contextlib.contextmanager
    def loaded(self, names: Iterable[str]) -> Iterator[None]:
        """Temporarily gives these tensors of a skeleton their values. Calls may nest."""
        if self.is_live:
            yield
            return
        state = self.model.state_dict()
        with contextlib.ExitStack() as undo:
            for name in names:
                tensor = state[name]
                if id(tensor) not in self._loaded:
                    self._loaded.add(id(tensor))
                    undo.callback(self._loaded.remove, id(tensor))
                    undo.callback(release, tensor)
                    _assign(tensor, self.read(name))
            yield

    def load_all(self) -> Layer:
        """Gives all of the skeleton's tensors their values for good, and returns the model."""
        state = self.model.state_dict()
        for name, *_ in tensor_aliases(self.model):
            if name in self.tensors:
                _assign(state[name], self.read(name))
        return self.model

    @contextlib.contextmanager
    def substituting(self, arrays: Mapping[str, np.ndarray]) -> Iterator[None]:
        """Temporarily makes the named tensors use the `arrays` as their values, such as weights with scales folded in.

        The tensors' original values are not overwritten, and are back afterwards. Meanwhile `loaded` skips these
        tensors.
        """
        state = self.model.state_dict() if arrays else {}
        added = {id(state[name]) for name in arrays} - self._loaded
        self._loaded |= added
        try:
            with borrowing((state[name], to_tensor(array)) for name, array in arrays.items()):
                yield
        finally:
            self._loaded -= added


def _assign(tensor: paddle.Tensor, values: np.ndarray) -> None:
    """Gives a tensor these values.

    A small array is copied, which aligns it as Paddle's own tensors are. A large array is shared, since its copy would
    raise the peak memory.
    """
    if values.nbytes < _SHARED_BYTES:
        fill(tensor, values)
    else:
        share_memory(tensor, to_tensor(values))


def _read_live_tensor(tensor: paddle.Tensor) -> np.ndarray:
    values = tensor.numpy()
    return values.view(BFLOAT16) if tensor.dtype == paddle.bfloat16 else values


def _to_row_major(transposed: np.ndarray) -> np.ndarray:
    """Returns a transposed matrix as contiguous float32.

    It copies in padded strips, since NumPy's own copy misses the cache on every value of a wide matrix.
    """
    rows, columns = transposed.shape
    result = np.empty((rows, columns), np.float32)
    buffer = np.empty((_STRIP_COLUMNS, rows + _STRIP_PADDING), np.float32)
    for start in range(0, columns, _STRIP_COLUMNS):
        strip = transposed.T[start : start + _STRIP_COLUMNS]
        buffer[: len(strip), :rows] = strip
        result[:, start : start + _STRIP_COLUMNS] = buffer[: len(strip), :rows].T
    return result


def already_quantized_error(evidence: str) -> QuantizationError:
    return QuantizationError(f"The model is already quantized: {evidence}. Start from its float original.")


def require_plain_float_tensors(names: Iterable[str]) -> None:
    """Refuses a checkpoint whose tensors' names show it to be quantized, or to hold a LoRA adapter."""
    for name in names:
        if _QUANTIZED_NAME.search(name):
            raise already_quantized_error(f"it holds {name}")
        if _LORA_NAME.search(name):
            raise QuantizationError(f"The model holds the LoRA tensor {name}. {MERGE_FIRST}")
