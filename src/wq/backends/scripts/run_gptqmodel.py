"""Runs in a process of its own, because GPT-QModel patches other libraries and writes to stdout: REQUEST.json."""

import inspect
import json
import sys
from pathlib import Path

from gptqmodel import GPTQModel
from gptqmodel.quantization import AWQConfig, GPTQConfig

request = json.loads(Path(sys.argv[1]).read_text())
config_class = {"gptq": GPTQConfig, "awq": AWQConfig}[request["method"]]
try:
    inspect.signature(config_class).bind(**request["config"])
    config = config_class(**request["config"])
except (TypeError, ValueError) as error:
    sys.exit(f"REFUSED: {error}")
model = GPTQModel.load(
    request["model"], config, device=request["device"], trust_remote_code=request["trust_remote_code"]
)
model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in request["windows"]])
model.save(request["output"])
