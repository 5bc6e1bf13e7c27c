"""How hard the engine works."""

from dataclasses import dataclass

FEWEST_PAIRED = 16


@dataclass(frozen=True)
class Effort:
    paired_share: float  # of the windows, which also run through the quantized model
    sensitive: bool  # a backward pass says which tokens and outputs matter

    def paired(self, windows: int) -> int:
        return min(windows, max(round(windows * self.paired_share), FEWEST_PAIRED))


EFFORTS = {
    "fast": Effort(paired_share=1 / 4, sensitive=False),
    "balanced": Effort(paired_share=1, sensitive=True),
    "best": Effort(paired_share=1, sensitive=True),
}
