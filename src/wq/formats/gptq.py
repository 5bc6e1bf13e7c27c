"""GPTQ checkpoints, which GPT-QModel's code loads."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
lazy from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

from wq.formats.base import Format, StoredLayer
from wq.formats.bits import pack_rows
from wq.quantized import Quantized
from wq.scheme import PER_ROW, Scheme

# Where transformers' loader looks for decoder blocks unless it is told.
KNOWN_BLOCKS = (
    "model.layers",
    "model.decoder.layers",
    "model.language_model.layers",
    "transformer.h",
    "gpt_neox.layers",
)


def needs_plain_kernel(scheme: Scheme) -> bool:
    """For these, GPT-QModel can pick a CPU kernel that fails on such groups and ignores zero points."""
    return scheme.bits == 4 and scheme.group_size in (PER_ROW, 16)


class GptqFormat(Format):
    name = quant_method = "gptq"
    bits = (2, 3, 4, 8)
    group_sizes = (PER_ROW, 16, 32, 64, 128, 256, 512, 1024)
    multiple_of = 32  # 3-bit codes come 32 to three words, and the loader picks its CPU kernel without seeing shapes
    loading_options: Mapping[str, Any] = {"backend": "torch"}  # the faster kernels are compiled on first use

    def pack(self, weight: Quantized, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        columns, groups = weight.codes.shape[1], weight.scales.shape[1]
        # v1, which every server takes, stores the zero point less one, and so cannot hold a zero point of 0.
        zeros = weight.zero_points() - 1 if scheme.sym else weight.zero_points()
        return {
            "qweight": pack_rows(weight.codes, scheme.bits).T,
            "qzeros": pack_rows(zeros.T, scheme.bits),
            "scales": weight.scales.T.half(),
            "g_idx": torch.arange(columns, dtype=torch.int32) // (columns // groups),
        }

    def config(self, schemes: Mapping[str, Scheme], untouched: Sequence[str], ignored: Sequence[str]) -> dict[str, Any]:
        (scheme,) = set(schemes.values())
        config: dict[str, Any] = {
            "quant_method": self.quant_method,
            "checkpoint_format": "gptq" if scheme.sym else "gptq_v2",
            "bits": scheme.bits,
            "group_size": scheme.group_size,
            "sym": scheme.sym,
            "desc_act": False,
            "lm_head": False,
        }
        if (blocks := re.split(r"\.\d+\.", next(iter(schemes)))[0]) not in KNOWN_BLOCKS:
            config["block_name_to_quantize"] = blocks
        if needs_plain_kernel(scheme):
            config["backend"] = "torch"
        if ignored:  # transformers and vLLM read the first key, GPT-QModel the second
            config["modules_in_block_to_quantize"] = [list(schemes)]
            config["dynamic"] = {f"-:^{re.escape(name)}$": {} for name in ignored}
        return config

    def decode(self, layer: StoredLayer) -> Tensor:
        module, tensors = copy.deepcopy(layer.module), layer.tensors
        own = {
            "scales": tensors["scales"].float(),
            "qzeros": tensors["qzeros"].clone(),
        }  # it changes the zeros in place
        module.load_state_dict(tensors | own, assign=True)
        if layer.config.format == "gptq":
            convert_gptq_v1_to_v2_format_module(module, bits=layer.config.bits, pack_dtype=torch.int32)
        return module.train().dequantize_weight().T


FORMAT = GptqFormat()
