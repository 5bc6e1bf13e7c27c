"""A checkpoint's KL to its source, with both loaded whole by transformers: INPUTS.json OUTPUT."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

inputs = json.loads(Path(sys.argv[1]).read_text())
models = [AutoModelForCausalLM.from_pretrained(inputs[key], device_map="cpu") for key in ("model", "artifact")]
with torch.no_grad():
    for window in torch.tensor(inputs["windows"]).split(1):
        log_p, log_q = (model(window).logits[0].float().log_softmax(-1) for model in models)
        print(torch.nn.functional.kl_div(log_q, log_p, reduction="batchmean", log_target=True).item())
