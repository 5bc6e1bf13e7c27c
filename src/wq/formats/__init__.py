"""File formats: each one's writer beside its reader."""

from wq.formats.base import Format
from wq.formats.compressed_tensors import CompressedTensorsFormat
from wq.formats.gptq import GptqFormat

FORMATS: dict[str, Format] = {entry.name: entry for entry in (GptqFormat(), CompressedTensorsFormat())}
