"""What the quantizing commands do with their flags."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from wq import progress
from wq.cli import options as shared
from wq.cli.output import heavy_imports, print_json, quiet_libraries, without_collection
from wq.cli.summary import loading_line, preview_lines, summary

Flags = Callable[..., None]  # a function that is only a signature


def _leading(source: shared.Source, output: shared.Output = None, force: shared.Force = False) -> None: ...


def packing(
    group_size: shared.GroupSize = None,
    sym: shared.Sym = None,
    signed_scales: shared.SignedScales = None,
    ignore: shared.Ignore = None,
    tp: shared.Tp = None,
) -> None: ...


def calibrating(
    effort: shared.Effort = None,
    target_size: shared.TargetSize = None,
    calibration: shared.Calibration = None,
    samples: shared.Samples = None,
    seq_len: shared.SeqLen = None,
    seed: shared.Seed = None,
) -> None: ...


def _trailing(
    runtime: shared.Runtime = None,
    max_kl: shared.MaxKl = None,
    adapter: shared.Adapter = None,
    revision: shared.Revision = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    device: shared.Device = None,
    threads: shared.Threads = None,
    work_dir: shared.WorkDir = None,
    dry_run: shared.DryRun = False,
    json: shared.Json = False,
) -> None: ...


def quantizing(name: str, *groups: Flags) -> Callable[[Flags], Flags]:
    """Makes a command from a function that declares its own flags and its help."""

    def decorate(own: Flags) -> Flags:
        def command(**flags: Any) -> None:
            _run(name, flags)

        parts: list[Flags] = [_leading, own, *groups, _trailing]
        parameters = [parameter for one in parts for parameter in inspect.signature(one).parameters.values()]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        command.__doc__ = own.__doc__
        return command

    return decorate


def _run(command: str, flags: dict[str, Any]) -> None:
    with without_collection():
        from wq.recipe import Options, load_recipe

    source, as_json, dry_run = flags.pop("source"), flags.pop("json"), flags.pop("dry_run")
    options = Options(**{field.name: flags.pop(field.name, field.default) for field in fields(Options)})
    recipe = load_recipe(source, command, {"for": flags.pop("runtime"), **flags})
    with quiet_libraries():
        with heavy_imports():
            from wq import pipeline
        plan = pipeline.preview(command, recipe, options) if dry_run else None
        outcomes = [] if dry_run else pipeline.quantize(command, recipe, options)
    if plan:
        print_json(plan) if as_json else print(*preview_lines(plan), sep="\n")
    settings, results = getattr(recipe, command), []
    for one in outcomes:
        progress.say(summary(one, settings))
        results.append({"output": str(one.path), "kept": one.kept, "load": loading_line(one, settings), **one.record})
    if results and as_json:
        print_json(results[0] if len(results) == 1 else {"outputs": results})
    elif results:
        print(*(outcome.path for outcome in outcomes), sep="\n")
