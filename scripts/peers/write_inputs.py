"""Adds to INPUTS.json what the peers need from wq: the very windows that it cuts, and its llama.cpp."""

import json
import shutil
import sys
from pathlib import Path

import torch

from wq.calibration.windows import calibration_windows
from wq.formats import FORMATS
from wq.llama.programs import find_llama_cpp
from wq.llama.source import source_tree
from wq.recipe import Options, Packed, load_recipe
from wq.selection import select_schemes
from wq.source.model import open_source
from wq.source.view import prepare_view

path = Path(sys.argv[1])
inputs = json.loads(path.read_text())
recipe = load_recipe(inputs["model"], "gptq", {key: inputs[key] for key in ("calibration", "samples", "seq_len")})
model = open_source(recipe, Options())
model.checkpoint.require_finite()  # also downloads it, so that no tool's time includes that
calibrated = recipe.calibration.data != "none"
inputs["windows"] = windows = calibration_windows(model, recipe.calibration).ids.tolist() if calibrated else []
if inputs["method"] in ("gguf", None):  # None: for every method
    shutil.rmtree(path.parent / "view", ignore_errors=True)
    inputs |= {
        "threads": torch.get_num_threads(),
        "llama_cpp": str(find_llama_cpp(None, torch.get_num_threads()).folder),
        "converter": str(source_tree() / "convert_hf_to_gguf.py"),
        "view": str(prepare_view(model, path.parent)),
        "text": "".join(model.tokenizer.batch_decode(windows)),
    }
if inputs["method"] != "gguf":
    settings = Packed(bits=inputs["bits"], group_size=inputs["group_size"], sym=True)
    inputs["group_size"] = select_schemes(model.skeleton, settings, FORMATS["gptq"], "int")[1]
path.write_text(json.dumps(inputs))
