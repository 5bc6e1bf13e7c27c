"""File formats: each one's writer beside its reader."""

from collections.abc import Mapping
from typing import Any

from wq.formats.awq import AwqFormat
from wq.formats.base import Format
from wq.formats.compressed_tensors import CompressedTensorsFormat
from wq.formats.gptq import GptqFormat
from wq.formats.llm_awq import LlmAwqFormat
from wq.formats.torchao import TorchAoFormat

FORMATS: dict[str, Format] = {
    entry.name: entry
    for entry in (GptqFormat(), CompressedTensorsFormat(), AwqFormat(), LlmAwqFormat(), TorchAoFormat())
}


def format_of(quantization_config: Mapping[str, Any]) -> Format | None:
    is_llm_awq = "llm-awq" in (quantization_config.get("backend"), quantization_config.get("version"))
    return FORMATS.get("llm-awq" if is_llm_awq else quantization_config.get("quant_method", ""))
