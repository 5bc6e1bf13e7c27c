"""A Hugging Face model as a 16-bit GGUF, by llama.cpp's converter."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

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


def convert(model: Model, work: Path, with_weights: bool = True, meanwhile: Iterable[object] = ()) -> Path:
    view, output = prepare_view(model, work, with_weights), work / "source.gguf"
    # Any other checkpoint may hold values that are too small for float16, but none that are too large.
    outtype = "bf16" if model.dtype == torch.bfloat16 else "f16"
    command = [*children.python_script(source_tree() / "convert_hf_to_gguf.py", LIBRARIES), view, "--outfile", output]
    command += ["--outtype", outtype, *([] if with_weights else ["--vocab-only"])]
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
