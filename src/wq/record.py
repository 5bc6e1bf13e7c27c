"""`wq.json`: where an artifact came from, and how it measured."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from wq.hashing import hash_file

FORMAT_VERSION = 1
RECORD_NAME = "wq.json"
LIBRARIES = ("torch", "transformers", "numba", "safetensors", "gptqmodel", "compressed-tensors")

Record = dict[str, Any]


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in LIBRARIES}


def read_record(artifact: Path) -> Record | None:
    """None if wq did not make the artifact."""
    try:
        record = json.loads((artifact / RECORD_NAME).read_bytes())
    except (OSError, ValueError):
        return None
    return record if isinstance(record, dict) and "inputs_sha256" in record else None


def write_record(artifact: Path, record: Record) -> Record:
    files = sorted(file for file in artifact.rglob("*") if file.is_file())
    hashes = {file.relative_to(artifact).as_posix(): hash_file(file) for file in files}
    record = {"format_version": FORMAT_VERSION, **record, "files": hashes}
    (artifact / RECORD_NAME).write_text(json.dumps(record, indent=2, allow_nan=False) + "\n")
    return record


def changed_file(artifact: Path, record: Record) -> str | None:
    """The first file that is no longer as it was written."""
    for name, digest in record["files"].items():
        if not (artifact / name).is_file() or hash_file(artifact / name) != digest:
            return name
    return None
