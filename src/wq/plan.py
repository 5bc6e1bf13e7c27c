"""Turns a recipe into a plan, from the config and the tokenizer alone: what would fail in hours is refused here."""

from dataclasses import dataclass

import torch

from wq import runtimes
from wq.calibration.windows import Windows, calibration_windows
from wq.choosing import choose, possible_formats
from wq.combinations import Combination
from wq.errors import Refused
from wq.formats import FORMATS, Format
from wq.formats.gptq import needs_plain_kernel
from wq.llm_awq_files import group_size_in
from wq.recipe import Options, Packed, Recipe
from wq.scheme import Scheme
from wq.selection import overrides_by_layer, require_heads_divide, select_schemes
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
    overridden: frozenset[str] = frozenset()  # layers whose width the recipe gives

    @property
    def loader(self) -> str:
        loader = self.model.architecture.loader(self.format.name) or ""
        if loader == "gptqmodel" and any(map(needs_plain_kernel, self.schemes.values())):
            return "gptqmodel-torch"
        on_cpu = self.format.loads_on_cpu and all(scheme.kind != "int4" for scheme in self.schemes.values())
        if not on_cpu:
            return "transformers-cuda"
        return "transformers-vision" if self.model.skeleton.towers else loader


def make_plan(command: str, recipe: Recipe, options: Options, device: torch.device) -> Plan:
    settings: Packed = getattr(recipe, command)
    if settings.tp and settings.runtime not in (None, "vllm"):
        raise Refused(f"--tp is vLLM's tensor-parallel size, and does not go with --for {settings.runtime}")
    combination = choose(command, settings, device)
    model = open_source(recipe, options)
    if combination.scheme == "int4" and model.dtype != torch.bfloat16:
        raise Refused(f"TorchAO's int4 needs a bf16 model, and {model.name} is not one; `wq ptq --bits 4` takes it")
    needs_symmetry = bool(settings.signed_scales or model.skeleton.experts)  # transformers drops experts' zero points
    defaults = {
        "backend": combination.backend,
        "bits": (combination.bits or (4,))[0],
        "group_size": combination.default_group_size,
        "sym": combination.sym[0] or (needs_symmetry and True in combination.sym),
        "fold": combination.fold[0],
    } | ({"scheme": combination.scheme} if combination.scheme else {})
    if settings.loaded_file:
        defaults["group_size"] = group_size_in(settings, model)
    filled = {key: value for key, value in defaults.items() if getattr(settings, key) is None}
    settings = settings.model_copy(update=filled)
    file_format, schemes, group_size = _first_that_fits(combination, settings, model)

    calibration = None
    if combination.calibrated and not settings.loaded_file:
        if recipe.calibration.data.lower() == "none":
            raise Refused(f"wq {command} needs calibration; `wq ptq --bits {settings.bits}` works without")
        calibration = calibration_windows(model, recipe.calibration)
    chosen = {"group_size": group_size, "format": file_format.name} | ({"bits": None} if settings.target_size else {})
    changes = overrides_by_layer(model.skeleton, settings)
    overridden = frozenset(name for name, change in changes.items() if "bits" in change)
    return Plan(
        command, model, settings.model_copy(update=chosen), file_format, schemes, calibration, device, overridden
    )


def _first_that_fits(combination: Combination, settings: Packed, model: Model) -> tuple[Format, dict[str, Scheme], int]:
    """Of the formats that may be chosen. If none does, the first one's refusal stands."""
    runtime, refusals = runtimes.NAMES.get(settings.runtime or ("vllm" if settings.tp else "")), []
    if settings.tp:
        require_heads_divide(model.config.get_text_config(), settings.tp)
    for name in possible_formats(combination, settings, model):
        try:
            schemes, group_size = select_schemes(model.skeleton, settings, FORMATS[name], combination.scheme or "int")
            if runtime:
                config = FORMATS[name].config(schemes, [], []) | settings.backend_options
                verdicts = runtimes.verdicts(name, config, model.config.model_type, bool(model.skeleton.experts))
                if why := verdicts[runtime]:
                    raise Refused(f"{runtime} would not take this {name} artifact: {why}")
            return FORMATS[name], schemes, group_size
        except Refused as refusal:
            refusals.append(refusal)
    raise refusals[0]
