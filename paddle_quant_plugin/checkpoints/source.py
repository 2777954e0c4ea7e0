"""The float model to quantize: its structure, and its weights on demand."""

import contextlib
import copy
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle
import xxhash

from ..errors import QuantizationError
from ..marks import MERGE_FIRST, is_marked
from ..nn.tensors import fill, release
from .names import aliases, is_hugging_face, match
from .stored import BFLOAT16, Stored
from .weights import Weights, open_weights

if TYPE_CHECKING:
    from .locate import ModelFiles

_QUANTIZED_NAME = re.compile(r"(^|\.)(qweight|quant_weight|weight_packed)$|@scales$")
_BLOCK_PARAMETER = re.compile(r"\.\d+\..*\.(weight|bias)$")
_GPT2_MASK = re.compile(r"\.attn\.bias$")


@dataclass
class Source:
    """`model` is a skeleton, unless the source is a live layer."""

    model: paddle.nn.Layer
    tensors: dict[str, Stored]
    files: "ModelFiles | None" = None

    def read(self, name: str) -> np.ndarray:
        try:
            values = self.tensors[name].read()
        except Exception as error:  # from any of the three file formats
            raise QuantizationError(
                f"Cannot read the tensor {name}: {error}. Download or copy the model again."
            ) from None
        if values.dtype.kind != "f" and values.dtype != BFLOAT16:
            if name.endswith(".weight"):
                raise _already_quantized(f"{name} holds {values.dtype} values")
            return values
        with np.errstate(over="ignore"):
            if values.ndim == 2 and not values.flags.c_contiguous:
                return _reordered(values)
            return np.array(values, np.float32, order="C", copy=not values.flags.writeable)

    def fingerprint(self) -> str:
        """Reads every tensor once, which also finds a bad one before the long work starts."""
        digest = xxhash.xxh3_128()
        for names in aliases(self.model):
            if names[0] in self.tensors:
                values = self.read(names[0])
                if values.size and not np.isfinite([values.min(), values.max()]).all():
                    raise QuantizationError(
                        f"The tensor {names[0]} holds NaN or infinity. Use a checkpoint from before it diverged."
                    )
                digest.update(names[0].encode())
                digest.update(np.ascontiguousarray(values).data)
        return digest.hexdigest()

    @contextlib.contextmanager
    def loaded(self, names: Iterable[str]) -> Iterator[None]:
        """Gives these parameters of a skeleton their float values for a while."""
        state = self.model.state_dict()
        tensors = {id(state[name]): (name, state[name]) for name in names if self.files and name in self.tensors}
        try:
            for name, tensor in tensors.values():
                fill(tensor, self.read(name))
            yield
        finally:
            for _, tensor in tensors.values():
                release(tensor)


def _reordered(transposed: np.ndarray, strip: int = 128) -> np.ndarray:
    """In padded strips: NumPy's own copy of a transposed matrix misses the cache on every value of a wide one."""
    rows = len(transposed)
    result, buffer = np.empty(transposed.shape, np.float32), np.empty((strip, rows + 16), np.float32)
    for start in range(0, transposed.shape[1], strip):
        part = transposed.T[start : start + strip]
        buffer[: len(part), :rows] = part
        result[:, start : start + strip] = buffer[: len(part), :rows].T
    return result


def _already_quantized(evidence: str) -> QuantizationError:
    return QuantizationError(f"The model is already quantized: {evidence}. Start from its float original.")


def _refuse_unfit(names: Collection[str]) -> None:
    if name := next(filter(_QUANTIZED_NAME.search, names), None):
        raise _already_quantized(f"it holds {name}")
    if name := next((each for each in names if re.search(r"(^|\.)lora_[AB]", each)), None):
        raise QuantizationError(f"The model holds the LoRA tensor {name}. {MERGE_FIRST}")


