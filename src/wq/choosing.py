"""Finds the row of `COMBINATIONS` for some settings, or refuses them with the nearest one."""

import torch

from wq.combinations import COMBINATIONS, CT, Combination
from wq.errors import Refused
from wq.recipe import Packed, Ptq
from wq.source.model import Model


def choose(command: str, settings: Packed, device: torch.device) -> Combination:
    backend, scheme = settings.backend or ("llm-awq" if settings.loaded_file else "native"), None
    if isinstance(settings, Ptq):
        packed = not settings.scheme and (settings.bits is not None or settings.format not in (None, "torchao"))
        backend = settings.backend or ("native" if packed else "torchao")
        scheme = settings.scheme or ("int8" if backend == "torchao" else None)
    _require_consistent(settings)
    own = [entry for entry in COMBINATIONS if entry.command == command]
    chosen = next((entry for entry in own if (entry.backend, entry.scheme) == (backend, scheme)), None)
    if chosen is None:
        other = next((entry for entry in COMBINATIONS if entry.backend == backend and not scheme), own[0])
        asked = f"--backend {backend}" + (f" with --scheme {scheme}" if scheme else "")
        raise Refused(f"wq {command} has no {asked}; the nearest is `{other}`")
    if objection := _objection(chosen, settings, device):
        fitting = (entry for entry in (*own, *COMBINATIONS) if not _objection(entry, settings, device))
        nearest = next(fitting, None)
        bits = f" --bits {settings.bits or (chosen.bits or (4,))[0]}" if nearest and nearest.command == "ptq" else ""
        raise Refused(f"`{chosen}` {objection}" + (f"; `{nearest}{bits}` can" if nearest else ""))
    return chosen


def possible_formats(combination: Combination, settings: Packed, model: Model) -> list[str]:
    """The best first."""
    model_type = model.config.model_type
    if combination.model_types and model_type not in combination.model_types:
        raise Refused(
            f"`{combination}` takes {', '.join(combination.model_types)}, not {model_type}; use the native backend"
        )
    loadable = [name for name in combination.formats if model.architecture.loader(name)]
    if settings.target_size and CT not in loadable:
        raise Refused(f"no stock loader takes {model_type} with mixed widths; `wq gguf --target-size` can")
    given = settings.format or (CT if settings.target_size else None)
    # `ptq` promises no particular format, only one that loads, and so do these.
    if (
        loadable
        and not given
        and (settings.runtime or settings.tp or model.skeleton.experts or combination.command == "ptq")
    ):
        return loadable if settings.runtime or settings.tp else loadable[:1]
    wanted = given or combination.formats[0]
    if wanted not in loadable:
        native = next(
            entry for entry in COMBINATIONS if (entry.command, entry.backend) == (combination.command, "native")
        )
        working = loadable or [name for name in native.formats if model.architecture.loader(name)]
        advice = f"--format {working[0]}" if loadable else f"`{native} --bits 4 --format {working[0]}`"
        raise Refused(f"no stock loader takes {model_type} as {wanted}; use {advice}")
    return [wanted]


def _require_consistent(settings: Packed) -> None:
    if settings.signed_scales and settings.sym is False:
        raise Refused("--signed-scales is for symmetric grids; an asymmetric one gains nothing from it")
    if settings.target_size and settings.bits is not None:
        raise Refused("--target-size chooses each layer's width, so it does not go with --bits")
    if settings.target_size and settings.format not in (None, CT):
        raise Refused(f"--target-size mixes widths, which {settings.format} cannot hold; use --format {CT}")


def _objection(entry: Combination, settings: Packed, device: torch.device) -> str | None:
    choices = (
        ("--format", settings.format, entry.formats),
        ("--bits", settings.bits, entry.bits),
        ("--group-size", settings.group_size, entry.group_sizes),
    )
    for flag, given, allowed in choices:
        if given is not None and allowed and given not in allowed:
            return f"takes {flag} {', '.join(sorted(map(str, allowed)))}, and cannot do {given}"
    objections = {
        f"cannot do --{'sym' if settings.sym else 'asym'}": settings.sym not in (None, *entry.sym),
        f"cannot do --{'fold' if settings.fold else 'no-fold'}": settings.fold not in (None, *entry.fold),
        f"cannot do --effort {settings.effort}": settings.effort != "fast" and not entry.tunes,
        "cannot do --target-size": settings.target_size and not entry.tunes,
        "cannot do --signed-scales": settings.signed_scales and entry.backend != "native",
        "cannot ignore layers": settings.ignore and not entry.ignores,
        "cannot mix schemes with overrides": settings.overrides and not entry.mixes,
        "cannot take backend_options": settings.backend_options and entry.backend != "gptqmodel",
        "cannot read llm-awq's files": settings.loaded_file and entry.backend != "llm-awq",
        "cannot be saved without a CUDA device": entry.needs_cuda and device.type != "cuda",
    }
    return next((text for text, applies in objections.items() if applies), None)
