"""GGUF files. All the types of one run share a conversion and a calibration pass."""

import shutil
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wq import memory
from wq.backends.native_gguf import Solved, solve_files
from wq.errors import GateFailed, Refused
from wq.evaluate.check import check_windows
from wq.evaluate.gguf_check import Reference, check_conversion, check_gguf
from wq.gguf_file.header import GgufFile
from wq.gguf_file.imatrix import write_imatrix
from wq.hashing import hash_file
from wq.jobs import Job
from wq.jobs.gguf_source import ConvertedSource, ModelSource
from wq.llama import quantize as llama_quantize
from wq.llama.ollama import modelfile
from wq.llama.programs import LlamaCpp, find_llama_cpp, given_llama_cpp
from wq.llama.source import PIN
from wq.llama.vocabulary import check_vocabulary, needed_metadata
from wq.recipe import Options, Recipe
from wq.record import Record


class GgufJob(Job):
    def __init__(self, recipe: Recipe, options: Options, device: torch.device) -> None:
        self.settings = settings = recipe.gguf
        self.device, self.max_kl = device, settings.max_kl
        self.imatrix = Path(settings.imatrix).expanduser() if settings.imatrix else None
        is_gguf = recipe.model.lower().endswith(".gguf")
        self._require_consistent(is_gguf)
        if is_gguf and recipe.adapter:
            raise Refused("an adapter can only be merged into a Hugging Face model, not into a GGUF")
        wanted = None if self.imatrix or recipe.calibration.data.lower() == "none" else recipe.calibration
        self.source = ConvertedSource(recipe.model, wanted) if is_gguf else ModelSource(recipe, options, wanted)
        self.calibrated = wanted is not None
        self._llama_folder = options.llama_cpp
        given = given_llama_cpp(options.llama_cpp, torch.get_num_threads())
        llama_quantize.require_known_types(given, settings, self.calibrated or bool(self.imatrix))
        self.types = self._name_outputs()
        self.outputs = list(self.types)

    @cached_property
    def llama(self) -> LlamaCpp:
        """Only now, since it may have to be built, and bad input should not wait for that."""
        return find_llama_cpp(self._llama_folder, torch.get_num_threads())

    def input_paths(self) -> list[Path]:
        return [*self.source.paths(), *filter(None, [self.imatrix])]

    def inputs(self, output: Path) -> Any:
        imatrix = self.imatrix and hash_file(self.imatrix)
        return [self.source.fingerprint(), imatrix, self._deciding(output)]

    def disk_needed(self) -> int:
        """The 16-bit file, and each output twice: llama.cpp's bytes, and those that replace them."""
        bits = sum(nominal_bits(kind) for kind in self.types.values())
        copies = 2 if self.settings.backend == "native" else 1
        return self.source.disk_needed() + self.source.weight_count * copies * bits // 8

    def gate(self, record: Record) -> None:
        super().gate(record)
        if self.settings.strict and (fallbacks := record["weights"]["fallbacks"]):
            raise _strict_failure(fallbacks)

    def companions(self, output: Path) -> dict[Path, str]:
        return (
            {output.with_suffix(".Modelfile"): modelfile(output.name, self.source.model)}
            if self.settings.ollama
            else {}
        )

    def make(self, staged: dict[Path, Path], work: Path) -> dict[Path, Record]:
        llama, settings, model = self.llama, self.settings, self.source.model
        source = GgufFile(self.source.as_gguf(work))
        imatrix = self._planning_imatrix(source, work)
        plans = {
            path: llama_quantize.plan_types(llama, source.path, self.types[path], settings, imatrix) for path in staged
        }
        if settings.strict and (fallbacks := [entry for plan in plans.values() for entry in plan.fallbacks]):
            raise _strict_failure(fallbacks)
        if model:
            metadata = needed_metadata(llama, model, source, work)
            reference = Reference.of_model(llama, model, check_windows(model), self.device, work / "reference")
            check_conversion(reference, source)
        else:
            metadata, reference = [], Reference.of_gguf(llama, source, work / "reference")
        memory.release()

        solved: dict[Path, Solved] = {}
        if model and settings.backend == "native":
            solved = {path: Solved(plans[path].tensors, work / self.types[path]) for path in staged}
            windows = self.source.windows
            solve_files(model, source, list(solved.values()), windows.ids if windows else None, self.device)
            memory.release()
        elif imatrix and self.calibrated:
            self.source.measure_imatrix(llama, source.path, imatrix)

        records = {}
        for path, staged_path in staged.items():
            if imatrix and path in solved:
                self._write_imatrix(imatrix, source, solved[path].importance)
            llama_quantize.quantize(llama, source.path, staged_path, self.types[path], settings, imatrix, metadata)
            plain_kl = None
            if path in solved and solved[path].names:
                plain_kl = reference.measure(staged_path, "Measuring llama.cpp's own rounding")["kl"]
                solved[path].write_into(staged_path)
            file = GgufFile(staged_path)
            if model:
                check_vocabulary(llama, model, file, work)
            records[path] = {
                "format": "gguf",
                "loader": "llama.cpp",
                **self.source.record("gguf", self._deciding(path)),
                "weights": self._account(file, plans[path]),
                "backend": {"native_tensors": len(solved[path].names) if path in solved else 0},
                "check": check_gguf(reference, file, source, plain_kl),
                "versions": {"llama.cpp": llama.version, **({"converter": PIN["commit"]} if model else {})},
            }
            self.gate(records[path])
        return records

    def _require_consistent(self, source_is_gguf: bool) -> None:
        if self.settings.fold:
            raise Refused("--fold is not for GGUF, whose tensors must stay the converter's; use wq awq")
        if self.settings.backend == "native" and source_is_gguf:
            raise Refused("the native backend needs the Hugging Face model; for a GGUF source use --backend llama.cpp")
        if self.imatrix and self.settings.backend == "native":
            raise Refused("the native backend measures more than an importance matrix holds; use --backend llama.cpp")
        if self.imatrix and not self.imatrix.is_file():
            raise Refused(f"{self.imatrix}: no such file")

    def _name_outputs(self) -> dict[Path, str]:
        types, given = list(dict.fromkeys(self.settings.type)), Path(self.settings.output or ".")
        if given.suffix.lower() != ".gguf":
            return {given / f"{self.source.short_name}-{kind}.gguf": kind for kind in types}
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
