"""Time and memory, each model in a fresh process of its own runtime."""

import json
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from wq import children
from wq.evaluate.subjects import Subject
from wq.evaluate.timing import spread
from wq.llama.programs import LlamaCpp
from wq.source.model import Model

SCRIPT = Path(__file__).parent / "scripts" / "time_checkpoint.py"
PROMPT_TOKENS, NEW_TOKENS = 128, 16


@dataclass(frozen=True)
class Workload:
    batch_sizes: Sequence[int]
    repeats: int
    prompt_tokens: int
    new_tokens: int = NEW_TOKENS

    @classmethod
    def fitting(cls, model: Model, batch_sizes: Sequence[int], repeats: int) -> Workload:
        return cls(sorted(set(batch_sizes)), repeats, min(PROMPT_TOKENS, (model.context_length or 2**20) // 2))


def time_checkpoint(subject: Subject, baseline: Model, workload: Workload, device: torch.device) -> dict[str, Any]:
    request = {
        "folder": str(subject.path),
        "loader": baseline.architecture.loader(subject.format),
        "device": str(device),
        "threads": torch.get_num_threads(),
        "trust_remote_code": baseline.trust_remote_code,
        **vars(workload),
    }
    command = [sys.executable, SCRIPT, json.dumps(request)]
    finished = children.run("timing", command, f"Timing {subject.name}", environment={"GPTQMODEL_CPU_WORKERS": "2"})
    found = re.search(r"RESULT (\{.*\})", finished.log)
    if not found:
        raise finished.failure("printed no result")
    measured = json.loads(found[1])
    return measured | {"speed": _speeds(measured["runs"], workload), "runs": workload.repeats}


def time_gguf(subject: Subject, llama: LlamaCpp, workload: Workload) -> dict[str, Any]:
    def bench(prompt: int, new: int, batches: Sequence[int], description: str | None = None) -> children.Finished:
        arguments = ["-m", subject.path, "-t", llama.threads, "-c", max(batches) * (prompt + new + 256)]
        arguments += ["-npp", prompt, "-ntg", new, "-npl", ",".join(map(str, batches)), "--output-format", "jsonl"]
        return llama.run(
            "batched-bench", arguments, description, last_words=rf'(?s)(?:"speed_tg".*?){{{len(batches)}}}'
        )

    start = time.perf_counter()
    loaded = bench(1, 1, [1])
    load_seconds = time.perf_counter() - start
    prefill = bench(workload.prompt_tokens, 1, workload.batch_sizes[-1:])
    batches = [size for size in workload.batch_sizes for _ in range(1 + workload.repeats)]
    decode = bench(workload.prompt_tokens, workload.new_tokens, batches, f"Timing {subject.name}")
    rows = [json.loads(row) for row in re.findall(r'\{"n_kv_max".*\}', decode.log)]
    if len(rows) != len(batches):
        raise decode.failure("did not time every batch")
    runs = [(row["pl"], row["t_pp"], row["t_tg"]) for index, row in enumerate(rows) if index % (1 + workload.repeats)]
    return {
        "runtime": f"llama.cpp {llama.version}",
        "kernel": "ggml",
        "expands_weights": False,
        "load_seconds": load_seconds,
        "memory_bytes": {"load": loaded.peak_bytes, "prefill": prefill.peak_bytes, "decode": decode.peak_bytes},
        "speed": _speeds(runs, workload),
        "runs": workload.repeats,
    }


def _speeds(runs: Sequence[Sequence[float]], workload: Workload) -> list[dict[str, Any]]:
    """Each run is its batch size, the seconds to the first token, and the seconds for the new tokens after it."""
    return [
        {
            "batch_size": size,
            "first_token_seconds": spread([run[1] for run in runs if run[0] == size]),
            "tokens_per_second": spread([size * workload.new_tokens / run[2] for run in runs if run[0] == size]),
        }
        for size in workload.batch_sizes
    ]
