"""What is really in an artifact, from its headers alone. Nothing here imports torch."""

import math
import re
from collections import defaultdict
from typing import Any

from wq import runtimes
from wq.architectures import IN_EXPERT
from wq.errors import Refused
from wq.source.artifact import Artifact, locate, stored_size
lazy from wq.gguf_file.header import FLOAT_TYPES, parse_header

Entry = dict[str, Any]  # type, weights, bytes, quantized


def inspect(name: str) -> dict[str, Any]:
    artifact = locate(name)
    found, tensors = _gguf(artifact) if artifact.gguf else _checkpoint(artifact)
    quantized = [entry for entry in tensors.values() if entry["quantized"]]
    verdicts = found.pop("runtimes")
    return {
        "artifact": name,
        **found,
        "weights": _count(tensors.values()),
        "bits_per_weight": _bits(list(tensors.values())),
        "bits_per_quantized_weight": _bits(quantized),
        "quantized_share": round(_count(quantized) / max(1, _count(tensors.values())), 4),
        "runtimes": {runtime: {"takes": why is None, "why_not": why} for runtime, why in verdicts.items()},
        "tensors": tensors,
        "record": artifact.record or None,
    }


def _count(entries: Any) -> int:
    return sum(entry["weights"] for entry in entries)


def _bits(entries: list[Entry]) -> float | None:
    return round(8 * sum(entry["bytes"] for entry in entries) / _count(entries), 3) if _count(entries) else None


def _gguf(artifact: Artifact) -> tuple[dict[str, Any], dict[str, Entry]]:
    with artifact.open(str(artifact.gguf)) as (file, size):
        header = parse_header(file, artifact.name, size)
    tensors = {
        name: {
            "type": entry.type,
            "weights": entry.count,
            "bytes": entry.size,
            "quantized": entry.type not in FLOAT_TYPES,
        }
        for name, entry in header.tensors.items()
    }
    architecture = header.metadata.get("general.architecture")
    return {
        "format": "gguf",
        "architecture": architecture,
        "bytes": size,
        "runtimes": runtimes.verdicts("gguf"),
    }, tensors


def _checkpoint(artifact: Artifact) -> tuple[dict[str, Any], dict[str, Entry]]:
    repository = artifact.repository
    model_config = repository.read_json("config.json")
    config = model_config.get("quantization_config") or {}
    if not repository.weight_files[0].endswith(".safetensors"):
        raise Refused(f"{artifact.name} holds pickles, which have no header to read")
    modules: dict[str, dict[str, Any]] = defaultdict(dict)
    total, signed = 0, []
    for file in repository.weight_files:
        table, size = artifact.safetensors_header(file)
        total += size
        signed.append(_has_negative_scales(artifact, file, table, size))
        for key, entry in table.items():
            modules[key.rpartition(".")[0]][key.rpartition(".")[2]] = entry

    tensors: dict[str, Entry] = {}
    for module, parts in sorted(modules.items()):
        plain = parts
        if layer := _quantized_layer(module, parts, config):
            plain = {part: entry for part, entry in parts.items() if part == "bias"}
            size = sum(stored_size(entry) for part, entry in parts.items() if part not in plain)
            tensors[f"{module}.weight"] = {"type": layer[0], "weights": layer[1], "bytes": size, "quantized": True}
        for part, entry in plain.items():
            count = math.prod(entry["shape"])
            tensors[f"{module}.{part}"] = {
                "type": entry["dtype"],
                "weights": count,
                "bytes": stored_size(entry),
                "quantized": False,
            }
    name = format_name(config) if "quantization" not in model_config else "mlx"
    model_type = model_config.get("model_type", "")
    verdicts = runtimes.verdicts(name, config, model_type, any(map(IN_EXPERT.match, modules)))
    found = {"format": name, "architecture": model_type, "bytes": total, "signed_scales": any(signed)}
    return {**found, "runtimes": verdicts}, tensors


def _has_negative_scales(artifact: Artifact, name: str, table: dict[str, Any], size: int) -> bool:
    """By the sign bits at the start of a file's first scales: the one thing read that is no header."""
    entry = next((one for key, one in table.items() if key.endswith((".scales", ".weight_scale"))), None)
    if entry is None or entry["dtype"] not in ("F16", "BF16"):
        return False
    with artifact.open(name) as (file, _):
        file.seek(size - max(one["data_offsets"][1] for one in table.values()) + entry["data_offsets"][0])
        return max(file.read(min(4096, stored_size(entry)))[1::2], default=0) > 127


def format_name(quantization_config: Any) -> str:
    is_llm_awq = "llm-awq" in (quantization_config.get("backend"), quantization_config.get("version"))
    return "llm-awq" if is_llm_awq else quantization_config.get("quant_method", "unquantized")


def _quantized_layer(module: str, parts: dict[str, Any], config: dict[str, Any]) -> tuple[str, int] | None:
    """Its type and its number of weights."""
    if "g_idx" in parts and "scales" in parts:
        count = parts["g_idx"]["shape"][0] * parts["scales"]["shape"][1]
        return f"int{round(8 * stored_size(parts['qweight']) / count)}", count
    if "qweight" in parts or "weight_packed" in parts:
        bits = config.get("bits") or _group_bits(module, config)
        return f"int{bits}", 8 * stored_size(parts.get("qweight") or parts["weight_packed"]) // bits
    if "_weight_qdata" in parts:
        data = parts["_weight_qdata"]
        is_int4 = data["dtype"] in ("I32", "U8")
        return ("int4", 2 * stored_size(data)) if is_int4 else (data["dtype"], math.prod(data["shape"]))
    if "weight" in parts and parts["weight"]["dtype"] not in ("F64", "F32", "F16", "BF16"):
        nibbles = any("quant_state" in part or part == "absmax" for part in parts)
        return parts["weight"]["dtype"], math.prod(parts["weight"]["shape"]) * (2 if nibbles else 1)
    return None


def _group_bits(module: str, config: dict[str, Any]) -> int:
    """In compressed-tensors a name beats a pattern, which beats a class."""

    def rank(target: str) -> int:
        if target.startswith("re:"):
            return 1 if re.match(target[3:], module) else 3
        return 0 if target == module else 3 if "." in target else 2

    groups = [group for group in config.get("config_groups", {}).values() if group.get("weights")]
    best = min(groups, key=lambda group: min(map(rank, group["targets"])), default=None)
    return best["weights"]["num_bits"] if best else 4
