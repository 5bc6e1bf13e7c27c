import re
from collections import defaultdict
from typing import Annotated, Any

from rich.filesize import decimal
from typer import Argument, Option

from wq.cli import options as shared
from wq.cli.output import print_json, print_table
lazy from wq.inspection import inspect


def command(
    artifact: Annotated[str, Argument(metavar="ARTIFACT", help="A folder, a GGUF file, a Hub id or repo:Q4_K_M.")],
    tensors: Annotated[bool, Option("--tensors", help="List every tensor, not every kind.")] = False,
    json: shared.Json = False,
) -> None:
    """Show what is really in an artifact, and which runtimes take it. Reads headers only.

    \b
    wq inspect SmolLM2-135M-Instruct-Q4_K_M.gguf
    """
    found = inspect(artifact)
    if json:
        print_json(found)
        return
    print_table(None, _facts(found))
    kinds: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for name, entry in found["tensors"].items():
        kinds[name if tensors else re.sub(r"\.\d+\.", ".*.", name), entry["type"]].append(entry)
    rows = [
        (name, kind, len(entries), decimal(sum(entry["bytes"] for entry in entries)))
        for (name, kind), entries in sorted(kinds.items())
    ]
    print_table(("tensor", "type", "count", "size"), rows)


def _facts(found: dict[str, Any]) -> list[tuple[str, str]]:
    bits = f"{found['bits_per_weight']} per weight"
    if found["quantized_share"]:
        bits += f"; {found['bits_per_quantized_weight']} in the {found['quantized_share']:.0%} that are quantized"
    facts = [
        ("format", f"{found['format']} ({found['architecture']})"),
        ("size", decimal(found["bytes"])),
        ("bits", bits),
    ]
    facts += [
        (name, f"no: {verdict['why_not']}" if verdict["why_not"] else "yes")
        for name, verdict in found["runtimes"].items()
    ]
    if found.get("signed_scales"):
        facts.append(("scales", "signed, which vLLM misreads with VLLM_MARLIN_INPUT_DTYPE=int8"))
    if record := found["record"]:
        settings = record["recipe"][record["command"]]
        facts += [
            ("source", " ".join(str(value) for value in record["source"].values())),
            ("made by", f"wq {record['wq_version']} {record['command']}"),
            ("settings", ", ".join(f"{key} {value}" for key, value in settings.items() if value not in ([], {}))),
            ("check", f"KL {record['check']['kl']} on {record['check']['tokens']} tokens"),
        ]
        if record["backend"].get("folded"):
            facts.append(("folded", "the source's LoRA adapters do not fit it"))
    return facts
