"""GGUF files. All the types of one run share a conversion and a calibration pass."""

import shutil
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wq import memory, runtimes
from wq.backends.native_gguf import GgufSolver, Solved
from wq.engine.efforts import GGUF_EFFORTS
from wq.errors import GateFailed, Refused
from wq.evaluate.gguf_check import check_conversion, check_gguf
from wq.forecast import Work
from wq.gguf_file.header import FLOAT_TYPES, GgufFile
from wq.gguf_file.imatrix import write_imatrix
from wq.hashing import hash_file
from wq.jobs import Job, gguf_sizes
from wq.jobs.gguf_source import ConvertedSource, ModelSource
from wq.llama import quantize as llama_quantize
from wq.llama.ollama import modelfile
from wq.llama.programs import LlamaCpp, find_llama_cpp, given_llama_cpp
from wq.llama.source import PIN
from wq.llama.vocabulary import check_vocabulary, needed_metadata
from wq.recipe import Gguf, Options, Recipe
from wq.record import Record


class GgufJob(Job):
    settings: Gguf

    def __init__(self, recipe: Recipe, options: Options, device: torch.device) -> None:
        self.settings = settings = recipe.gguf
        self.device = device
        self.imatrix = Path(settings.imatrix).expanduser() if settings.imatrix else None
        is_gguf = recipe.model.lower().endswith(".gguf")
        wanted = None if self.imatrix or recipe.calibration.data.lower() == "none" else recipe.calibration
        _require_consistent(recipe, is_gguf, wanted is not None)
        self.source = ConvertedSource(recipe.model, wanted) if is_gguf else ModelSource(recipe, options, wanted)
        self.calibrated = wanted is not None
        self._llama_folder = options.llama_cpp
        given = given_llama_cpp(options.llama_cpp, torch.get_num_threads())
        llama_quantize.require_known_types(given, settings, self.calibrated or bool(self.imatrix))
        self.types = self._name_outputs()
        self.outputs = list(self.types)
        self.model, self.windows = self.source.model, self.source.windows.ids if self.source.windows else None
        shape, native = () if self.windows is None else tuple(self.windows.shape), settings.backend == "native"
        effort, sizing = GGUF_EFFORTS[settings.effort], bool(settings.target_size)
        self.work = Work(self.model, shape, effort, device, native, len(self.types), sizing) if self.model else None

    @cached_property
    def llama(self) -> LlamaCpp:
        """Only now, since it may have to be built, and bad input should not wait for that."""
        return find_llama_cpp(self._llama_folder, torch.get_num_threads())

    def input_paths(self) -> list[Path]:
        return [*self.source.paths(), *filter(None, [self.imatrix])]

    def inputs(self, output: Path) -> Any:
        imatrix = self.imatrix and hash_file(self.imatrix)
        return [self.source.fingerprint(), imatrix, self._deciding(output)]

    def disk_needed(self) -> tuple[int, int]:
        """The work is the 16-bit file, and the bytes that replace llama.cpp's."""
        outputs = self.source.weight_count * sum(nominal_bits(kind) for kind in self.types.values()) // 8
        solving = outputs + self.work.activation_bytes if self.work and self.work.native else 0
        return outputs, self.source.disk_needed() + solving

    def preview(self, work: Path) -> dict[Path, dict[str, Any]]:
        source, previews = GgufFile(self.source.as_hollow_gguf(work)), {}
        for path, plan in self._plan_types(source, self.outputs, self._planning_imatrix(source, work)).items():
            matrices = {name: kind for name, kind in plan.tensors.items() if len(source.tensors[name].shape) > 1}
            quantized = {name: kind for name, kind in matrices.items() if kind not in FLOAT_TYPES}
            size, types = gguf_sizes.file_size(source, plan.tensors), dict(Counter(quantized.values()))
            if self.settings.target_size:
                budget, _ = gguf_sizes.budget(source, plan.tensors, {name: [] for name in quantized}, self.settings)
                size, types = budget.expected_size, {"chosen by --target-size": len(quantized)}
            previews[path] = {
                "format": "gguf",
                "bytes": size,
                "source_bytes": self.source.size(),
                "types": types,
                "unquantized": [name for name in matrices if name not in quantized],
                "fallbacks": [] if self.settings.target_size else plan.fallbacks,
            }
        return previews

    def gate(self, record: Record) -> None:
        super().gate(record)
        if self.settings.strict and (fallbacks := record["weights"]["fallbacks"]):
            raise _strict_failure(fallbacks)

    def companions(self, output: Path) -> dict[Path, str]:
        if not self.settings.wants_modelfile:
            return {}
        return {output.with_suffix(".Modelfile"): modelfile(output.name, self.source.model)}

    def make(self, staged: dict[Path, Path], work: Path) -> dict[Path, Record]:
        llama, settings, model = self.llama, self.settings, self.source.model
        source, reference = self.source.open(llama, work, self.device)
        imatrix = self._planning_imatrix(source, work)
        plans = self._plan_types(source, list(staged), imatrix)
        metadata = needed_metadata(llama, model, source) if model else []
        if model:
            check_conversion(reference, source)
        solver = GgufSolver(model, source, work, self.device) if model and settings.backend == "native" else None
        if settings.target_size:
            assert solver and model and self.windows is not None
            ((path, plan),) = plans.items()
            budget, names = gguf_sizes.budget(source, plan.tensors, solver.modules_by_tensor(), settings)
            chosen = budget.spend(model, self.windows, work, self.device)
            settings = gguf_sizes.with_types(settings, dict(zip(names, chosen, strict=True)))
            plans[path] = llama_quantize.plan_types(llama, source.path, self.types[path], settings, imatrix)
        memory.release()

        solved = {path: Solved(plans[path].tensors) for path in staged}
        if solver:
            solver.solve(list(solved.values()), self.windows, settings.effort)
            if imatrix:
                self._write_imatrix(imatrix, source, solver.importance)
            memory.release()
        elif imatrix and self.calibrated:
            self.source.measure_imatrix(llama, source.path, imatrix)

        records = {}
        for path, staged_path in staged.items():
            llama_quantize.quantize(llama, source.path, staged_path, self.types[path], settings, imatrix, metadata)
            if settings.target_size:
                self.require_size(staged_path.stat().st_size, budget.target)
            plain_kl = None
            if solved[path].parts:
                plain_kl = reference.measure(staged_path, "Measuring llama.cpp's own rounding")["kl"]
                solved[path].write_into(staged_path)
            file = GgufFile(staged_path)
            if model:
                check_vocabulary(llama, model, file)
            records[path] = {
                "format": "gguf",
                "loader": "llama.cpp",
                **self.source.record("gguf", self._deciding(path)),
                "weights": self._account(file, plans[path]),
                "backend": {"native_tensors": len({placement.name for placement, _, _ in solved[path].parts})},
                "check": check_gguf(reference, file, source, plain_kl),
                "versions": {"llama.cpp": llama.version, **({"converter": PIN["commit"]} if model else {})},
            }
            if solver and self.work and (calibration := records[path]["calibration"]):
                read = self.work.effort.tokens_read(*self.work.windows)
                calibration["tokens_used"] = min(calibration["tokens_used"], read)
            self.gate(records[path])
        return records

    def _plan_types(
        self, source: GgufFile, outputs: list[Path], imatrix: Path | None
    ) -> dict[Path, llama_quantize.TypePlan]:
        settings = self.settings
        plans = {
            path: llama_quantize.plan_types(self.llama, source.path, self.types[path], settings, imatrix)
            for path in outputs
        }
        fallbacks = [entry for plan in plans.values() for entry in plan.fallbacks]
        if settings.strict and fallbacks and not settings.target_size:
            raise _strict_failure(fallbacks)
        return plans

    def _name_outputs(self) -> dict[Path, str]:
        types, given = list(dict.fromkeys(self.settings.type)), Path(self.settings.output or ".")
        if given.suffix.lower() != ".gguf":
            return {
                given / f"{self.source.short_name}-{self.settings.target_size or kind}.gguf": kind for kind in types
            }
        if len(types) > 1:
            raise Refused(f"with several types, -o is a folder, and {given} is named like a file")
        return {given: types[0]}

    def _deciding(self, output: Path) -> dict[str, Any]:
        return self.settings.deciding() | {"type": self.types[output]}

    def _planning_imatrix(self, source: GgufFile, work: Path) -> Path | None:
        """Types depend on whether there is an importance matrix, so a flat one stands in for the real one."""
        path = work / llama_quantize.IMATRIX_NAME
        if self.imatrix:
            shutil.copyfile(self.imatrix, path)
        elif self.calibrated:
            self._write_imatrix(path, source, {})
        return path if path.exists() else None

    def _write_imatrix(self, path: Path, source: GgufFile, measured: dict[str, np.ndarray]) -> None:
        matrices = {name: entry.shape for name, entry in source.tensors.items() if len(entry.shape) > 1}
        flat = {name: np.ones((int(np.prod(shape[:-2])), shape[-1])) for name, shape in matrices.items()}
        windows = self.source.windows
        name, shape = (windows.identity["data"], windows.ids.shape) if windows else ("none", (1, 1))
        write_imatrix(path, flat | measured, name, shape)

    def _account(self, file: GgufFile, plan: llama_quantize.TypePlan) -> dict[str, Any]:
        tensors = file.tensors.values()
        return {
            "source_bytes": self.source.size(),
            "bytes": file.path.stat().st_size,
            "bits_per_weight": round(8 * sum(entry.size for entry in tensors) / file.header.weight_count, 3),
            "tensors_by_type": dict(Counter(entry.type for entry in tensors).most_common()),
            "fallbacks": plan.fallbacks,
        }


