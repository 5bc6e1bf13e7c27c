"""The sweep for a GPU. Each program takes one row, with its candidate grids across the threads of a warp."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wq.engine.sweep import LANES, Swept


def sweep_tile(
    target: Tensor,
    weight: Tensor,
    feedback: Tensor,
    costs: Tensor,
    scales: Tensor,
    offsets: Tensor,
    top: int,
    levels: tuple[int, ...] = (),
) -> Swept:
    """As `wq.engine.sweep.sweep_tile`."""
    (rows, columns), lanes = target.shape, scales.shape[1]
    swept = Swept.empty(rows, LANES, columns, target.device)
    scales, offsets = scales.expand(-1, LANES), offsets.expand(-1, LANES)
    tensors = (target, weight, feedback.triu(1), costs, scales, offsets, _table(levels, target.device))
    inputs = (tensor.contiguous() for tensor in tensors)
    width = triton.next_power_of_2(columns)
    kernel[(rows,)](*inputs, *swept, columns, float(top), WIDTH=width, LANES=LANES, LEVELS=len(levels), num_warps=1)
    return swept._replace(losses=swept.losses[:, :lanes], best=swept.best.clamp_(max=lanes - 1))


def _table(levels: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(levels, dtype=torch.float32, device=device) if levels else torch.empty(1, device=device)


@triton.jit
def kernel(  # type: ignore[no-untyped-def]
    target, weight, feedback, costs, scales, offsets, levels, losses, best, codes, errors, columns, top,
    WIDTH: tl.constexpr, LANES: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    row, lane, column = tl.program_id(0).to(tl.int64), tl.arange(0, LANES), tl.arange(0, WIDTH)
    inside, entries = column < columns, row * columns + column
    scale, offset = tl.load(scales + row * LANES + lane), tl.load(offsets + row * LANES + lane)
    inverse = tl.where(scale != 0, 1 / tl.where(scale != 0, scale, 1.0), 0.0)
    loss = tl.zeros([LANES], tl.float32)
    # [columns, lanes]: what each column is to be rounded from, and once it has been, its code.
    state = tl.load(target + entries, inside, 0.0)[:, None] + loss[None, :]
    for j in range(columns):
        current = column[:, None] == j
        moved = tl.sum(tl.where(current, state, 0.0), 0)
        if LEVELS:
            code = tl.zeros([LANES], tl.float32)
            for step in tl.static_range(1, LEVELS):
                code += tl.where(2 * moved * inverse > tl.load(levels + step - 1) + tl.load(levels + step), 1.0, 0.0)
            value = scale * tl.load(levels + code.to(tl.int32)) - offset
        else:
            code = tl.minimum(tl.maximum(tl.floor((moved + offset) * inverse + 0.5), 0.0), top)
            value = scale * code - offset
        loss += tl.load(costs + j) * (moved - value) * (moved - value)
        shares = tl.load(feedback + j * columns + column, inside, 0.0)
        error = tl.load(weight + row * columns + j) - value
        state = tl.where(current, code[None, :], state + shares[:, None] * error[None, :])

    chosen = tl.argmin(loss, 0)
    kept = tl.sum(tl.where(lane[None, :] == chosen, state, 0.0), 1)
    level = kept
    if LEVELS:
        level = tl.load(levels + kept.to(tl.int32), inside, 0.0)
    values = tl.load(scales + row * LANES + chosen) * level - tl.load(offsets + row * LANES + chosen)
    tl.store(losses + row * LANES + lane, loss)
    tl.store(best + row, chosen.to(tl.int64))
    tl.store(codes + entries, kept.to(tl.int32).to(tl.uint8), inside)
    tl.store(errors + entries, tl.load(weight + entries, inside, 0.0) - values, inside)
