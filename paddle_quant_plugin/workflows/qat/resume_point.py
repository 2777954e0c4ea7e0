"""The checkpoint of the verb `qat`: the parameters by name, and the optimizer's state under `name:kind`."""

import contextlib
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import paddle
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from ...checkpoints.encoding import Tensors
from ...checkpoints.weight_files import save_atomically
from ...runtime.ranks import Ranks

_log = logging.getLogger(__name__)
_OPTIMIZER_KEY = re.compile(r"(?P<name>.+)_(?P<kind>moment\d|beta\d_pow_acc)_0")


class _Saved(NamedTuple):
    step: int
    tensors: Tensors


class ResumePoint:
    """`step` is that of the latest checkpoint. Only the first rank has a `path`."""

    def __init__(
        self,
        path: Path | None,
        identity: str,
        parameters: Mapping[str, paddle.Tensor],
        optimizer: paddle.optimizer.Optimizer,
    ) -> None:
        self.step: int | None = None
        self._path = path
        self._identity = identity
        self._parameters = parameters
        self._optimizer = optimizer

    def save(self, step: int) -> None:
        self.step = step
        if self._path is None:
            return
        tensors = {name: parameter.numpy() for name, parameter in self._parameters.items()}
        for key, tensor in self._optimizer.state_dict().items():
            tensors[_OPTIMIZER_KEY.sub(r"\g<name>:\g<kind>", key)] = tensor.numpy()
        self._path.parent.mkdir(exist_ok=True)
        save_atomically(tensors, self._path, {"identity": self._identity, "step": str(step)})

    def restore(self, ranks: Ranks) -> int:
        """Returns the step to go on from."""
        saved = ranks.broadcast(self._read())
        if saved is None:
            return 0
        optimizer_state = {}
        for key, values in saved.tensors.items():
            name, _, kind = key.partition(":")
            if kind:
                optimizer_state[f"{name}_{kind}_0"] = paddle.to_tensor(values)
            else:
                self._parameters[name].set_value(values)
        if optimizer_state:
            self._optimizer.set_state_dict(optimizer_state)
            _log.warning("Resumed from step %d of an interrupted run.", saved.step)
        self.step = saved.step
        return saved.step

    def _read(self) -> _Saved | None:
        if self._path is None:
            return None
        with contextlib.suppress(OSError, SafetensorError), safe_open(self._path, "np") as file:
            if file.metadata()["identity"] == self._identity:
                return _Saved(int(file.metadata()["step"]), load_file(self._path))
        return None
