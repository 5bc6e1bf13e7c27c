"""Which runtimes take an artifact. vLLM's rules are from the source of 0.36, and transformers' from that of 5.27."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wq.architectures import architecture_of

Verdicts = dict[str, str | None]  # by runtime: why it does not take the artifact
OTHERWISE = "*"


@dataclass(frozen=True)
class Takes:
    """None allows any."""

    bits: Sequence[int] | None = None
    group_sizes: Sequence[int] | None = None
    asymmetric: bool = True
    desc_act: bool = True
    mixed_gptq: bool = True  # several widths, or a quantized head


MARLIN_GROUPS = (32, 64, 128, -1)
ONLY_GGUF: dict[str, Takes | str] = {
    "gguf": Takes(),
    OTHERWISE: "it runs only GGUF; make one from the source with wq gguf",
}

# By runtime and format: what it takes, or why it takes none.
RULES: dict[str, dict[str, Takes | str]] = {
    "transformers": {
        "gptq": Takes((2, 3, 4, 8), mixed_gptq=False),
        **dict.fromkeys(("mlx", "exl2", "exl3"), "it has no loader for this format"),
        OTHERWISE: Takes(),
    },
    "vLLM": {
        "gptq": Takes((4, 8), MARLIN_GROUPS, asymmetric=False, desc_act=False),
        "awq": Takes((4,), MARLIN_GROUPS),
        "compressed-tensors": Takes(range(2, 9), MARLIN_GROUPS),
        **dict.fromkeys(("unquantized", "torchao", "fp8"), Takes()),
        "llm-awq": "it reads AWQ as the GEMM layout; convert with wq awq --load-quant",
        "gguf": "it needs vllm-gguf-plugin",
        OTHERWISE: "wq has no rule for this format",
    },
    "llama.cpp": ONLY_GGUF,
    "Ollama": ONLY_GGUF,
}
NAMES = {name.lower(): name for name in RULES}


def verdicts(
    format_name: str, config: Mapping[str, Any] = {}, model_type: str = "", has_experts: bool = False
) -> Verdicts:
    """`config` is `quantization_config`."""
    found = {
        name: _objection(rules.get(format_name, rules[OTHERWISE]), format_name, config) for name, rules in RULES.items()
    }
    loader = architecture_of(model_type, has_experts).loader(format_name)
    if loader != "transformers":
        found["transformers"] = f"it cannot load {model_type} as {format_name}" + (
            "; GPTQModel.load can" if loader else ""
        )
    return found


def _objection(rule: Takes | str, format_name: str, config: Mapping[str, Any]) -> str | None:
    if isinstance(rule, str):
        return rule
    if not rule.asymmetric and not config.get("sym", True):
        return "it takes only symmetric GPTQ; use AWQ or compressed-tensors"
    if not rule.desc_act and config.get("desc_act") and config.get("group_size") != -1:
        return "it no longer takes desc_act"
    if not rule.mixed_gptq and (config.get("lm_head") or any(key[:2] != "-:" for key in config.get("dynamic") or ())):
        return "it takes GPTQ at one width, and with no quantized head"
    for bits, group_size in _widths_and_groups(config):
        if rule.bits and bits not in rule.bits:
            return f"it takes {format_name} at {' or '.join(map(str, rule.bits))} bits"
        if rule.group_sizes and (group_size or -1) not in rule.group_sizes:
            return "it takes groups of 32, 64 or 128, or per row"
    return None


def _widths_and_groups(config: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    if "config_groups" not in config:
        return [(config.get("bits"), config.get("group_size"))]
    weights = (group.get("weights") or {} for group in config["config_groups"].values())
    return [(one.get("num_bits"), one.get("group_size")) for one in weights if one.get("type") == "int"]
