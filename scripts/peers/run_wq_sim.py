"""Fits wq's simulator to every layer of a model: MODEL."""

import sys

from transformers import AutoModelForCausalLM

from wq.sim import WeightQuantizerSim

for name, weight in AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="auto").named_parameters():
    if weight.ndim == 2 and any(part.isdigit() for part in name.split(".")):
        WeightQuantizerSim(group_size=128).fit(weight)
