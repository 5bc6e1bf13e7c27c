"""What-if quantization of single tensors. This is a model of the idea behind GPTQ and AWQ, not either algorithm."""

from typing import Literal, Self

import torch
from torch import Tensor, nn

from wq.engine.grids import extent
from wq.scheme import PER_ROW

STORED_BITS = 16  # of a scale, and of a protected weight


def quantize_asymmetric(x: Tensor, bits: int = 8, group_size: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """uint8 codes, the scale and an int32 zero point.

    `group_size` is None for one grid in all, -1 for one in each row, or a size that divides the last dimension;
    the scale and the zero point then are [..., groups].
    """
    if not 1 <= bits <= 8:
        raise ValueError(f"bits must be 1 to 8, not {bits}")
    if not _is_finite(x):
        raise ValueError("x must be finite and not empty")
    if group_size not in (None, PER_ROW) and (group_size <= 0 or x.shape[-1] % group_size):
        raise ValueError(f"group size {group_size} does not divide {x.shape[-1]}")
    top, values = 2**bits - 1, x.detach().float()
    groups = (
        values.flatten()
        if group_size is None
        else values.unflatten(-1, (1, -1) if group_size < 0 else (-1, group_size))
    )
    low, high = extent(groups)
    scale = high / top - low / top
    scale = torch.where(scale > 0, scale, 1.0)
    zero_point = (-low / scale).round().clamp(0, top)
    codes = ((groups / scale).round() + zero_point).clamp(0, top)
    return codes.byte().view(x.shape), scale[..., 0], zero_point[..., 0].int()


def dequantize(q: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """float32, in the shape of `q`."""
    scale, zero_point = torch.as_tensor(scale), torch.as_tensor(zero_point)
    groups = q.float().reshape(*scale.shape, -1)
    return ((groups - zero_point[..., None]) * scale[..., None]).view(q.shape)


class WeightQuantizerSim(nn.Module):
    """Symmetric groups along a weight's inputs. With method "awq", each group's most important channels stay exact."""

    qweight: Tensor  # int8 [rows, columns]
    scales: Tensor  # [rows, groups]
    importance: Tensor  # [columns]
    protected_mask: Tensor  # bool [rows, columns]
    protected_values: Tensor  # [rows, protected channels]

    def __init__(
        self,
        bits: int = 4,
        group_size: int = 32,
        method: Literal["gptq", "awq"] = "gptq",
        protect_ratio: float = 0.05,
        eps: float = 1e-8,
    ) -> None:
        super().__init__()
        if not 2 <= bits <= 8:
            raise ValueError(f"bits must be 2 to 8, not {bits}")
        if group_size < 1 or method not in ("gptq", "awq") or not 0 <= protect_ratio <= 1 or eps <= 0:
            raise ValueError("group_size and eps must be positive, method 'gptq' or 'awq', and protect_ratio 0 to 1")
        self.bits, self.group_size, self.method, self.protect_ratio, self.eps = (
            bits,
            group_size,
            method,
            protect_ratio,
            eps,
        )
        for name in ("qweight", "scales", "importance", "protected_mask", "protected_values"):
            self.register_buffer(name, None)

    def fit(self, weight: Tensor, activations: Tensor | None = None) -> Self:
        """weight: [rows, columns]. activations: [..., columns]."""
        if weight.ndim != 2 or not _is_finite(weight):
            raise ValueError("weight must be a finite matrix")
        weight, columns = weight.detach().to(torch.float32, copy=True), weight.shape[1]
        if activations is None:
            self.importance = weight.new_ones(columns)
        elif activations.shape[-1] != columns or not _is_finite(activations):
            raise ValueError(f"activations must be finite, with {columns} channels last")
        else:
            self.importance = activations.detach().to(weight).reshape(-1, columns).square().mean(0).sqrt()
        protected = self._protected_channels()
        self.protected_mask, self.protected_values = protected.expand_as(weight).clone(), weight[:, protected]
        weight[:, protected] = 0
        top, groups = 2 ** (self.bits - 1) - 1, self._grouped(weight)
        low, high = extent(groups)
        scales = (torch.maximum(high, -low) / top).clamp(min=self.eps)
        self.qweight = groups.div_(scales).round_().clamp_(-top, top).char().flatten(1)[:, :columns].contiguous()
        self.scales = scales[..., 0]
        return self

    def dequantize(self) -> Tensor:
        if self.qweight is None:
            raise RuntimeError("call fit first")
        weight = self._grouped(self.qweight).float().mul_(self.scales[..., None]).flatten(1)[:, : self.qweight.shape[1]]
        weight[:, self.protected_mask[0]] = self.protected_values
        return weight.contiguous()

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.dequantize().to(x.dtype))

    def mse(self, weight: Tensor) -> Tensor:
        return (self.dequantize() - weight.detach().float()).square().mean()

    def bits_per_weight(self) -> float:
        """With the scales, the protected weights and a bit for each channel to mark those."""
        marks = len(self.importance) if self.method == "awq" else 0
        extra = STORED_BITS * (self.scales.numel() + self.protected_values.numel()) + marks
        return self.bits + extra / self.qweight.numel()

    def _grouped(self, values: Tensor, fill: float = 0) -> Tensor:
        size = min(self.group_size, values.shape[-1])
        if missing := -values.shape[-1] % size:
            values = nn.functional.pad(values, (0, missing), value=fill)
        return values.unflatten(-1, (-1, size))

    def _protected_channels(self) -> Tensor:
        if self.method == "gptq":
            return torch.zeros_like(self.importance, dtype=torch.bool)
        groups = self._grouped(self.importance, -1)
        counts = [max(1, round(size * self.protect_ratio)) for size in (groups >= 0).sum(1).tolist()]
        ranks = groups.argsort(dim=1, descending=True, stable=True).argsort(1)
        return (ranks < ranks.new_tensor(counts)[:, None]).flatten()[: len(self.importance)]


def _is_finite(values: Tensor) -> bool:
    """An empty tensor is not. The extremes take a fraction of `isfinite`'s time, and carry any NaN."""
    return values.numel() > 0 and all(extreme.isfinite() for extreme in values.aminmax())
