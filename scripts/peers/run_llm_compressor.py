"""llm-compressor's GPTQ with its own defaults: INPUTS.json OUTPUT."""

import json
import sys
from pathlib import Path

from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

inputs, output = json.loads(Path(sys.argv[1]).read_text()), sys.argv[2]
source, windows = inputs["model"], inputs["windows"]
model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
tokenizer = AutoTokenizer.from_pretrained(source)
weights = QuantizationArgs(num_bits=inputs["bits"], symmetric=True, group_size=inputs["group_size"])
scheme = QuantizationScheme(targets=["Linear"], weights=weights)
oneshot(
    model=model,
    processor=tokenizer,
    dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * len(row) for row in windows]}),
    recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
    max_seq_length=len(windows[0]),
    num_calibration_samples=len(windows),
)
model.save_pretrained(output, save_compressed=True)
tokenizer.save_pretrained(output)
