"""The lines that close a quantizing command."""

import re
import shlex
from collections import Counter
from datetime import timedelta
from typing import Any

from rich.filesize import decimal

lazy from wq.pipeline import Outcome
lazy from wq.recipe import Section

LOADING_LINES = {
    "transformers": 'transformers.AutoModelForCausalLM.from_pretrained({python}, device_map="auto")',
    "transformers-cuda": 'transformers.AutoModelForCausalLM.from_pretrained({python}, device_map="cuda")',
    "transformers-vision": 'transformers.AutoModelForImageTextToText.from_pretrained({python}, device_map="auto")',
    "gptqmodel": "gptqmodel.GPTQModel.load({python})",
    "gptqmodel-torch": 'gptqmodel.GPTQModel.load({python}, backend="torch")',
    "llama.cpp": "llama-server -m {shell}",
}


def loading_line(outcome: Outcome, settings: Section) -> str:
    """For the runtime that was asked for, or else the stock loader."""
    path = str(outcome.path)
    if settings.wants_modelfile:
        name = re.sub(r"[^a-z0-9._-]", "-", outcome.path.stem.lower())
        return shlex.join(["ollama", "create", name, "-f", str(outcome.path.with_suffix(".Modelfile"))])
    if (ranks := getattr(settings, "tp", None)) or settings.runtime == "vllm":
        return shlex.join(["vllm", "serve", path, *(["--tensor-parallel-size", str(ranks)] if ranks else [])])
    return LOADING_LINES[outcome.record["loader"]].format(python=repr(path), shell=shlex.quote(path))


def summary(outcome: Outcome, settings: Section) -> str:
    record = outcome.record
    weights, check = record["weights"], record["check"]
    yardstick = "llama.cpp's own rounding" if record["format"] == "gguf" else "plain rounding"
    beside = "" if check["plain_rounding_kl"] is None else f" ({yardstick}: {check['plain_rounding_kl']:.4g})"
    verb = "Kept, since it was made from the same inputs:" if outcome.kept else "Wrote and verified"
    lines = [
        f"{verb} {outcome.path}",
        f"  size  {decimal(weights['source_bytes'])} -> {decimal(weights['bytes'])}",
        f"  bits  {_bits(weights)}",
        f"  KL    {check['kl']:.4g} to the source{beside}, top-1 agreement {check['top1']:.1%}",
        f"  load  {loading_line(outcome, settings)}",
        *(f"  note  {note}" for note in _notes(record)),
    ]
    return "\n".join(lines)


def preview_lines(plan: dict[str, Any]) -> list[str]:
    lines = []
    for output in plan["outputs"]:
        left = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in output["unquantized"])
        lines += [
            f"Would write {output['output']} ({output['format']})",
            f"  size    {decimal(output['source_bytes'])} -> {decimal(output['bytes'])}",
            *(f"  layers  {count} x {kind}" for kind, count in output["types"].items()),
            *([f"  as is   {', '.join(left)}"] if left else []),
        ]
    figures = {
        "memory": plan["memory_bytes"] and f"about {decimal(plan['memory_bytes'])} on {plan['device']}",
        "disk": f"about {decimal(plan['disk_bytes'])} at the peak",
        "time": f"roughly {timedelta(seconds=plan['seconds'])}" if plan["seconds"] else "up to the backend",
        "refused": plan["shortage"],
    }
    return lines + [f"  {name:<8}{figure}" for name, figure in figures.items() if figure]


def _bits(weights: dict[str, Any]) -> str:
    if "tensors_by_type" in weights:
        types = ", ".join(f"{count} {kind}" for kind, count in weights["tensors_by_type"].items())
        return f"{weights['bits_per_weight']:.2f} per weight; tensors: {types}"
    return (
        f"{weights['bits_per_quantized_weight']:.2f} per weight in the {weights['quantized_layers']} quantized "
        f"layers ({weights['quantized_share']:.0%} of the weights), {weights['bits_per_weight']:.2f} overall"
    )


def _notes(record: dict[str, Any]) -> list[str]:
    notes = []
    if redamped := record["backend"].get("layers_with_extra_damping"):
        notes.append(f"{len(redamped)} layers needed extra damping; more calibration text would help")
    if record["backend"].get("folded"):
        notes.append("channels were rescaled, so the source's LoRA adapters do not fit this artifact")
    if record["format"] != "gguf" and record["recipe"][record["command"]].get("signed_scales"):
        notes.append("some scales are negative; do not serve it with VLLM_MARLIN_INPUT_DTYPE=int8")
    if len(widths := record["weights"].get("layers_by_bits", {})) > 1:
        notes.append("layers: " + ", ".join(f"{count} at {bits} bits" for bits, count in widths.items()))
    if record["format"] == "torchao" and record["recipe"]["ptq"]["scheme"] == "intx":
        notes.append("TorchAO stores intx at a byte per weight; `wq ptq --bits N` packs it")
    fallbacks = record["weights"].get("fallbacks", [])
    for cause, count in Counter((one["wanted"], one["type"], one["why"]) for one in fallbacks).items():
        names = (one["tensor"] for one in fallbacks if (one["wanted"], one["type"], one["why"]) == cause)
        kinds = ", ".join(dict.fromkeys(name.split(".")[-2] for name in names))
        notes.append(f"{count} tensors ({kinds}) fell back from {cause[0]} to {cause[1]}: row length {cause[2]}")
    return notes