def _refuse_quantized(files: "ModelFiles") -> None:
    settings = files.config.get("quantization_config")
    if files.manifest or is_marked(settings):
        raise _already_quantized(f"{files.name} is an output of paddle-quant-plugin")
    if isinstance(settings, dict):
        for key in ("quant_method", "weight_quantize_algo", "quant_type"):
            if settings.get(key):
                raise _already_quantized(f"its config names {settings[key]}")


def open_source(files: "ModelFiles", owner: Any = None, *args: Any, **overrides: Any) -> Source:
    from .skeleton import build_skeleton, model_class

    _refuse_quantized(files)
    weights = open_weights(files.weights)
    _refuse_unfit(weights.tensors)
    model = build_skeleton(
        owner or model_class(files.config, files.built_in), files.config, weights.tensors, *args, **overrides
    )
    return Source(model, matched_tensors(model, weights, files), files)


def matched_tensors(model: paddle.nn.Layer, weights: Weights, files: "ModelFiles") -> dict[str, Stored]:
    kind = type(model).__name__
    tensors, unused = match(model, weights, is_hugging_face(weights, files.config, model.base_model_prefix))
    for name, tensor in model.state_dict().items():
        shape = tuple(tensor.shape)
        if name in tensors:
            if tensors[name].shape != shape:
                raise QuantizationError(
                    f"{name} has shape {list(tensors[name].shape)} in {files.name}, and {list(shape)} by the "
                    "config. Use the config that belongs to these weights."
                )
        elif is_unused_pooler(model, name):
            tensors[name] = Stored(shape, partial(np.zeros, shape, np.float32))
        elif isinstance(tensor, paddle.base.framework.EagerParamBase):
            raise QuantizationError(
                f"{files.name} has no tensor for {name}, which a {kind} needs. "
                "Check that its shards are complete and that the class is the one that saved it."
            )
    # PaddleNLP gives a merged LoRA layer a bias of zeros.
    unused = [name for name in unused if not name.endswith("_proj.bias") or weights.tensors[name].read().any()]
    if stray := next((name for name in unused if _BLOCK_PARAMETER.search(name) and not _GPT2_MASK.search(name)), None):
        raise QuantizationError(
            f"{files.name} holds {stray}, for which PaddleNLP's {kind} has no place, so it would run wrong. "
            "Check the config, and merge any adapter first."
        )
    return tensors


def is_unused_pooler(model: paddle.nn.Layer, name: str) -> bool:
    """PaddleNLP gives every BERT a pooler, and Hugging Face only those that read it."""
    return "pooler." in name and not type(model).__name__.endswith(("SequenceClassification", "MultipleChoice"))


def float32_model(layer: paddle.nn.Layer, inplace: bool) -> paddle.nn.Layer:
    """A caller's layer or its copy, fit to be a live source."""
    if not isinstance(layer, paddle.nn.Layer):
        raise QuantizationError(
            f"Expected a paddle.nn.Layer, not a {type(layer).__name__}. "
            "For a folder, use from_pretrained(path, quantize=...)."
        )
    if any("_quantizing" in vars(each) for each in layer.sublayers(include_self=True)):
        raise QuantizationError("The model is already being calibrated or trained. Finish that with convert(model).")
    _refuse_unfit(layer.state_dict())
    model = layer if inplace else copy.deepcopy(layer)
    for original, copied in zip(layer.parameters(), model.parameters(), strict=True):
        copied.name = original.name  # an optimizer's checkpoint knows parameters by these
    for tensor in model.parameters() + model.buffers():
        if tensor.dtype in (paddle.float16, paddle.bfloat16, paddle.float64):
            fill(tensor, tensor.astype("float32").numpy())
    return model


def live_source(layer: paddle.nn.Layer) -> Source:
    def read(tensor: paddle.Tensor) -> np.ndarray:
        return tensor.numpy().view(BFLOAT16) if tensor.dtype == paddle.bfloat16 else tensor.numpy()

    state = layer.state_dict()
    return Source(layer, {name: Stored(tuple(tensor.shape), partial(read, tensor)) for name, tensor in state.items()})
