"""The processes that `torchrun` starts. The first leads: it alone writes the artifact, and the others help it solve."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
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

    @classmethod
    def current(cls) -> "Ranks":
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else ALONE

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
                    dist.all_reduce(tensor)

    def join(self, part: Tensor, sizes: Sequence[int]) -> Tensor:
        """Every rank's rows, end to end."""
        wholes = [
            part.contiguous() if rank == self.number else part.new_empty(size, *part.shape[1:])
            for rank, size in enumerate(sizes)
        ]
        with _peers():
            for rank, rows in enumerate(wholes):
                if rows.numel():
                    dist.broadcast(rows, rank)
        return torch.cat(wholes)

    def exchange(self, message: Any = None) -> list[Any]:
        """What each rank said, as JSON. None goes on until all have spoken."""
        if self.count == 1:
            return [message]
        encoded = torch.tensor(list(json.dumps(message).encode()), dtype=torch.uint8)
        sizes = self.join(torch.tensor([len(encoded)]), [1] * self.count).tolist()
        return [json.loads(part.numpy().tobytes()) for part in self.join(encoded, sizes).split(sizes)]


ALONE = Ranks()


def local_gpu() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        yield ALONE
        return
    with _peers():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
    try:
        yield Ranks.current()
    finally:
        dist.destroy_process_group()


@contextmanager
def _peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise Failed(f"another rank has stopped; the same command resumes the job ({first_line(error)})") from error
