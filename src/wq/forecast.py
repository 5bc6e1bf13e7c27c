"""The memory, disk and time that a run will take, from the model's config."""

import time
from collections import Counter
from dataclasses import dataclass

import torch

from wq.architectures import IN_EXPERT, fused_set
from wq.engine import allocation
from wq.engine.efforts import Effort
from wq.evaluate import check
from wq.machine import fast_arithmetic, linear
from wq.ranks import Ranks
from wq.source.model import Model
from wq.source.skeleton import Layer

LIBRARY_BYTES = 1100 * 10**6  # torch, transformers and the stock loaders, once imported
START_SECONDS = 15
# Fitted on a CPU, and guessed for a GPU: a pass's time over that of its products, and a core's time for a weight.
OVERHEAD = 1.7
SWEEP_SECONDS = {"cpu": 1e-7, "cuda": 4e-9}


@dataclass(frozen=True)
class Work:
    model: Model
    windows: tuple[int, ...]  # how many, and how long; none without calibration
    effort: Effort
    device: torch.device
    native: bool
    students: int = 1
    sizing: bool = False

    @property
    def memory(self) -> int:
        """At the peak, on the device. Other backends hold the whole model."""
        skeleton, item = self.model.skeleton, self._item
        table = skeleton.model.get_input_embeddings().weight.numel() * item
        block, stages = sum(one.rows * one.columns for one in self._block), self._stages
        phases = [3 * table + block * item, 24 * max(rows * columns for rows, columns in stages)]
        if self.windows and self.native:
            moments = sum(4 * columns**2 for _, columns in stages)
            solving = max(20 * columns**2 + 18 * rows * columns for rows, columns in stages)
            # While one student is solved, each of the others holds its own H and both halves of its drift.
            each = max(4 * columns * (columns + 2 * min(rows, columns)) for rows, columns in stages)
            waiting = (self.students - 1) * each
            phases.append(block * (item + (item + 1) * self.students) + moments + solving + waiting)
        elif self.windows:
            phases.append(2 * skeleton.parameter_count)
        return max(phases) + (LIBRARY_BYTES if self.device.type == "cpu" else 0)

    @property
    def activation_bytes(self) -> int:
        """On disk."""
        if not self.windows or not self.native:
            return 0
        effort, (count, length), blocks = self.effort, self.windows, len(self.model.skeleton.blocks)
        window = length * self.model.config.get_text_config().hidden_size * self._item
        walking = 2 * (count + effort.paired(count) * self.students) // Ranks.current().count
        backward = count // Ranks.current().count if effort.sensitive else min(count, allocation.WINDOWS) * self.sizing
        return window * max(walking, (blocks + 3) * backward)

    @property
    def seconds(self) -> int | None:
        """Rough, and only for wq's own engine. Times a few products."""
        if not self.native:
            return None
        skeleton, blocks = self.model.skeleton, len(self.model.skeleton.blocks)
        config = self.model.config.get_text_config()
        experts = max(map(len, skeleton.experts.values()), default=1)
        reached = getattr(config, "num_experts_per_tok", experts) / experts
        forward = sum(
            2 * one.rows * one.columns * (reached if IN_EXPERT.match(one.name) else 1) for one in skeleton.layers
        )
        head = 2 * skeleton.model.get_output_embeddings().weight.numel()
        checked = check.window_count(skeleton.parameter_count) * check.WINDOW_LENGTH
        products, factors = 3 * checked * (forward + head), 0.0
        if self.windows:
            effort, (count, length) = self.effort, self.windows
            moments = blocks * sum(columns**2 for _, columns in self._stages) * reached
            passes = effort.tokens_read(count, length) / length * (forward + moments)
            passes += effort.paired(count) * self.students * (forward + 2 * moments)
            backward = count * effort.sensitive + min(count, allocation.WINDOWS) * self.sizing
            products += length * (passes + backward * (3 * forward + moments + 3 * head)) / Ranks.current().count
            factors = blocks * self.students * sum(columns**3 + 4 * rows * columns**2 for rows, columns in self._stages)
        weights = sum(one.rows * one.columns for one in skeleton.layers) * self.students
        cores = torch.get_num_threads() if self.device.type == "cpu" else 1
        sweeping = weights * SWEEP_SECONDS.get(self.device.type, SWEEP_SECONDS["cpu"]) / cores
        dtype = fast_arithmetic(self.device, self.model.dtype).products
        multiplying = products / _rate(self.device, dtype) + factors / _rate(self.device, torch.float32)
        return round(START_SECONDS + OVERHEAD * multiplying + sweeping)

    @property
    def _item(self) -> int:
        return fast_arithmetic(self.device, self.model.dtype).activations.itemsize

    @property
    def _block(self) -> list[Layer]:
        """The largest one's layers."""
        sizes: Counter[int] = Counter()
        for layer in self.model.skeleton.layers:
            sizes[layer.block] += layer.rows * layer.columns
        ((largest, _),) = sizes.most_common(1)
        return [layer for layer in self.model.skeleton.layers if layer.block == largest]

    @property
    def _stages(self) -> list[tuple[int, int]]:
        """Their rows and columns."""
        rows: Counter[tuple[tuple[str, ...], int]] = Counter()
        for layer in self._block:
            rows[fused_set(layer.name), layer.columns] += layer.rows
        return [(count, columns) for (_, columns), count in rows.items()]


def _rate(device: torch.device, dtype: torch.dtype) -> float:
    """Floating-point operations in a second."""
    side, times = 1024 if device.type == "cpu" else 8192, []
    matrix = torch.ones(side, side, dtype=dtype, device=device)
    for _ in range(5):
        start = time.perf_counter()
        linear(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)
