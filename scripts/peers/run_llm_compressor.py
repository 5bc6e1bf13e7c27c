"""llm-compressor's GPTQ or plain rounding, with its own defaults (its AWQ needs a GPU): INPUTS.json OUTPUT."""

import json
import sys
from pathlib import Path

from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from torch.nn import Linear
from transformers import AutoModelForCausalLM, AutoTokenizer

inputs, output = json.loads(Path(sys.argv[1]).read_text()), sys.argv[2]
source, windows, method = inputs["model"], inputs["windows"], inputs["method"]
model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
if not any(isinstance(module, Linear) for module in model.base_model.modules()):
    sys.exit("llm-compressor would find no layer to quantize")
tokenizer = AutoTokenizer.from_pretrained(source)
weights = QuantizationArgs(num_bits=inputs["bits"], symmetric=method == "gptq", group_size=inputs["group_size"])
layers = {"config_groups": {"group_0": QuantizationScheme(targets=["Linear"], weights=weights)}, "ignore": ["lm_head"]}
recipe = [(GPTQModifier if method == "gptq" else QuantizationModifier)(**layers)]
data = {
    "dataset": Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * len(row) for row in windows]}),
    "max_seq_length": len(windows[0]),
    "num_calibration_samples": len(windows),
}
oneshot(model=model, processor=tokenizer, recipe=recipe, **({} if method == "ptq" else data))
model.save_pretrained(output, save_compressed=True)
tokenizer.save_pretrained(output)
