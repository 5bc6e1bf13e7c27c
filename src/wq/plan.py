"""Turns a recipe into a plan, from the config and the tokenizer alone: what would fail in hours is refused here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from wq.calibration.windows import Windows, calibration_windows
from wq.errors import Refused
from wq.formats import FORMATS, Format
from wq.formats.gptq import needs_plain_kernel
from wq.recipe import Gptq, Recipe
from wq.scheme import Scheme
from wq.selection import select_schemes
from wq.source.model import Model
from wq.source.repository import open_repository


@dataclass(frozen=True)
class Plan:
    command: str
    model: Model
    settings: Gptq  # with every default filled in
    schemes: dict[str, Scheme]  # by layer; the others stay as they are
    calibration: Windows
    seed: int
    device: torch.device

    @property
    def format(self) -> Format:
        return FORMATS[self.settings.format]

    @property
    def loader(self) -> str:
        loader = self.model.architecture.loader(self.format.name) or ""
        plain = loader == "gptqmodel" and any(map(needs_plain_kernel, self.schemes.values()))
        return "gptqmodel-torch" if plain else loader

    def input_paths(self) -> list[Path]:
        repository = self.model.repository
        files = ["config.json", *repository.weight_files, *self.model.side_files]
        return [repository.folder, *(repository.folder / name for name in files), *filter(None, [self.calibration.path])]

    def resolved_recipe(self) -> dict[str, Any]:
        """A recipe that makes the same artifact. Local inputs appear by name only."""
        samples, length = self.calibration.ids.shape
        data = self.calibration.identity["data"]
        return {
            "version": 1,
            "model": self.model.name,
            "revision": self.model.repository.commit,
            "calibration": {"data": data, "samples": samples, "seq_len": length, "seed": self.seed},
            self.command: self.settings.model_dump(exclude={"output", "max_kl"}),
        }


def make_plan(command: str, recipe: Recipe, device: torch.device, trust_remote_code: bool) -> Plan:
    settings: Gptq = getattr(recipe, command)
    model = open_source(recipe, trust_remote_code)
    if not model.architecture.loader(settings.format):
        working = " or ".join(model.architecture.loaders or ())
        raise Refused(f"no stock loader takes {model.config.model_type} as {settings.format}; use --format {working}")
    schemes, group_size = select_schemes(model.skeleton, settings)
    wanted = recipe.calibration
    calibration = calibration_windows(model, wanted.data, wanted.samples, wanted.seq_len, wanted.seed)
    settings = settings.model_copy(update={"group_size": group_size})
    return Plan(command, model, settings, schemes, calibration, wanted.seed, device)


def open_source(recipe: Recipe, trust_remote_code: bool) -> Model:
    model = Model(open_repository(recipe.model, recipe.revision), trust_remote_code)
    if model.quantization:
        method = model.quantization.get("quant_method", "an unnamed method")
        raise Refused(f"{model.name} is already quantized ({method}); give the model that it was made from")
    model.repository.weight_files  # noqa: B018  (refuses a repo that has none)
    blocks = model.skeleton.blocks.named_parameters()
    if experts := next((name for name, tensor in blocks if tensor.ndim == 3 and "expert" in name), None):
        raise Refused(f"{model.name} is a mixture of experts ({experts}), which wq cannot quantize")
    return model
