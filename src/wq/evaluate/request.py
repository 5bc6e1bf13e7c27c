"""What `wq eval` is asked to measure."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    artifacts: Sequence[str]
    baseline: str | None
    adapter: str | None
    texts: Sequence[str]
    windows: int | None
    seq_len: int | None
    tasks: Sequence[str]
    harness: Sequence[str]
    limit: int | None
    generate: bool
    prompts: Sequence[str]
    temperatures: Sequence[float]
    seeds: int
    new_tokens: int
    speed: bool
    batch_sizes: Sequence[int]
    repeats: int
    llama_cpp: str | None
    trust_remote_code: bool
    device: str | None
    threads: int | None
