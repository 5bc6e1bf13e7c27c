"""Hashes that identify inputs and outputs without naming where they lie."""

import hashlib
import json
from pathlib import Path
from typing import Any

import xxhash


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def checksum_file(path: Path) -> str:
    """Against accidents only, and ten times as fast."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
