"""What an ARTIFACT argument names: a checkpoint or a GGUF file, here or on the Hub."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

lazy from huggingface_hub import HfFileSystem

from wq.errors import Refused
from wq.record import RECORD_NAME, Record
from wq.source.repository import Repository, hub_messages, open_repository

HUB_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class Artifact:
    name: str  # as it was given
    repository: Repository
    gguf: str | None = None  # the file within it

    @property
    def record(self) -> Record:
        """Empty if another tool made it."""
        name = f"{self.gguf}.{RECORD_NAME}" if self.gguf else RECORD_NAME
        return self.repository.read_json(name) if name in self.repository.files else {}

    @contextmanager
    def open(self, name: str) -> Iterator[tuple[BinaryIO, int]]:
        """A file and its size. Of one on the Hub, only what is read is downloaded."""
        path = self.repository.folder / name
        if path.exists():
            with path.open("rb") as file:
                yield file, path.stat().st_size
            return
        location = f"{self.repository.name}@{self.repository.commit}/{name}"
        with hub_messages(self.name), HfFileSystem().open(location, "rb", block_size=HUB_BLOCK_BYTES) as remote:
            yield remote, remote.size

    def safetensors_header(self, name: str) -> tuple[dict[str, dict], int]:
        """The table of tensors, and the file's size."""
        with self.open(name) as (file, size):
            length = int.from_bytes(file.read(8), "little")
            try:
                table = json.loads(file.read(length)) if length < size else {}
                table.pop("__metadata__", None)
                end = 8 + length + max(entry["data_offsets"][1] for entry in table.values())
            except (ValueError, KeyError, TypeError) as error:
                raise Refused(f"{self.name}: {name} is damaged or cut short") from error
        if end != size:
            raise Refused(f"{self.name}: {name} is cut short: it has {size:,} of {end:,} bytes")
        return table, size


def stored_size(entry: dict) -> int:
    """Of an entry in a safetensors header."""
    return entry["data_offsets"][1] - entry["data_offsets"][0]


def locate(name: str) -> Artifact:
    path = Path(name).expanduser()
    if path.is_file():
        return Artifact(name, open_repository(str(path.absolute().parent)), path.name)
    if name.lower().endswith(".gguf") and ":" not in name:
        raise Refused(f"{name}: no such file")
    repo, _, kind = name.partition(":")
    if path.exists() or not kind:
        return Artifact(name, open_repository(name))
    repository = open_repository(repo)
    files = [file for file in repository.files if file.lower().endswith(".gguf") and "mmproj" not in file]
    found = [file for file in files if file == kind or re.search(rf"(^|[-.]){re.escape(kind)}\.gguf$", file, re.I)]
    if len(found) != 1:
        raise Refused(
            f"{repo} has {len(found) or 'no'} single GGUF files of type {kind}; it has {', '.join(files) or 'none'}"
        )
    return Artifact(name, repository, found[0])
