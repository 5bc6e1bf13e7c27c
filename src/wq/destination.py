"""Where an artifact goes. All work happens beside it, so that an output that exists is whole."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from wq.errors import Refused
from wq.scratch import scratch_folder


class Destination:
    def __init__(self, path: Path, force: bool, inputs: Iterable[Path]) -> None:
        self.path = path.expanduser().resolve()
        self.shown = path
        self.force = force
        for protected in (Path.cwd(), *(one.resolve() for one in inputs)):
            if protected.is_relative_to(self.path):
                what = "the current folder" if protected == Path.cwd() else f"an input, {protected.name}"
                raise Refused(f"the output {path} is or holds {what}; choose another with -o")
        if self.path.is_mount():
            raise Refused(f"the output {path} is a mount point, which cannot be replaced; use -o {path}/NAME")
        parent = next(folder for folder in self.path.parents if folder.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise Refused(f"cannot write {path}: {parent} is not a writable folder")
        if force and self.is_occupied() and self.path.is_dir() and not _is_model_folder(self.path):
            raise Refused(f"{path} is not a model folder, so --force will not replace it; choose another with -o")

    def is_occupied(self) -> bool:
        return any(self.path.iterdir()) if self.path.is_dir() else self.path.exists()

    def refusal(self, reason: str) -> Refused:
        return Refused(f"{self.shown} exists and {reason}; choose another with -o, or replace it with --force")

    def partial(self, owner: str = "") -> Path:
        return self.path.with_name(f".{self.path.name}{owner}.partial")

    def staging(self) -> AbstractContextManager[Path]:
        """A folder on the output's file system."""
        return scratch_folder(self.partial(), self.shown)

    def commit(self, finished: Path, beside: Iterable[Path] = ()) -> None:
        """Moves a verified file or folder from the staging folder into place, after the files that go beside it."""
        for file in filter(Path.is_file, [finished, *finished.rglob("*")]):
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
        if self.is_occupied() and not self.force:
            raise self.refusal("was made by something else during this run")
        for file in beside:
            file.replace(self.path.with_name(file.name))
        replaced = finished.parent.with_name("replaced")
        try:
            if self.path.exists():
                self.path.rename(replaced)
            finished.rename(self.path)
        except BaseException:
            if replaced.exists() and not self.path.exists():
                replaced.rename(self.path)
            raise


def _is_model_folder(folder: Path) -> bool:
    """A config.json alone could be any project's."""
    has_weights = any(any(folder.glob(pattern)) for pattern in ("*.safetensors", "pytorch_model*.bin"))
    return (folder / "wq.json").is_file() or (has_weights and (folder / "config.json").is_file())
