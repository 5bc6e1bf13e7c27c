"""AutoRound with its own defaults, into a GPTQ checkpoint or GGUF files: INPUTS.json OUTPUT."""

import json
import sys
from pathlib import Path

import torch
from auto_round import AutoRound

inputs, output = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
windows = torch.tensor(inputs["windows"])
data = {"dataset": list(windows.split(1)), "nsamples": len(windows), "seqlen": windows.shape[1]}
if inputs["method"] == "gguf":
    for kind in inputs["types"]:
        advised = {} if kind.startswith("Q3") else {"iters": 0}  # its export asks for this, except at 3 bits
        tool = AutoRound(inputs["model"], scheme=f"GGUF:{kind}", **data, **advised)
        tool.quantize_and_save(str(output / kind), format=f"gguf:{kind.lower()}")
        next((output / kind).rglob("*.gguf")).rename(output / f"{kind}.gguf")
else:
    tool = AutoRound(inputs["model"], bits=inputs["bits"], group_size=inputs["group_size"], **data)
    tool.quantize_and_save(str(output / "saved"), format="auto_gptq")
    for file in list(next((output / "saved").rglob("config.json")).parent.iterdir()):
        file.rename(output / file.name)
