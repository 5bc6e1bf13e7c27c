"""What a run has finished, so that the same command can go on from there."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import Tensor

from wq.hashing import checksum_file
from wq.ranks import Ranks
from wq.shards import save_tensors
from wq.source.tensors import TensorFiles


class Journal:
    """Checksums stand in for syncing to disk: what a crash of the machine has damaged is not resumed."""

    def __init__(self, folder: Path, key: str, ranks: Ranks) -> None:
        """`key` stands for all that decides the results."""
        self.folder, self._key, self._ranks = folder, key, ranks
        agreed = set.intersection(*map(set, ranks.exchange(self._resumable())))
        self.steps = max(agreed, default=0)  # that every rank has finished
        if not self.steps:
            shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)

    def commit(self, results: Mapping[str, Tensor], state: Iterable[Path] = ()) -> None:
        """`state` is what the next step starts from, and must leave alone."""
        save_tensors(results, path := self._results(self.steps))
        entry = {"key": self._key, "state": self._checksums(state), "results": self._checksums([path])}
        self._entry(self.steps).write_text(json.dumps(entry))
        self.steps += 1
        self._ranks.exchange()  # or a rank that is ahead could overwrite the state that another must resume from

    def results(self, step: int) -> TensorFiles:
        return TensorFiles([self._results(step)])

    def _resumable(self) -> list[int]:
        """The numbers of finished steps that this rank could go on from."""
        states: list[dict[str, str]] = []
        try:
            while (entry := json.loads(self._entry(len(states)).read_bytes()))["key"] == self._key:
                if not self._is_intact(entry["results"]):
                    break
                states.append(entry["state"])
        except OSError, ValueError:
            pass
        return [steps for steps, state in list(enumerate(states, 1))[-2:] if self._is_intact(state)]

    def _checksums(self, paths: Iterable[Path]) -> dict[str, str]:
        return {str(path.relative_to(self.folder)): checksum_file(path) for path in paths}

    def _is_intact(self, state: Mapping[str, str]) -> bool:
        files = {self.folder / name: checksum for name, checksum in state.items()}
        return all(path.is_file() and checksum_file(path) == checksum for path, checksum in files.items())

    def _entry(self, step: int) -> Path:
        return self.folder / f"{step}.json"

    def _results(self, step: int) -> Path:
        return self.folder / f"{step}.safetensors"
