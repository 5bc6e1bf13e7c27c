"""What the peers need from wq's plan: MODEL CALIBRATION SAMPLES SEQ_LEN OUTPUT.json."""

import json
import sys
from pathlib import Path

import torch

from wq.plan import make_plan
from wq.recipe import Options, load_recipe

source, calibration, samples, seq_len, output = sys.argv[1:]
recipe = load_recipe(source, "gptq", {"calibration": calibration, "samples": int(samples), "seq_len": int(seq_len)})
plan = make_plan("gptq", recipe, Options(), torch.device("cpu"))
for name in plan.model.repository.weight_files:
    plan.model.repository.fetch(name)  # so that no tool's time includes the download
Path(output).write_text(json.dumps({"windows": plan.calibration.ids.tolist(), "group_size": plan.settings.group_size}))
