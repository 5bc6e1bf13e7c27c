"""GPT-QModel's GPTQ or AWQ with its own defaults: INPUTS.json OUTPUT."""

import json
import sys
from pathlib import Path

from gptqmodel import GPTQModel
from gptqmodel.quantization import AWQConfig, GPTQConfig

inputs = json.loads(Path(sys.argv[1]).read_text())
settings = {"bits": inputs["bits"], "group_size": inputs["group_size"]}
config = AWQConfig(**settings, sym=False) if inputs["method"] == "awq" else GPTQConfig(**settings)
model = GPTQModel.load(inputs["model"], config)
model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in inputs["windows"]])
model.save(sys.argv[2])
