"""What the pipeline needs from a command: a plan that can make its artifacts, and check them."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from torch import Tensor

from wq.calibration.windows import Windows
from wq.errors import GateFailed
from wq.evaluate.check import require_within
from wq.forecast import Work
from wq.recipe import Section
from wq.record import Record
from wq.source.model import Model


class Job(ABC):
    """Creating one resolves the source and plans the work, so it refuses bad input."""

    outputs: list[Path]
    settings: Section
    # A GGUF as the source has none of these.
    model: Model | None
    windows: Tensor | None
    work: Work | None

    @abstractmethod
    def input_paths(self) -> list[Path]:
        """What no output may replace."""

    @abstractmethod
    def inputs(self, output: Path) -> Any:
        """All that decides an output's bytes, as JSON."""

    @abstractmethod
    def disk_needed(self) -> tuple[int, int]:
        """Beside the output and in the work folder, at the worst moment, roughly."""

    @abstractmethod
    def preview(self, work: Path) -> dict[Path, dict[str, Any]]:
        """What each output would be, from headers alone."""

    @abstractmethod
    def make(self, staged: dict[Path, Path], work: Path) -> dict[Path, Record]:
        """Writes each output at its staged path, and verifies it there."""

    def gate(self, record: Record) -> None:
        """Holds a new or a kept output to this run's demands."""
        require_within(record["check"]["kl"], self.settings.max_kl)

    def require_size(self, size: int, target: int) -> None:
        if size > target:
            raise GateFailed(f"the artifact has {size:,} bytes, which is over --target-size")

    def companions(self, output: Path) -> dict[Path, str]:
        """Text files that go beside an output."""
        return {}


def resolved_recipe(
    model: Model, calibration: Windows | None, command: str, settings: dict[str, Any]
) -> dict[str, Any]:
    """A recipe that makes the same artifact. Local inputs appear by name only."""
    return {
        "version": 1,
        "model": model.name,
        "revision": model.repository.commit,
        "adapter": model.adapter and model.adapter.name,
        "calibration": calibration.recipe() if calibration else {"data": "none"},
        command: settings,
    }
