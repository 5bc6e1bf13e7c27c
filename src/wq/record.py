"""`wq.json`: where an artifact came from, and how it measured."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from wq import progress
from wq.hashing import hash_file

FORMAT_VERSION = 1
RECORD_NAME = "wq.json"
LIBRARIES = ("torch", "transformers", "numba", "safetensors", "gptqmodel", "compressed-tensors", "torchao")

Record = dict[str, Any]


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in LIBRARIES}


def record_path(artifact: Path) -> Path:
    return artifact / RECORD_NAME if artifact.is_dir() else artifact.with_name(f"{artifact.name}.{RECORD_NAME}")


def read_record(artifact: Path) -> Record | None:
    """None if wq did not make the artifact."""
    try:
        record = json.loads(record_path(artifact).read_bytes())
    except OSError, ValueError:
        return None
    return record if isinstance(record, dict) and "inputs_sha256" in record else None


def write_record(artifact: Path, record: Record) -> Record:
    path = record_path(artifact)
    files = sorted(filter(Path.is_file, [artifact, *artifact.rglob("*")]))
    hashes = {
        file.relative_to(path.parent).as_posix(): hash_file(file)
        for file in progress.track(files, "Hashing the output")
    }
    record = {"format_version": FORMAT_VERSION, **record, "files": hashes}
    path.write_text(json.dumps(record, indent=2, allow_nan=False) + "\n")
    return record


def changed_file(artifact: Path, record: Record) -> str | None:
    """The first file that is no longer as it was written."""
    for name, digest in record["files"].items():
        file = artifact / name if artifact.is_dir() else artifact
        if not file.is_file() or hash_file(file) != digest:
            return name
    return None
