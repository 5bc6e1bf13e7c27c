"""Each layer and each block by itself, since a fault in one can hide in the KL of a whole model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from wq.errors import GateFailed
from wq.scheme import Scheme
from wq.source.checkpoint import Weights
from wq.source.runner import Batch, Runner

PROBE_TOKENS = 64
SAMPLED_ROWS = 256
UNRELATED_BELOW = 0.1  # cosine with the source's weight
VANISHING = 1e-4  # float16 scales can lose smaller weights
MOSTLY_CORRECTION = 5  # a weight this many times its source's size has little to do with it, and may still be right


@dataclass(frozen=True)
class InspectedLayers:
    artifact: Weights
    source: Weights
    schemes: Mapping[str, Scheme]

    def read(self, name: str) -> Tensor:
        tensor, scheme = self.artifact.read(name), self.schemes.get(name.removesuffix(".weight"))
        if scheme and name.endswith(".weight"):
            step = max(1, len(tensor) // SAMPLED_ROWS)
            require_related(name, tensor[::step], self.source.read(name)[::step], scheme.bits)
        return tensor


def require_related(name: str, found: Tensor, original: Tensor, bits: float) -> None:
    """Fails on a weight that no rounding, correction or folding could have made of its source."""
    found, original = found.cpu().float(), original.cpu().float()
    size, original_size = (one.square().mean().sqrt() for one in (found, original))
    if bits < 2 or original_size < VANISHING or size > MOSTLY_CORRECTION * original_size:
        return
    if (found * original).mean() <= UNRELATED_BELOW * size * original_size:
        raise GateFailed(f"{name} does not decode to anything like its source")
    # A grid spans some four standard deviations, so this is half a step.
    if (found.mean() / size - original.mean() / original_size).abs() > max(0.12, 2 / 2**bits):
        raise GateFailed(f"{name} decodes to its source plus a constant; its zero points are wrong")


class ProbedRunner(Runner):
    """Also gives each block a few tokens as the source has them there, and keeps its outputs."""

    def __init__(self, runner: Runner, ids: Tensor, source: ProbedRunner | None = None) -> None:
        super().__init__(runner.skeleton, runner.weights, runner.arithmetic)
        self._source = source or self
        self._probe: Batch = source._probe if source else next(self.embed([ids[:1, :PROBE_TOKENS]]))
        self._outputs = {-1: self._probe.hidden}

    def advance(self, index: int, batches: list[Batch]) -> None:
        probe = replace(self._probe, hidden=self._source._outputs[index - 1])
        super().advance(index, [*batches, probe])
        self._outputs[index] = probe.hidden

    def error(self, index: int) -> float:
        """Of the median token."""
        return float((self._outputs[index].float() - self._source._outputs[index]).norm(dim=-1).median())


@dataclass(frozen=True)
class SwappedBlock:
    weights: Weights
    replacement: Weights
    prefix: str

    def read(self, name: str) -> Tensor:
        return (self.replacement if name.startswith(self.prefix) else self.weights).read(name)
