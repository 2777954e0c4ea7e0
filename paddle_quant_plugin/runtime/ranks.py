"""Collective operations between the processes (ranks) of one `paddle.distributed` job.

In a single process, every operation is the identity.
"""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

import numpy as np
import paddle
import paddle.distributed as dist

from ..errors import UnfinishedError
from .devices import default_device

T = TypeVar("T")
_ARRIVALS = "paddle-quant/arrivals"  # the store's counter of all arrivals at barriers so far
_MAX_PAUSE = 0.05  # seconds
_CAUSE_LENGTH = 160  # how many characters are quoted from the end of gloo's long messages


@dataclass(frozen=True)
class Work(Generic[T]):
    """A piece of work that any rank can do. `cost` may have any unit, and only balances the load between ranks."""

    cost: float
    run: Callable[[], T]


@dataclass(frozen=True)
class Ranks:
    """A process's place in a distributed job. Every rank must call the same methods in the same order.

    Attributes:
        rank: This process's index, from 0.
        size: How many processes there are.
    """

    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls) -> "Ranks":
        """Connects to the other processes that the launcher has started, if there are any."""
        if dist.get_world_size() == 1:
            return cls()
        os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
        dist.init_parallel_env()
        return cls(dist.get_rank(), dist.get_world_size())

    def _wait_for_all(self) -> None:
        """Waits for all ranks, at a barrier built on Paddle's TCP store.

        Paddle's gloo times out after 30 seconds, and quantizing one layer can take longer.
        """
        store = paddle.base.core.create_or_get_global_tcp_store()
        arrivals = store.add(_ARRIVALS, 1)
        everyone = math.ceil(arrivals / self.size) * self.size
        timeout = dist.ParallelEnv().pg_timeout / 1000
        start = time.monotonic()
        while store.add(_ARRIVALS, 0) < everyone:
            waited = time.monotonic() - start
            if waited > timeout:
                raise TimeoutError(f"no answer in {timeout:g} seconds, which PADDLE_PG_TIMEOUT can raise")
            time.sleep(min(waited / 10, _MAX_PAUSE))

    @contextlib.contextmanager
    def _collective(self) -> Iterator[None]:
        """Waits for all ranks before a collective operation, and explains its failure."""
        try:
            self._wait_for_all()
            with default_device("cpu"):  # gloo takes only CPU tensors
                yield
        except Exception as error:  # gloo's errors arrive under several types
            cause = " ".join(str(error).split())[-_CAUSE_LENGTH:]
            raise UnfinishedError(
                f"Rank {self.rank} lost another rank ({cause}). See that rank's log, then run the job again to resume."
            ) from None

    def _reduce(self, array: np.ndarray, operation: object) -> np.ndarray:
        if self.size == 1:
            return array
        with self._collective():
            tensor = paddle.to_tensor(array)
            dist.all_reduce(tensor, operation)
        return tensor.numpy()

    def broadcast(self, value: T, sender: int = 0) -> T:
        """Gives every rank the `value` of the rank `sender`."""
        values = [value]
        if self.size > 1:
            with self._collective():
                dist.broadcast_object_list(values, sender)
        return value if self.rank == sender else values[0]

    def sum(self, array: np.ndarray) -> np.ndarray:
        return self._reduce(array, dist.ReduceOp.SUM)

    def max(self, array: np.ndarray) -> np.ndarray:
        return self._reduce(array, dist.ReduceOp.MAX)

    def share(self, jobs: Sequence[Work[T]]) -> list[T]:
        """Runs each job on one rank, and gives every rank all the results."""
        owners = self._assign_ranks([job.cost for job in jobs])
        own_results = {index: job.run() for index, job in enumerate(jobs) if owners[index] == self.rank}
        # Only the rank that ran a job sends its value, so no None is ever returned in place of a value.
        return [cast(T, self.broadcast(own_results.get(index), owner)) for index, owner in enumerate(owners)]

    def _assign_ranks(self, costs: Sequence[float]) -> list[int]:
        """Returns the rank for each job. From the costliest down, each job goes to the least loaded rank."""
        owners = [0] * len(costs)
        loads = [0.0] * self.size
        for index in sorted(range(len(costs)), key=lambda index: costs[index], reverse=True):
            owner = loads.index(min(loads))
            owners[index] = owner
            loads[owner] += costs[index]
        return owners

    def require_same(self, identity: str) -> None:
        """Refuses to go on if `identity`, which stands for the model, recipe and data, differs from that of rank 0.

        Statistics that are summed over different models or data would mean nothing.
        """
        if identity != self.broadcast(identity):
            raise UnfinishedError(
                f"Rank {self.rank} has another model, recipe or data than rank 0. Give every machine the same."
            )
