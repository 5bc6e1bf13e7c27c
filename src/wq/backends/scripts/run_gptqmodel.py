"""Runs in a process of its own, because GPT-QModel patches other libraries and writes to stdout: REQUEST.json."""

import inspect
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from gptqmodel import GPTQModel
from gptqmodel.quantization import AWQConfig, GPTQConfig


def widened(product: Callable[..., torch.Tensor]) -> Any:
    """On a CPU it runs every model in bf16, and its AWQ takes nothing wider. Emulating that is many times as slow."""

    def multiply(*operands: torch.Tensor | None, **options: Any) -> torch.Tensor:
        if options or not all(one.dtype == torch.bfloat16 for one in operands if one is not None):
            return product(*operands, **options)
        return product(*(one if one is None else one.float() for one in operands)).bfloat16()

    return multiply


request = json.loads(Path(sys.argv[1]).read_text())
config_class = {"gptq": GPTQConfig, "awq": AWQConfig}[request["method"]]
try:
    inspect.signature(config_class).bind(**request["config"])
    config = config_class(**request["config"])
except (TypeError, ValueError) as error:
    sys.exit(f"REFUSED: {error}")
if request["widen_products"]:
    torch.nn.functional.linear, torch.addmm = widened(torch.nn.functional.linear), widened(torch.addmm)
model = GPTQModel.load(
    request["model"], config, device=request["device"], trust_remote_code=request["trust_remote_code"]
)
model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in request["windows"]])
model.save(request["output"])
