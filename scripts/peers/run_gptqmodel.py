"""GPT-QModel's GPTQ with its own defaults: MODEL WINDOWS.json BITS GROUP_SIZE OUTPUT."""

import json
import sys
from pathlib import Path

from gptqmodel import GPTQModel, QuantizeConfig

source, windows_file, bits, group_size, output = sys.argv[1:]
windows = json.loads(Path(windows_file).read_text())
model = GPTQModel.load(source, QuantizeConfig(bits=int(bits), group_size=int(group_size)))
model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in windows])
model.save(output)
