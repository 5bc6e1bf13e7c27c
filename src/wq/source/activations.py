"""Activations wait in files between blocks. The page cache keeps them in memory for as long as they fit."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from wq.source.runner import Batch, Runner


class Stream:
    """Some windows' input to each of the last few blocks."""

    def __init__(self, batch: Batch, windows: Tensor, path: Path, kept: int) -> None:
        self.windows = windows  # their numbers
        self._batch, self._path, self._kept = replace(batch, hidden=batch.hidden.to("meta")), path, kept

    def twin(self, folder: Path) -> Stream:
        """For other values of the same shape, such as gradients."""
        return Stream(self._batch, self.windows, folder / self._path.name, 2)

    def file(self, index: int) -> Path:
        return self._path.with_suffix(f".{index % self._kept}")

    def read(self, index: int) -> Batch:
        hidden = torch.empty(self._batch.hidden.shape, dtype=self._batch.hidden.dtype)
        with self.file(index).open("rb") as file:
            if file.readinto(hidden.view(torch.uint8).numpy().data) != hidden.nbytes:
                raise OSError(f"{file.name} was cut short during this run")
        return replace(self._batch, hidden=hidden.to(self._batch.ids.device))

    def write(self, index: int, hidden: Tensor) -> None:
        path = self.file(index)
        with path.open("r+b" if path.exists() else "wb") as file:  # over the old pages, which are faster than new ones
            file.write(hidden.to("cpu", self._batch.hidden.dtype).contiguous().view(torch.uint8).numpy().data)

    def advance(self, runner: Runner, block: nn.Module, index: int) -> None:
        self.write(index + 1, runner.run(block, index, self.read(index)))


def open_streams(
    runner: Runner, batches: Sequence[tuple[Tensor, Tensor]], folder: Path, kept: int = 2, fresh: bool = True
) -> list[Stream]:
    """batches: window numbers, and their ids. Unless `fresh`, the files are those of an earlier run."""
    folder.mkdir(parents=True, exist_ok=True)
    streams = []
    for position, batch in enumerate(runner.embed(ids for _, ids in batches)):
        streams.append(Stream(batch, batches[position][0], folder / str(position), kept))
        if fresh:
            streams[-1].write(0, batch.hidden)
    return streams
