"""Batches on several threads at once. A narrow model's products are too small to share well among a CPU's cores."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor

from wq.machine import Arithmetic
from wq.ranks import Ranks

MOST_WORKERS = 4  # more would wait for Python's lock
NARROW_BELOW = 2**25  # entries in a block's H matrices, of which each worker has its own


class _Place(threading.local):
    number = 0


_place = _Place()


class Crew:
    def __init__(self, arithmetic: Arithmetic, entries: float) -> None:
        """`entries` is how many a block's H matrices have."""
        self._arithmetic, threads = arithmetic, torch.get_num_threads()
        size = max(size for size in range(1, MOST_WORKERS + 1) if threads % size == 0)
        shared = arithmetic.device.type == "cpu" and entries < NARROW_BELOW and size > 1
        self._workers = [_worker(number, threads // size) for number in range(size)] if shared else []

    def each[T](self, work: Callable[[T], object], items: Sequence[T]) -> None:
        """An item's position decides its thread, so sums come out the same each time, and greenlets stay at home."""

        def run(item: T) -> None:
            with torch.no_grad(), self._arithmetic.autocast():
                work(item)

        if not self._workers:
            for item in items:
                run(item)
            return
        futures = [
            self._workers[position % len(self._workers)].submit(run, item) for position, item in enumerate(items)
        ]
        try:
            for future in futures:
                future.result()
        finally:
            for future in [future for future in futures if not future.cancel()]:
                future.exception()


class Sum:
    """A tensor that a crew's workers, and then all ranks, add up."""

    def __init__(self, *shape: int, device: torch.device | None = None, dtype: torch.dtype = torch.float32) -> None:
        self._parts = {0: torch.zeros(shape, device=device, dtype=dtype)}

    @property
    def own(self) -> Tensor:
        """This thread's part."""
        if _place.number not in self._parts:
            self._parts[_place.number] = torch.zeros_like(self._parts[0])
        return self._parts[_place.number]

    @property
    def total(self) -> Tensor:
        for number in sorted(self._parts)[1:]:
            self._parts[0] += self._parts.pop(number)
        return self._parts[0]

    def add_up(self, ranks: Ranks) -> None:
        ranks.add_up(self.total)


@cache
def _worker(number: int, threads: int) -> ThreadPoolExecutor:
    def start() -> None:
        _place.number = number
        torch.get_num_threads()  # or torch's first operation here would reset the count
        torch.set_num_threads(threads)

    return ThreadPoolExecutor(1, initializer=start)
