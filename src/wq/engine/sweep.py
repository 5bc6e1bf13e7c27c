"""The inner loop: round a tile of columns with error feedback, under many candidate grids at once."""

from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

LANES = 32  # candidate grids, one per SIMD lane
WIDTH = 128  # lanes at once: of a few rows, or of many whose grids are already chosen
UNEVEN_LEVELS = 16
STEP = 4  # columns that take the errors of as many earlier ones in one pass over the lanes


class Swept(NamedTuple):
    losses: Tensor  # [rows, lanes]
    best: Tensor  # [rows, 1]: the lane with the least loss, to which the rest belongs
    codes: Tensor  # [rows, columns]
    errors: Tensor  # [rows, columns]: the weight less its quantized value

    @classmethod
    def empty(cls, rows: int, lanes: int, columns: int, device: torch.device | None = None) -> Swept:
        shapes = ((lanes, torch.float32), (1, torch.long), (columns, torch.uint8), (columns, torch.float32))
        return cls(*(torch.empty(rows, width, dtype=dtype, device=device) for width, dtype in shapes))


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
    """Column j is rounded from target_j + Σ_{k<j} error_k feedback_kj, at a loss of costs_j × (that − its level)².

    `scales` and `offsets` are [rows, LANES] or [rows, 1].
    """
    rows, columns = target.shape
    swept = Swept.empty(rows, scales.shape[1], columns)
    inputs = (tensor.contiguous().cpu().numpy() for tensor in (target, weight, feedback, costs, scales, offsets))
    allowed = torch.get_num_threads()
    numba.set_num_threads(threads := min(allowed, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != allowed:  # as Numba starts, it gives OpenMP all of the host's cores
        torch.set_num_threads(allowed)
    _sweep(threads, *inputs, np.float32(top), np.array(levels, np.float32), *(tensor.numpy() for tensor in swept))
    return Swept(*(tensor.to(target.device) for tensor in swept))


@numba.njit(parallel=True, cache=True)
def _sweep(threads, target, weight, feedback, *arrays):  # type: ignore[no-untyped-def]
    shares = _shares(feedback)
    for thread in numba.prange(threads):
        _sweep_rows(np.int64(thread), threads, target, weight, shares, *arrays)


@numba.njit
def _shares(feedback):  # type: ignore[no-untyped-def]
    """[column, earlier column], in whole steps. Without calibration nothing is fed back, and it has no entries."""
    size = len(feedback) + -len(feedback) % STEP
    shares, fed = np.zeros((size, size), np.float32), False
    for j in range(len(feedback)):
        for k in range(j):
            shares[j, k] = feedback[k, j]
            fed |= feedback[k, j] != 0
    return shares if fed else np.empty((size, 0), np.float32)


@numba.njit(fastmath=True, error_model="numpy")
def _sweep_rows(  # type: ignore[no-untyped-def]
    thread, threads, target, weight, shares, costs, scales, offsets, top, levels, losses, best, codes, errors
):
    (rows, columns), lanes = target.shape, scales.shape[1]
    # The rows' lanes lie end to end. Their count is no constant, or LLVM would unroll instead of vectorising.
    at_once = WIDTH // lanes
    width = at_once * lanes
    error = np.zeros((len(shares), width), np.float32)
    level = np.empty((columns, width), np.float32)
    # Separate arrays, or LLVM could not tell that they do not overlap.
    ahead = a, b, c, d = (
        np.empty(width, np.float32),
        np.empty(width, np.float32),
        np.empty(width, np.float32),
        np.empty(width, np.float32),
    )
    original = np.empty(width, np.float32)
    scale = np.empty(width, np.float32)
    offset = np.empty(width, np.float32)
    inverse = np.empty(width, np.float32)
    loss = np.empty(width, np.float32)
    end = rows * (thread + 1) // threads
    for first in range(rows * thread // threads, end, at_once):
        for index in range(at_once):
            row = min(first + index, end - 1)
            for lane in range(lanes):
                scale[index * lanes + lane], offset[index * lanes + lane] = scales[row, lane], offsets[row, lane]
        for lane in range(width):
            inverse[lane] = np.float32(1) / scale[lane] if scale[lane] else np.float32(0)
            loss[lane] = 0
        for j in range(columns):
            since, moved = np.uint64(j - j % STEP), ahead[j % STEP]
            if j == since:
                for step in range(STEP):
                    _spread(target, first, end, lanes, min(j + step, columns - 1), ahead[step])
                for k in range(0, min(j, shares.shape[1]), STEP):
                    for lane in range(width):
                        one, two, three, four = a[lane], b[lane], c[lane], d[lane]
                        for step in range(STEP):
                            earlier = np.uint64(k + step)
                            one += error[earlier, lane] * shares[since, earlier]
                            two += error[earlier, lane] * shares[since + np.uint64(1), earlier]
                            three += error[earlier, lane] * shares[since + np.uint64(2), earlier]
                            four += error[earlier, lane] * shares[since + np.uint64(3), earlier]
                        a[lane], b[lane], c[lane], d[lane] = one, two, three, four
            for k in range(np.int64(since), min(j, shares.shape[1])):
                share = shares[j, k]
                for lane in range(width):
                    moved[lane] += error[np.uint64(k), lane] * share
            _spread(weight, first, end, lanes, j, original)
            if len(levels):
                for lane in range(width):
                    twice, found = np.float32(2) * moved[lane] * inverse[lane], levels[0]
                    for step in range(1, UNEVEN_LEVELS):
                        found = levels[step] if twice > levels[step - 1] + levels[step] else found
                    level[j, lane] = found
            else:
                for lane in range(width):
                    level[j, lane] = min(max(np.rint((moved[lane] + offset[lane]) * inverse[lane]), np.float32(0)), top)
            cost = costs[j]
            for lane in range(width):
                value = scale[lane] * level[j, lane] - offset[lane]
                loss[lane] += cost * (moved[lane] - value) * (moved[lane] - value)
                error[j, lane] = original[lane] - value
        for index in range(min(at_once, end - first)):
            row, base, chosen, least = first + index, index * lanes, 0, loss[index * lanes]
            for lane in range(lanes):
                losses[row, lane] = found = loss[base + lane]
                chosen, least = (lane, found) if found < least else (chosen, least)
            best[row, 0] = chosen
            for j in range(columns):
                codes[row, j] = _code(level[j, base + chosen], levels)
                errors[row, j] = error[j, base + chosen]


@numba.njit(inline="always")
def _spread(matrix, first, end, lanes, column, into):  # type: ignore[no-untyped-def]
    if lanes == 1:
        for index in range(WIDTH):
            into[index] = matrix[min(first + index, end - 1), column]
    else:
        for index in range(WIDTH // LANES):
            entry = matrix[min(first + index, end - 1), column]
            # With the constant as its bound, or a signed index, this would store one lane at a time.
            for lane in range(np.uint64(lanes)):
                into[np.uint64(index * LANES) + lane] = entry


@numba.njit
def _code(level, levels):  # type: ignore[no-untyped-def]
    if not len(levels):
        return np.int32(level)
    below = 0
    for step in range(UNEVEN_LEVELS):
        below += levels[step] < level
    return np.int32(below)
