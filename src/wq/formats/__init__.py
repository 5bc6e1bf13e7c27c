"""File formats: each one's writer beside its reader."""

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
