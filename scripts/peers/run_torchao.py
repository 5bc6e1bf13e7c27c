"""TorchAO as transformers documents it: INPUTS.json OUTPUT."""

import json
import sys
from pathlib import Path

import torch
from torchao import quantization as ao
from transformers import AutoModelForCausalLM, AutoTokenizer, TorchAoConfig

inputs, output = json.loads(Path(sys.argv[1]).read_text()), sys.argv[2]
scheme = {
    "int8": ao.Int8WeightOnlyConfig(),
    "float8": ao.Float8WeightOnlyConfig(),
    "intx": ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(inputs["group_size"])),
}[inputs["scheme"]]
model = AutoModelForCausalLM.from_pretrained(inputs["model"], dtype="auto", quantization_config=TorchAoConfig(scheme))
if all(type(weight) is torch.nn.Parameter for weight in model.parameters()):
    sys.exit("TorchAO found no layer to quantize")
if not inputs.get("in_memory"):
    model.save_pretrained(output)
    AutoTokenizer.from_pretrained(inputs["model"]).save_pretrained(output)
