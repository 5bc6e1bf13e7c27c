"""A Hugging Face model as a 16-bit GGUF, by llama.cpp's converter."""

import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from wq import children
from wq.errors import Refused
from wq.llama.source import source_tree
from wq.source.model import Model
from wq.source.view import prepare_view

LIBRARIES = ("transformers.models.auto.tokenization_auto", "transformers.activations")
# What the converter's log says, and what that means for the user.
REFUSALS = {
    r"Model \S+ is not supported": "llama.cpp's converter does not know its architecture",
    r"BPE pre-tokenizer was not recognized": "llama.cpp's converter does not know its tokenizer",
    r"File not found: \S+tokenizer\.model": "llama.cpp's converter needs its tokenizer.model",
    r"Can not map tensor '([^']+)'": r"llama.cpp's converter does not know its tensor \1",
}
# Keys that the converter reads, and that transformers no longer writes, or writes with another meaning.
OLDER_KEYS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "gpt2": lambda config: {"n_ctx": config.n_positions},
    # It reads the config through transformers, which would drop this key from the top level.
    "gpt_neox": lambda config: {"text_config": {"rotary_pct": config.rope_parameters["partial_rotary_factor"]}},
    "falcon": lambda config: {"num_kv_heads": 1} if config.multi_query and not config.new_decoder_architecture else {},
}
# The converter expects a multi-token head in these, and transformers drops it when it saves a fine-tune.
EXPECTS_MTP = ("qwen3_5", "qwen3_next")


def convert(model: Model, work: Path, with_weights: bool = True, meanwhile: Iterable[object] = ()) -> Path:
    model_type, output = model.config.model_type, work / "source.gguf"
    view = prepare_view(model, work, with_weights, OLDER_KEYS.get(model_type, lambda _: {})(model.config))
    # Any other checkpoint may hold values that are too small for float16, but none that are too large.
    outtype = "bf16" if model.dtype == torch.bfloat16 else "f16"
    command = [*children.python_script(source_tree() / "convert_hf_to_gguf.py", LIBRARIES), view, "--outfile", output]
    command += ["--outtype", outtype, *([] if with_weights else ["--vocab-only"])]
    if model_type.startswith(EXPECTS_MTP) and not (with_weights and any("mtp." in key for key in model.outline.keys)):
        command.append("--no-mtp")
    # Its own gguf-py, not PyPI's. Offline, because for some architectures it would trust code from the Hub.
    environment = {"PYTHONPATH": str(source_tree() / "gguf-py"), "HF_HUB_OFFLINE": "1"}
    fraction = children.counted(r"Writing: +(\d+)%", 100)
    finished = children.run("converter", command, "Converting to GGUF", fraction, environment, None, False, meanwhile)
    shutil.rmtree(view.parent)
    if finished.code or not output.is_file():
        for pattern, meaning in REFUSALS.items():
            if found := re.search(pattern, finished.log):
                raise Refused(f"{model.name}: {found.expand(meaning)}")
        raise finished.failure()
    return output
