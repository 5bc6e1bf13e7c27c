"""A safetensors checkpoint, for `gptq`, `awq` and `ptq`."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from wq import memory
from wq.backends import llm_awq, load_backend
from wq.card import inherited_metadata, write_card
from wq.engine.efforts import EFFORTS
from wq.evaluate.check import check_checkpoint, check_windows
from wq.forecast import Work
from wq.hashing import hash_file
from wq.jobs import Job, checkpoint_sizes, resolved_recipe
from wq.package import package
from wq.plan import Plan, make_plan
from wq.recipe import Options, Recipe
from wq.record import Record
from wq.shards import SHARD_BYTES


class CheckpointJob(Job):
    def __init__(self, command: str, recipe: Recipe, options: Options, device: torch.device) -> None:
        self.plan = plan = make_plan(command, recipe, options, device)
        self.settings = settings = plan.settings
        self.outputs = [Path(settings.output or f"{plan.model.short_name}-{command}")]
        self.model, self.windows = plan.model, plan.calibration.ids if plan.calibration else None
        shape, native = () if self.windows is None else tuple(self.windows.shape), settings.backend == "native"
        self.work = Work(plan.model, shape, EFFORTS[settings.effort], device, native, sizing=bool(settings.target_size))
        if settings.backend == "llm-awq" and not settings.loaded_file:
            llm_awq.require_runnable(plan)
        if settings.target_size:
            checkpoint_sizes.budget(plan, plan.model.outline)  # refuses one that cannot be met
        self._check_windows = check_windows(plan.model)
        self._card_metadata = inherited_metadata(plan.model)

    def input_paths(self) -> list[Path]:
        plan = self.plan
        files = (plan.calibration.path if plan.calibration else None, plan.settings.loaded_file)
        return [*plan.model.paths(), *filter(None, files)]

    def inputs(self, output: Path) -> Any:
        plan = self.plan
        data = plan.calibration and plan.calibration.fingerprint()
        file = plan.settings.loaded_file and hash_file(plan.settings.loaded_file)
        return [plan.model.fingerprint(), data, file, plan.command, plan.settings.deciding()]

    def disk_needed(self) -> tuple[int, int]:
        plan = self.plan
        layers = [layer for layer in plan.model.skeleton.layers if layer.name in plan.schemes]
        counts = {layer.name: layer.rows * layer.columns for layer in layers}
        untouched = (plan.model.skeleton.parameter_count - sum(counts.values())) * plan.model.dtype.itemsize
        packed = sum(count * (plan.schemes[name].bits + 1) // 8 for name, count in counts.items())
        work = packed + self.work.activation_bytes if self.work else 0
        return untouched + packed + min(untouched + packed, SHARD_BYTES), work

    def preview(self, work: Path) -> dict[Path, dict[str, Any]]:
        plan, model = self.plan, self.plan.model
        if plan.settings.target_size:
            size = checkpoint_sizes.budget(plan, model.outline).expected_size
            types = {"chosen by --target-size": len(plan.schemes)}
        else:
            size = checkpoint_sizes.weights_size(plan, model.outline, plan.schemes)
            types = dict(Counter(map(str, plan.schemes.values())))
        left = [name for name in model.skeleton.linear_names() if name not in plan.schemes]
        facts = {"format": plan.format.name, "bytes": size, "source_bytes": model.outline.files.size, "types": types}
        recipe = resolved_recipe(model, plan.calibration, plan.command, plan.settings.deciding())
        return {self.outputs[0]: {**facts, "unquantized": [model.skeleton.embedding_name, *left], "recipe": recipe}}

    def make(self, staged: dict[Path, Path], work: Path) -> dict[Path, Record]:
        model = self.plan.model
        ((output, folder),) = staged.items()
        model.checkpoint.require_finite()
        memory.release()
        plan = self._sized(work) if self.plan.settings.target_size else self.plan
        notes: dict[str, Any] = {}
        weights = package(plan, load_backend(str(plan.settings.backend)).quantize(plan, work, notes), folder)
        if plan.settings.target_size:
            self.require_size(weights["bytes"], plan.settings.target_bytes(model.skeleton.parameter_count))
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
        write_card(folder, model, self._card_metadata, record)
        return {output: record}

    def _sized(self, work: Path) -> Plan:
        plan = self.plan
        assert plan.calibration
        budget = checkpoint_sizes.budget(plan, plan.model.checkpoint)
        chosen = budget.spend(plan.model, plan.calibration.ids, work, plan.device)
        schemes = {name: scheme for unit, scheme in zip(budget.units, chosen, strict=True) for name in unit.modules}
        return replace(plan, schemes={name: schemes[name] for name in plan.schemes})
