"""A safetensors checkpoint, for `gptq`, `awq` and `ptq`."""

from pathlib import Path
from typing import Any

import torch

from wq import memory
from wq.backends import llm_awq, load_backend
from wq.evaluate.check import check_checkpoint, check_windows
from wq.formats.shards import SHARD_BYTES
from wq.hashing import hash_file
from wq.jobs import Job
from wq.package import package
from wq.plan import make_plan
from wq.recipe import Options, Recipe
from wq.record import Record, resolved_recipe


class CheckpointJob(Job):
    def __init__(self, command: str, recipe: Recipe, options: Options, device: torch.device) -> None:
        self.plan = plan = make_plan(command, recipe, options, device)
        self.outputs = [Path(plan.settings.output or f"{plan.model.short_name}-{command}")]
        self.max_kl = plan.settings.max_kl
        if plan.settings.backend == "llm-awq" and not plan.settings.loaded_file:
            llm_awq.installation()
        self._check_windows = check_windows(plan.model)

    def input_paths(self) -> list[Path]:
        plan = self.plan
        files = (plan.calibration.path if plan.calibration else None, plan.settings.loaded_file)
        return [*plan.model.paths(), *filter(None, files)]

    def inputs(self, output: Path) -> Any:
        plan = self.plan
        data = plan.calibration and plan.calibration.fingerprint()
        file = plan.settings.loaded_file and hash_file(plan.settings.loaded_file)
        return [plan.model.fingerprint(), data, file, plan.command, plan.settings.deciding()]

    def disk_needed(self) -> int:
        plan = self.plan
        layers = [layer for layer in plan.model.skeleton.layers if layer.name in plan.schemes]
        counts = {layer.name: layer.rows * layer.columns for layer in layers}
        untouched = (plan.model.skeleton.parameter_count - sum(counts.values())) * plan.model.dtype.itemsize
        size = untouched + sum(count * (plan.schemes[name].bits + 1) // 8 for name, count in counts.items())
        return size + min(size, SHARD_BYTES)

    def make(self, staged: dict[Path, Path], work: Path) -> dict[Path, Record]:
        plan, model = self.plan, self.plan.model
        ((output, folder),) = staged.items()
        model.checkpoint.require_finite()
        memory.release()
        notes: dict[str, Any] = {}
        weights = package(plan, load_backend(str(plan.settings.backend)).quantize(plan, work, notes), folder)
        memory.release()
        record = {
            "format": plan.format.name,
            "loader": plan.loader,
            **model.identities(),
            "recipe": resolved_recipe(model, plan.calibration, plan.command, plan.settings.deciding()),
            "calibration": plan.calibration and plan.calibration.record(),
            "weights": weights,
            "backend": notes,
            "check": check_checkpoint(folder, plan.loader, model, plan.schemes, self._check_windows, plan.device),
        }
        return {output: record}