def _require_consistent(recipe: Recipe, source_is_gguf: bool, calibrated: bool) -> None:
    settings, native = recipe.gguf, recipe.gguf.backend == "native"
    if settings.fold:
        raise Refused("--fold is not for GGUF, whose tensors must stay the converter's; use wq awq")
    if native and source_is_gguf:
        raise Refused("the native backend needs the Hugging Face model; for a GGUF source use --backend llama.cpp")
    if native and settings.imatrix:
        raise Refused("the native backend measures more than an importance matrix holds; use --backend llama.cpp")
    if settings.imatrix and not Path(settings.imatrix).expanduser().is_file():
        raise Refused(f"{settings.imatrix}: no such file")
    if source_is_gguf and recipe.adapter:
        raise Refused("an adapter can only be merged into a Hugging Face model, not into a GGUF")
    if (settings.target_size or settings.effort != "fast") and not (native and calibrated):
        raise Refused("--target-size and --effort need the native backend, and calibration")
    if settings.target_size and settings.type[1:]:
        raise Refused("--target-size makes one file, so give at most one --type")
    if (runtime := runtimes.NAMES.get(settings.runtime or "")) and (why := runtimes.verdicts("gguf")[runtime]):
        raise Refused(f"{runtime} would not take a GGUF: {why}; use wq gptq or wq awq")


def nominal_bits(file_type: str) -> int:
    """Rounded well up, since some tensors get larger types."""
    digits = "".join(filter(str.isdigit, file_type.partition("_")[0]))
    return int(digits or 16) + (3 if "Q" in file_type else 0)


def _strict_failure(fallbacks: list[dict[str, Any]]) -> GateFailed:
    first = fallbacks[0]
    return GateFailed(
        f"--strict: {len(fallbacks)} tensors fall back to another type, such as {first['tensor']} "
        f"({first['wanted']} to {first['type']}: {first['why']})"
    )
