"""What differs between architectures and cannot be seen by running them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

# Servers run each of these sets as one layer, so its members must be quantized alike.
FUSED_LAYERS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"), ("in_proj_qkv", "in_proj_z"))
# Routers, and linear attention's gates: tiny, and each output is a decision.
SPARED_LAYERS = re.compile(r"\.(gate|router(\.\w+)?|shared_expert_gate|in_proj_a|in_proj_b|in_proj_ba)$")
IN_EXPERT = re.compile(r"^(.*\bexperts)\.(\d+)\.(\w+)$")  # a layer's name: its experts, which one, and its own
# Classes that compute x Wᵀ + b. Other subclasses of Linear, such as routers, do more.
PLAIN_LAYERS = ("Linear", "FalconLinear")
# Tensor parallelism divides the inputs of these among the GPUs, and the outputs of the others.
SPLIT_BY_INPUTS = ("o_proj", "out_proj", "down_proj", "w2", "fc2", "c_proj", "dense", "dense_4h_to_h")


@dataclass(frozen=True)
class Architecture:
    # Whether its blocks share nothing but the residual stream, so that a fold that holds in one block holds.
    folds: bool = False
    # By format, the stock loader where that is not transformers; None where there is none.
    loaders: Mapping[str, str | None] = field(default_factory=dict)

    def loader(self, format_name: str) -> str | None:
        return self.loaders.get(format_name, "transformers")


# For these, AWQ's loaders insert a scaled activation that the model does not have.
NO_AWQ = dict.fromkeys(("awq", "llm-awq"))
WITHOUT_TRANSFORMERS = {**NO_AWQ, "compressed-tensors": None, "gptq": "gptqmodel"}
FOLDING = (
    "llama", "mistral", "qwen2", "qwen3", "qwen3_5", "qwen3_5_text", "gemma", "gemma2", "gemma3", "gemma3_text", "phi3",
    "opt", "mixtral", "qwen3_moe",
)  # fmt: skip

ARCHITECTURES = {
    **dict.fromkeys(FOLDING, Architecture(folds=True)),
    **dict.fromkeys(("mpt", "bloom", "gptj", "starcoder2"), Architecture(loaders=NO_AWQ)),
    **dict.fromkeys(("falcon", "gpt_bigcode"), Architecture(loaders=WITHOUT_TRANSFORMERS)),
    "gpt_neox": Architecture(folds=True, loaders=NO_AWQ),
    # Only GPTQ's loader replaces Conv1D layers, and transformers then fails in GPT-2's `_init_weights`.
    "gpt2": Architecture(True, {**WITHOUT_TRANSFORMERS, "torchao": None}),
}


def fused_set(layer: str) -> tuple[str, ...]:
    """The same for layers that servers run as one."""
    parent, _, leaf = layer.rpartition(".")
    return parent, *next((fused for fused in FUSED_LAYERS if leaf in fused), (leaf,))


def architecture_of(model_type: str, has_experts: bool, needs_dense_weights: bool = False) -> Architecture:
    found = ARCHITECTURES.get(model_type, Architecture())
    if has_experts:  # transformers fuses experts as it loads them, and only its compressed-tensors loader decodes first
        return replace(found, loaders=dict.fromkeys(("gptq", "awq", "llm-awq", "torchao")))
    return replace(found, loaders={**found.loaders, **WITHOUT_TRANSFORMERS}) if needs_dense_weights else found
