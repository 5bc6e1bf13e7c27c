"""What the quantizing commands do with their flags, and their closing summary."""

import gc
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from wq import progress
from wq.cli.output import print_json, quiet_libraries
from wq.recipe import Options, load_recipe

if TYPE_CHECKING:
    from wq.pipeline import Outcome

LOADING_LINES = {
    "transformers": 'transformers.AutoModelForCausalLM.from_pretrained({path!r}, device_map="auto")',
    "gptqmodel": "gptqmodel.GPTQModel.load({path!r})",
    "gptqmodel-torch": 'gptqmodel.GPTQModel.load({path!r}, backend="torch")',
}


def run(command: str, flags: dict[str, Any]) -> None:
    source, as_json = flags.pop("source"), flags.pop("json")
    options = Options(**{field.name: flags.pop(field.name) for field in fields(Options)})
    recipe = load_recipe(source, command, flags)
    with quiet_libraries():
        from wq.pipeline import quantize

        gc.freeze()  # spares every later collection the million objects of torch and transformers
        outcome = quantize(command, recipe, options)
    progress.say(_summary(outcome))
    if as_json:
        print_json({"output": str(outcome.path), "kept": outcome.kept, "load": _loading_line(outcome), **outcome.record})
    else:
        print(outcome.path)


def _loading_line(outcome: "Outcome") -> str:
    return LOADING_LINES[outcome.record["loader"]].format(path=str(outcome.path))


def _summary(outcome: "Outcome") -> str:
    weights, check = outcome.record["weights"], outcome.record["check"]
    verb = "Kept, since it was made from the same inputs:" if outcome.kept else "Wrote and verified"
    lines = [
        f"{verb} {outcome.path}",
        f"  size  {decimal(weights['source_bytes'])} -> {decimal(weights['bytes'])}",
        f"  bits  {weights['bits_per_quantized_weight']:.2f} per weight in the {weights['quantized_layers']} quantized "
        f"layers ({weights['quantized_share']:.0%} of the weights), {weights['bits_per_weight']:.2f} overall",
        f"  KL    {check['kl']:.4g} to the source (plain rounding: {check['plain_rounding_kl'] or 0:.4g}), "
        f"top-1 agreement {check['top1']:.1%}",
        f"  load  {_loading_line(outcome)}",
    ]
    if redamped := outcome.record["backend"].get("layers_with_extra_damping"):
        lines.append(f"  note  {len(redamped)} layers needed extra damping; more calibration text would help")
    return "\n".join(lines)
