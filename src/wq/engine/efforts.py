"""How hard the engine works."""

from dataclasses import dataclass, replace

FEWEST_PAIRED = 16
PLENTY_OF_TOKENS = 2**15


@dataclass(frozen=True)
class Effort:
    paired_share: float  # of the windows, which also run through the quantized model
    sensitive: bool = False  # a backward pass says which tokens and outputs matter
    paths: int = 1  # choices of grids that are kept for each row
    stride: int = 1  # of the other windows, one token in so many adds to H

    def paired(self, windows: int) -> int:
        return min(windows, max(round(windows * self.paired_share), FEWEST_PAIRED))


EFFORTS = {
    "fast": Effort(1 / 4),
    "balanced": Effort(1, sensitive=True),
    "best": Effort(1, sensitive=True, paths=8),
}


def effort_for(name: str, tokens: int, gguf: bool) -> Effort:
    """`fast` is to take no longer than the tool that it replaces, and llama.cpp is the quickest of them."""
    if gguf and name == "fast":
        return replace(EFFORTS[name], paired_share=1 / 8, stride=2 if tokens > PLENTY_OF_TOKENS else 1)
    return EFFORTS[name]
