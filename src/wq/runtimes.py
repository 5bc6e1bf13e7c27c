"""Which runtimes take an artifact. Each function gives, by runtime, the reason why it does not, or None."""

from collections.abc import Mapping
from typing import Any

from wq.source.architectures import architecture_of

Verdicts = dict[str, str | None]
VLLM_GROUP_SIZES = (-1, 32, 64, 128)
GGUF_ONLY = "it runs only GGUF; make one from the source with wq gguf"


def for_gguf() -> Verdicts:
    return {
        "transformers": None,
        "vLLM": "it needs vllm-gguf-plugin",
        "llama.cpp": None,
        "Ollama": None,
    }


def for_checkpoint(format_name: str, config: Mapping[str, Any], model_type: str) -> Verdicts:
    """`config` is `quantization_config`."""
    return {
        "transformers": _transformers(format_name, config, model_type),
        "vLLM": _vllm(format_name, config),
        "llama.cpp": GGUF_ONLY,
        "Ollama": GGUF_ONLY,
    }


def _transformers(format_name: str, config: Mapping[str, Any], model_type: str) -> str | None:
    loader = architecture_of(model_type).loader(format_name)
    if loader != "transformers":
        return f"it cannot load {model_type} as {format_name}" + ("; GPTQModel.load can" if loader else "")
    if format_name == "gptq" and config.get("bits") not in (2, 3, 4, 8):
        return "it takes GPTQ at 2, 3, 4 or 8 bits"
    if format_name == "gptq" and (config.get("lm_head") or any(key[:2] != "-:" for key in config.get("dynamic") or ())):
        return "it takes GPTQ at one width, and with no quantized head"
    if format_name in ("mlx", "exl2", "exl3"):
        return f"it has no loader for {format_name}"
    return None


def _vllm(format_name: str, config: Mapping[str, Any]) -> str | None:
    schemes = [config]
    if format_name == "compressed-tensors":
        weights = (group.get("weights") or {} for group in config.get("config_groups", {}).values())
        schemes = [
            {"bits": one.get("num_bits"), "group_size": one.get("group_size")}
            for one in weights
            if one.get("type") == "int"
        ]
    elif format_name == "llm-awq":
        return "it reads AWQ as the GEMM layout; convert with wq awq --load-quant"
    elif format_name not in ("gptq", "awq"):
        return None if format_name in ("unquantized", "torchao", "fp8") else f"wq has no rule for {format_name}"
    if format_name == "gptq" and not config.get("sym", True):
        return "it takes only symmetric GPTQ; use AWQ or compressed-tensors"
    if format_name == "gptq" and config.get("desc_act") and config.get("group_size") != -1:
        return "it no longer takes desc_act"
    widths = (4,) if format_name == "awq" else (4, 8)
    for scheme in schemes:
        if scheme.get("bits") not in widths:
            return f"it takes {format_name} at {' or '.join(map(str, widths))} bits"
        if (scheme.get("group_size") or -1) not in VLLM_GROUP_SIZES:
            return "it takes groups of 32, 64 or 128, or per row"
    return None
