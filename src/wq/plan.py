"""Turns a recipe into a plan, from the config and the tokenizer alone: what would fail in hours is refused here."""

from dataclasses import dataclass

import torch

from wq.calibration.windows import Windows, calibration_windows
from wq.combinations import choose, choose_format
from wq.errors import Refused
from wq.formats import FORMATS, Format
from wq.formats.gptq import needs_plain_kernel
from wq.recipe import Options, Packed, Recipe
from wq.scheme import Scheme
from wq.selection import select_schemes
from wq.source.model import Model, open_source


@dataclass(frozen=True)
class Plan:
    command: str
    model: Model
    settings: Packed  # with every default filled in
    format: Format
    schemes: dict[str, Scheme]  # by layer; the others stay as they are
    calibration: Windows | None
    device: torch.device

    @property
    def loader(self) -> str:
        loader = self.model.architecture.loader(self.format.name) or ""
        if loader == "gptqmodel" and any(map(needs_plain_kernel, self.schemes.values())):
            return "gptqmodel-torch"
        on_cpu = self.format.loads_on_cpu and all(scheme.kind != "int4" for scheme in self.schemes.values())
        return loader if on_cpu else "transformers-cuda"


def make_plan(command: str, recipe: Recipe, options: Options, device: torch.device) -> Plan:
    settings: Packed = getattr(recipe, command)
    combination = choose(command, settings, device)
    model = open_source(recipe, options)
    if combination.scheme == "int4" and model.dtype != torch.bfloat16:
        raise Refused(f"TorchAO's int4 needs a bf16 model, and {model.name} is not one; `wq ptq --bits 4` takes it")
    defaults = {
        "backend": combination.backend,
        "bits": (combination.bits or (4,))[0],
        "group_size": combination.default_group_size,
        "sym": combination.sym[0],
        "fold": combination.fold[0],
    } | ({"scheme": combination.scheme} if combination.scheme else {})
    if settings.loaded_file:
        from wq.backends.llm_awq_files import group_size_in

        defaults["group_size"] = group_size_in(settings, model)
    filled = {key: value for key, value in defaults.items() if getattr(settings, key) is None}
    settings = settings.model_copy(update=filled | {"format": choose_format(combination, settings.format, model)})
    file_format = FORMATS[str(settings.format)]
    schemes, group_size = select_schemes(model.skeleton, settings, file_format, combination.scheme or "int")

    calibration = None
    if combination.calibrated and not settings.loaded_file:
        if recipe.calibration.data.lower() == "none":
            raise Refused(f"wq {command} needs calibration; `wq ptq --bits {settings.bits}` works without")
        calibration = calibration_windows(model, recipe.calibration)
    settings = settings.model_copy(update={"group_size": group_size})
    return Plan(command, model, settings, file_format, schemes, calibration, device)
