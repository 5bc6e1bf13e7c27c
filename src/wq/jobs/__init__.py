"""What the pipeline needs from a command: a plan that can make its artifacts, and check them."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from wq.evaluate.check import require_within
from wq.record import Record


class Job(ABC):
    """Creating one resolves the source and plans the work, so it refuses bad input."""

    outputs: list[Path]
    max_kl: float | None

    @abstractmethod
    def input_paths(self) -> list[Path]:
        """What no output may replace."""

    @abstractmethod
    def inputs(self, output: Path) -> Any:
        """All that decides an output's bytes, as JSON."""

    @abstractmethod
    def disk_needed(self) -> int:
        """At the worst moment, roughly."""

    @abstractmethod
    def make(self, staged: dict[Path, Path], work: Path) -> dict[Path, Record]:
        """Writes each output at its staged path, and verifies it there."""

    def gate(self, record: Record) -> None:
        """Holds a new or a kept output to this run's demands."""
        require_within(record["check"]["kl"], self.max_kl)

    def companions(self, output: Path) -> dict[Path, str]:
        """Text files that go beside an output."""
        return {}
