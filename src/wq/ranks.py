"""The processes that `torchrun` starts. The first leads: it alone writes the artifact, and the others help it solve."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from wq.errors import Failed, first_line

PATIENCE = timedelta(hours=24)  # helpers wait while the leader converts and checks; a dead peer closes its socket


@dataclass(frozen=True)
class Ranks:
    number: int = 0
    count: int = 1
    groups: dict[str, Any] = field(default_factory=dict)  # by the type of a tensor's device

    @classmethod
    def current(cls) -> Ranks:
        return _joined.get()

    @property
    def leads(self) -> bool:
        return self.number == 0

    def share(self, items: Tensor) -> Tensor:
        return items[self.number :: self.count]

    def add_up(self, *tensors: Tensor) -> None:
        """In place."""
        if self.count > 1:
            with _peers():
                for tensor in tensors:
                    self.groups[tensor.device.type].allreduce([tensor]).wait()

    def join(self, part: Tensor, sizes: Sequence[int]) -> Tensor:
        """Every rank's rows, end to end."""
        wholes = [
            part.contiguous() if rank == self.number else part.new_empty(size, *part.shape[1:])
            for rank, size in enumerate(sizes)
        ]
        with _peers():
            for rank, rows in enumerate(wholes):
                if rows.numel():
                    self.groups[rows.device.type].broadcast(rows, rank).wait()
        return torch.cat(wholes)

    def exchange(self, message: Any = None) -> list[Any]:
        """What each rank said, as JSON. None goes on until all have spoken."""
        if self.count == 1:
            return [message]
        encoded = torch.tensor(list(json.dumps(message).encode()), dtype=torch.uint8)
        sizes = self.join(torch.tensor([len(encoded)]), [1] * self.count).tolist()
        return [json.loads(part.numpy().tobytes()) for part in self.join(encoded, sizes).split(sizes)]


ALONE = Ranks()
_joined = ContextVar("ranks", default=ALONE)


def local_gpu() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        yield ALONE
        return
    # Not torch's default group: the stock loaders would find it, and wait for ranks that never check anything.
    with _peers():
        store, number, count = next(dist.rendezvous("env://", timeout=PATIENCE))
        backends: dict[str, Any] = {"cpu": dist.ProcessGroupGloo} | (
            {"cuda": dist.ProcessGroupNCCL} if device.type == "cuda" else {}
        )
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        stores = {kind: dist.PrefixStore(f"wq/{attempt}/{kind}", store) for kind in backends}
        groups = {kind: backend(stores[kind], number, count, PATIENCE) for kind, backend in backends.items()}
    token = _joined.set(Ranks(number, count, groups))
    try:
        yield _joined.get()
    finally:
        _joined.reset(token)


@contextmanager
def _peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise Failed(f"another rank has stopped; the same command resumes the job ({first_line(error)})") from error
