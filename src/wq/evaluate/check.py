"""The check before exit: an artifact is read back from disk and measured against its source."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wq import memory, progress
from wq.calibration.windows import held_out_windows, window_length
from wq.engine.grids import IntegerGrid
from wq.errors import GateFailed, Refused, first_line
from wq.evaluate.probe import InspectedLayers, ProbedRunner, SwappedBlock
from wq.evaluate.quality import compare
from wq.evaluate.stock import DecodedWeights
from wq.machine import faithful_arithmetic
from wq.scheme import Scheme
from wq.source.checkpoint import Weights
from wq.source.model import Model
from wq.source.repository import open_repository
from wq.source.runner import Runner

WINDOW_LENGTH = 256  # a shorter one would overstate the KL, which is highest at a window's start
WINDOWS, WINDOWS_IF_LARGE, LARGE_FROM = 8, 4, 5 * 10**8  # the last in parameters
# In one call of the head. More are faster, but their logits must stay small beside the head, or they set the peak.
FEWEST_HEAD_TOKENS, COLUMNS_PER_HEAD_TOKEN = 32, 16
WORSE_THAN_PLAIN = 2
SUSPECT_BLOCK = 1.5  # its own error, over plain rounding's
FAULTY_BLOCK = 1.1  # the model's KL, over that with plain rounding in the block's place
NOISE = {torch.bfloat16: 1e-3, torch.float32: 1e-5}  # KL that the arithmetic's own rounding can cause
LOAD_WHOLE_BELOW = 10**9  # parameters; a larger model is only built on the meta device


@dataclass(frozen=True)
class ChangedWeights:
    source: Weights
    changes: Mapping[str, Callable[[Tensor], Tensor]]

    def read(self, name: str) -> Tensor:
        tensor = self.source.read(name)
        return self.changes[name](tensor) if name in self.changes else tensor


def window_count(parameters: int) -> int:
    return WINDOWS if parameters < LARGE_FROM else WINDOWS_IF_LARGE


def check_windows(model: Model) -> Tensor:
    count, length = window_count(model.skeleton.parameter_count), window_length(model, None, WINDOW_LENGTH)
    return held_out_windows(model, "builtin", count, length).ids


def check_checkpoint(
    folder: Path, loader: str, source: Model, schemes: Mapping[str, Scheme], windows: Tensor, device: torch.device
) -> dict[str, Any]:
    """Returns the record's account of the check, or raises GateFailed."""
    progress.say("Loading it with the stock loader")
    try:
        artifact = Model(open_repository(str(folder)), source.trust_remote_code)
        decoded = DecodedWeights(artifact)
        unexpected = artifact.checkpoint.keys.keys() - decoded.shapes.keys()
        carried = source.checkpoint.keys.keys() - source.skeleton.stored_shapes.keys()
        wrong = sorted(unexpected ^ carried)
        if not wrong and source.skeleton.parameter_count < min(
            LOAD_WHOLE_BELOW, memory.available(torch.device("cpu")) // 8
        ):
            wrong = decoded.load_whole(loader)
    except OSError, MemoryError:
        raise
    except Exception as error:
        raise GateFailed(f"the stock loader rejects the artifact: {first_line(error)}") from error
    if wrong:
        raise GateFailed(f"the stock loader finds {wrong[0]} missing, unexpected or misshapen")
    memory.release()

    def round_plainly(scheme: Scheme, weight: Tensor) -> Tensor:
        if scheme.kind == "float8":
            scales = weight.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / torch.finfo(torch.float8_e4m3fn).max
            return (weight / scales).to(torch.float8_e4m3fn).float() * scales
        return IntegerGrid(scheme).round_plainly(weight.to(device)).decode()

    changes = {f"{name}.weight": partial(round_plainly, scheme) for name, scheme in schemes.items()}
    inspected = InspectedLayers(decoded, source.checkpoint, schemes)
    return measure(source, inspected, ChangedWeights(source.checkpoint, changes), windows, device)


def measure(source: Model, artifact: Weights, plain: Weights, windows: Tensor, device: torch.device) -> dict[str, Any]:
    arithmetic = faithful_arithmetic(device, source.dtype)
    reference = ProbedRunner(Runner(source.skeleton, source.checkpoint, arithmetic), windows)
    others = [ProbedRunner(Runner(source.skeleton, one, arithmetic), windows, reference) for one in (artifact, plain)]
    others[-1].same_head_as = reference
    width = source.skeleton.model.get_output_embeddings().in_features
    call_tokens = max(FEWEST_HEAD_TOKENS, width // COLUMNS_PER_HEAD_TOKEN)
    qualities = compare(reference, others, windows, "Checking", call_tokens=call_tokens)
    measured, yardstick = (quality.summary() for quality in qualities)
    if math.isnan(measured["source_ppl"]):
        raise Refused(f"{source.name} itself gives NaN on ordinary text; the source model is broken")
    account = judge(measured, yardstick["kl"], noise := NOISE[arithmetic.activations], windows[:, 1:].numel())

    # A sound block can look bad alone, since it also undoes the errors of those before it. Only a trial convicts it.
    ratios = [others[0].error(index) / (others[1].error(index) + 1e-30) for index in range(len(source.skeleton.blocks))]
    if max(ratios) > SUSPECT_BLOCK and measured["kl"] > noise:
        prefix = source.skeleton.prefix(ratios.index(max(ratios)))
        swapped = Runner(source.skeleton, SwappedBlock(artifact, plain, prefix), arithmetic)
        kl = compare(reference, [swapped], windows, "Checking one block")[0].summary()["kl"]
        if measured["kl"] > noise + FAULTY_BLOCK * kl:
            raise GateFailed(
                f"{prefix.rstrip('.')} is faulty: plain rounding lowers the KL from {measured['kl']:.4g} to {kl:.4g}"
            )
    return account


def judge(measured: Mapping[str, float], plain_kl: float | None, noise: float, tokens: int) -> dict[str, Any]:
    kl = measured["kl"]
    if not math.isfinite(kl):
        raise GateFailed(f"the artifact's KL to its source is {kl}")
    if plain_kl is not None and kl > max(noise, WORSE_THAN_PLAIN * plain_kl):
        raise GateFailed(
            f"the artifact's KL, {kl:.4g}, is over twice plain rounding's, {plain_kl:.4g}; "
            "if the calibration text is short or narrow, give more"
        )
    figures = {"kl": kl, "plain_rounding_kl": math.nan if plain_kl is None else plain_kl, "top1": measured["top1"]}
    rounded = {name: float(f"{value:.5g}") if math.isfinite(value) else None for name, value in figures.items()}
    return {**rounded, "text": "builtin", "tokens": tokens}


def require_within(kl: float, max_kl: float | None) -> None:
    if max_kl is not None and not kl <= max_kl:
        raise GateFailed(f"the artifact's KL, {kl:.4g}, is over --max-kl {max_kl:g}")
