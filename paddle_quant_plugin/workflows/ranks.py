"""The processes of one `paddle.distributed` job. Alone, every operation is the identity."""

import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import paddle
import paddle.distributed as dist

from ..errors import UnfinishedError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls) -> "Ranks":
        if dist.get_world_size() == 1:
            return cls()
        os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
        dist.init_parallel_env()
        return cls(dist.get_rank(), dist.get_world_size())

    def _collective(self, operation: Callable, array: np.ndarray, *args: Any) -> np.ndarray:
        if self.size == 1:
            return array
        tensor = paddle.to_tensor(array)
        try:
            operation(tensor, *args)
        except Exception as error:  # gloo's errors arrive under several types
            cause = " ".join(str(error).split())[-160:]
            raise UnfinishedError(
                f"Rank {self.rank} lost another rank ({cause}). See that rank's log, then run the job again to resume."
            ) from None
        return tensor.numpy()

    def sum(self, array: np.ndarray) -> np.ndarray:
        return self._collective(dist.all_reduce, array, dist.ReduceOp.SUM)

    def max(self, array: np.ndarray) -> np.ndarray:
        return self._collective(dist.all_reduce, array, dist.ReduceOp.MAX)

    def broadcast(self, value: T, sender: int = 0) -> T:
        if self.size == 1:
            return value
        data = pickle.dumps(value) if self.rank == sender else b""
        (length,) = self._collective(dist.broadcast, np.array([len(data)]), sender)
        words = np.frombuffer(data.ljust(length + -length % 8, b"\0"), np.int64)
        received = self._collective(dist.broadcast, words.copy(), sender)
        return value if self.rank == sender else pickle.loads(received.tobytes())

    def share(self, jobs: list[tuple[float, Callable[[], T]]]) -> list[T]:
        """Runs each (cost, job) on one rank, and gives every rank all the results."""
        loads, owners = [0.0] * self.size, {}
        for index in sorted(range(len(jobs)), key=lambda index: -jobs[index][0]):
            owners[index] = loads.index(min(loads))
            loads[owners[index]] += jobs[index][0]
        results: list[Any] = [job() if owners[index] == self.rank else None for index, (_, job) in enumerate(jobs)]
        return [self.broadcast(result, owners[index]) for index, result in enumerate(results)]
