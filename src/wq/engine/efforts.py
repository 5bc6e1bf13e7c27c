"""How hard the engine works."""

from dataclasses import dataclass

FEWEST_PAIRED = 16
PLENTY_OF_TOKENS = 2**15


@dataclass(frozen=True)
class Effort:
    paired_share: float  # of the windows, which also run through the quantized model
    sensitive: bool = False  # a backward pass says which tokens and outputs matter
    paths: int = 1  # choices of grids that are kept for each row
    halves_singles: bool = False  # where text is plentiful, only the first half of each other window is read

    def paired(self, windows: int) -> int:
        return min(windows, max(round(windows * self.paired_share), FEWEST_PAIRED))

    def single_length(self, windows: int, length: int) -> int:
        return -(-length // 2) if self.halves_singles and windows * length > PLENTY_OF_TOKENS else length

    def tokens_read(self, windows: int, length: int) -> int:
        return self.paired(windows) * length + (windows - self.paired(windows)) * self.single_length(windows, length)


EFFORTS = {
    "fast": Effort(1 / 4),
    "balanced": Effort(1, sensitive=True),
    "best": Effort(1, sensitive=True, paths=8),
}
# `fast` is to take no longer than the tool that it replaces, and llama.cpp is the quickest of them.
GGUF_EFFORTS = EFFORTS | {"fast": Effort(1 / 8, halves_singles=True)}
