"""What differs between architectures and cannot be seen by running them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# Servers run each of these sets as one layer, so its members must be quantized alike.
FUSED_LAYERS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))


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
FOLDING = ("llama", "mistral", "qwen2", "qwen3", "qwen3_5_text", "gemma", "gemma2", "gemma3_text", "phi3", "opt")

ARCHITECTURES = {
    **dict.fromkeys(FOLDING, Architecture(folds=True)),
    **dict.fromkeys(("falcon", "mpt", "bloom", "gptj", "gpt_bigcode", "starcoder2"), Architecture(loaders=NO_AWQ)),
    "gpt_neox": Architecture(folds=True, loaders=NO_AWQ),
    # Only GPTQ's loader replaces Conv1D layers, and transformers then fails in GPT-2's `_init_weights`.
    "gpt2": Architecture(True, {**NO_AWQ, "compressed-tensors": None, "torchao": None, "gptq": "gptqmodel"}),
}


def architecture_of(model_type: str) -> Architecture:
    return ARCHITECTURES.get(model_type, Architecture())
