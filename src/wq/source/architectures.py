"""What differs between architectures and cannot be seen by running them."""

from dataclasses import dataclass, field

# Servers run each of these sets as one layer, so its members must be quantized alike.
FUSED_LAYERS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))


@dataclass(frozen=True)
class Architecture:
    # Format -> the stock loader that takes it. None means that transformers takes every format.
    loaders: dict[str, str] | None = field(default=None)

    def loader(self, format_name: str) -> str | None:
        return "transformers" if self.loaders is None else self.loaders.get(format_name)


ARCHITECTURES = {
    # Only GPTQ's loader replaces Conv1D layers, and transformers then fails in GPT-2's `_init_weights`.
    "gpt2": Architecture(loaders={"gptq": "gptqmodel"}),
}


def architecture_of(model_type: str) -> Architecture:
    return ARCHITECTURES.get(model_type, Architecture())
