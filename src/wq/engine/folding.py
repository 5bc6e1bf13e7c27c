"""Activation-aware scaling: a stage's input channels are rescaled, and whatever produces them makes up for it."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from wq.architectures import IN_EXPERT
from wq.engine.grids import storable
from wq.engine.solver import divide, factorize
from wq.engine.stages import Stage, watching
from wq.quantized import Quantized

SCALE_RANGE = (0.25, 8.0)  # times the median


@dataclass(frozen=True)
class Fold:
    producer: str  # a norm or a linear layer in the block
    channels: Tensor  # [the stage's columns]: the producer's channel that each one comes from
    norm_shift: float | None  # a norm multiplies by its weight plus this; None for a linear layer


def find_fold(block: nn.Module, stage: Stage, run: Callable[[], Tensor]) -> Fold | None:
    """Tries each possible producer. Scaling by powers of two is exact, so a valid fold changes no bit of the output."""
    seen: dict[str, Tensor] = {}
    earlier: list[str] = []

    def note(name: str) -> Callable[[Tensor], None]:
        def watcher(x: Tensor) -> None:
            if stage.layers[0] not in seen and name not in stage.layers:
                earlier.append(name)
            seen.setdefault(name, x)

        return watcher

    weighted = [name for name, module in block.named_modules() if isinstance(getattr(module, "weight", None), Tensor)]
    with watching(block, {name: note(name) for name in weighted}):
        output = run()
    x = seen[stage.layers[0]]
    for name in (name for name in reversed(earlier) if _expert(name) == _expert(stage.layers[0])):
        fold = _candidate(block, name, seen[name], x.shape[-1])
        if fold and _holds(block, stage, fold, run, x, output):
            return fold
    return None


def choose_scales(weight: Tensor, hessian: Tensor, fold: Fold) -> Tensor:
    """One factor for each of the producer's channels: (d / σ²)^¼, which balances a column's cost against its size."""
    factor = factorize(hessian, len(hessian))
    inverse = divide(torch.eye(len(hessian), device=weight.device), factor.root, upper=True)
    costs = inverse.square_().sum(0).reciprocal()[factor.order.argsort()]
    squares = weight.square()
    variances = (squares / squares.mean(1, keepdim=True)).nan_to_num_(0).mean(0)
    by_channel = fold.channels.argsort(stable=True).view(int(fold.channels.max()) + 1, -1)
    scales = (costs[by_channel].mean(1) / variances[by_channel].mean(1)) ** 0.25
    return (scales / scales.median()).nan_to_num(1.0).clamp(*SCALE_RANGE)


def divide_norm(weight: Tensor, scales: Tensor, shift: float) -> tuple[Tensor, Tensor]:
    """The norm's new weight in its stored type, and the scales that this rounded weight really stands for."""
    gain = weight.float() + shift
    divided = (gain / scales - shift).to(weight.dtype)
    real = gain / (divided.float() + shift)
    usable = real.isfinite() & (real > 0)
    return torch.where(usable, divided, weight), torch.where(usable, real, 1.0)


def divide_rows(weight: Quantized, scales: Tensor) -> Quantized:
    divided = storable(weight.scales / scales[:, None])
    return replace(weight, scales=divided, offsets=divided * weight.zero_points())


def _expert(layer: str) -> str | None:
    """Nothing is folded into an expert or out of one, since the router and the other experts would see it too."""
    return layer.rpartition(".")[0] if IN_EXPERT.match(layer) else None


def _candidate(block: nn.Module, name: str, its_input: Tensor, columns: int) -> Fold | None:
    module = block.get_submodule(name)
    weight = module.get_parameter("weight")
    channels = torch.arange(len(weight), device=weight.device)
    if weight.shape == (columns,):
        shift = next((shift for shift in (0.0, 1.0) if _scales_with_weight(module, its_input, shift)), None)
        return None if shift is None else Fold(name, channels, shift)
    if not isinstance(module, nn.Linear) or columns % len(weight):
        return None
    # In grouped-query attention, several heads in a row read the same value head.
    head = getattr(block.get_submodule(name.rpartition(".")[0]), "head_dim", len(weight))
    if len(weight) % head:
        return None
    return Fold(name, channels.view(-1, 1, head).expand(-1, columns // len(weight), -1).flatten(), None)


def _scales_with_weight(norm: nn.Module, x: Tensor, shift: float) -> bool:
    norm, x = copy.deepcopy(norm).float(), x.float()
    before = norm(x)
    for name, tensor in norm.named_parameters():
        tensor.copy_((tensor + shift) * 2 - shift if name == "weight" else tensor * 2)
    return bool((norm(x) - 2 * before).norm() < 1e-4 * before.norm())


def _holds(block: nn.Module, stage: Stage, fold: Fold, run: Callable[[], Tensor], x: Tensor, output: Tensor) -> bool:
    powers = torch.randint(-2, 3, (int(fold.channels.max()) + 1,), generator=torch.Generator().manual_seed(0))
    scales = (2.0**powers).to(x.device)
    restored: list[Tensor] = []

    def multiply(_: nn.Module, args: tuple[Tensor]) -> Tensor:
        restored.append(args[0] * scales[fold.channels].to(args[0].dtype))
        return restored[-1]

    with ExitStack() as hooks:
        producer = block.get_submodule(fold.producer)
        hooks.enter_context(producer.register_forward_hook(lambda _, __, y: y / scales.to(y.dtype)))
        for name in stage.layers:
            hooks.enter_context(block.get_submodule(name).register_forward_pre_hook(multiply))
        changed = run()
    return torch.equal(restored[0], x) and torch.equal(changed, output)
