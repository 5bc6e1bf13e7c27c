"""An evaluation's result as tables of text, for the terminal and for the report."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rich.filesize import decimal


class Table(NamedTuple):
    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]


def models(result: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    baseline = [(f"{result['baseline']['name']} (baseline)", result["baseline"])] if "baseline" in result else []
    return baseline + [(entry["artifact"], entry) for entry in result["artifacts"]]


def tables(result: dict[str, Any]) -> list[Table]:
    return [table for table in _tables(result) if table.rows]


def _tables(result: dict[str, Any]) -> Iterator[Table]:
    named = models(result)
    sizes = [
        (name, one["format"], decimal(one["bytes"]), f"{one['bits_per_weight']:.2f}")
        for name, one in named
        if "bytes" in one
    ]
    yield Table("Size", ("model", "format", "on disk", "bits per weight"), sizes)

    for text in dict.fromkeys(text for _, one in named for text in one.get("quality", ())):
        scored = [(name, one["quality"][text]) for name, one in named if text in one.get("quality", ())]
        rows = [(named[0][0], "0", "0", "100%", f"{scored[0][1]['source_ppl']:.3f}")]
        rows += [
            (
                name,
                f"{q['kl']:.4g} ± {q['kl_standard_error']:.2g}",
                f"{q['kl_p99']:.3g}",
                f"{q['top1']:.1%}",
                f"{q['ppl']:.3f}",
            )
            for name, q in scored
        ]
        header = ("model", "KL", "99th percentile", "top-1 agreement", "perplexity")
        yield Table(f"Quality on {text} ({scored[0][1]['tokens']:,} tokens)", header, rows)

    answered = [
        (
            name,
            task,
            f"{t['accuracy']:.1%}",
            f"{t['flipped']} of {t['questions']}",
            str(t["right_to_wrong"]),
            str(t["wrong_to_right"]),
        )
        for name, one in named
        for task, t in one.get("tasks", {}).items()
    ]
    yield Table("Tasks", ("model", "task", "accuracy", "flipped", "right to wrong", "wrong to right"), answered)

    costs = [(name, one["cost"]) for name, one in named if "cost" in one]
    loads = [
        (name, c["runtime"], c["kernel"], f"{c['load_seconds']:.1f} s", *map(decimal, c["memory_bytes"].values()))
        for name, c in costs
    ]
    yield Table("Loading and peak memory", ("model", "runtime", "kernel", "load", "loaded", "prefill", "decode"), loads)
    speeds = [(name, str(row["batch_size"]), *_speed(row)) for name, cost in costs for row in cost["speed"]]
    yield Table("Speed: median (range)", ("model", "batch", "first token, ms", "tokens per second"), speeds)
    if endpoint := result.get("endpoint"):
        served = [(str(row["concurrency"]), *_speed(row)) for row in endpoint.get("speed", ())]
        yield Table(
            f"{endpoint['url']}: median (range)", ("concurrency", "first token, ms", "tokens per second"), served
        )


def case_title(case: dict[str, Any]) -> str:
    return f"temperature {case['temperature']:g}, seed {case['seed']}" if case["temperature"] else "greedy"


def parting(generation: dict[str, Any]) -> str:
    return "same" if generation["parts_at_token"] is None else f"parts at token {generation['parts_at_token']}"


def _speed(row: dict[str, Any]) -> tuple[str, str]:
    wait, rate = row["first_token_seconds"], row["tokens_per_second"]
    return (
        f"{wait['median'] * 1000:.0f} ({wait['min'] * 1000:.0f} to {wait['max'] * 1000:.0f})",
        f"{rate['median']:.1f} ({rate['min']:.1f} to {rate['max']:.1f})",
    )
