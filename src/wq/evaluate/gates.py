"""Limits that a pipeline sets on an evaluation. A figure that is NaN or missing never passes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from wq.errors import Refused


@dataclass(frozen=True)
class Gates:
    max_kl: float | None = None
    max_ppl_increase: float | None = None  # a share of the baseline's
    min_accuracy: float | None = None
    max_size: int | None = None
    min_tokens_per_second: float | None = None

    def require_measurable(self, has_artifacts: bool, has_tasks: bool, has_speed: bool) -> None:
        if not has_artifacts and {self.max_kl, self.max_ppl_increase, self.min_accuracy, self.max_size} != {None}:
            raise Refused("a server can only be held to --min-tokens-per-second; the other gates need an ARTIFACT")
        if self.min_accuracy is not None and not has_tasks:
            raise Refused("--min-accuracy needs --task or --harness")
        if self.min_tokens_per_second is not None and not has_speed:
            raise Refused("--min-tokens-per-second cannot go with --no-speed")

    def misses(self, result: dict[str, Any]) -> list[str]:
        entries = [(entry["artifact"], entry) for entry in result["artifacts"] if "error" not in entry]
        if "speed" in result.get("endpoint", {}):
            entries.append((result["endpoint"]["url"], {"cost": result["endpoint"]}))
        return [
            f"{name}: {figure} is {value:.6g}"
            + ("" if limit is None else f", which misses --{flag.replace('_', '-')} {limit:g}")
            for name, entry in entries
            for flag, figure, value in _figures(entry)
            if not _passes(flag, value, limit := getattr(self, flag))
        ]


def _passes(flag: str, value: float, limit: float | None) -> bool:
    return math.isfinite(value) and (limit is None or (value <= limit if flag.startswith("max") else value >= limit))


def _figures(entry: dict[str, Any]) -> Iterator[tuple[str, str, float]]:
    for text, quality in entry.get("quality", {}).items():
        yield "max_kl", f"the KL on {text}", quality["kl"]
        yield "max_ppl_increase", f"the increase in perplexity on {text}", quality["ppl"] / quality["source_ppl"] - 1
    for task, figures in entry.get("tasks", {}).items():
        yield "min_accuracy", f"the accuracy on {task}", figures["accuracy"]
    if "bytes" in entry:
        yield "max_size", "the size in bytes", entry["bytes"]
    if "cost" in entry:
        yield "min_tokens_per_second", "tokens per second", entry["cost"]["speed"][0]["tokens_per_second"]["median"]
