"""What the quantizing commands do with their flags."""

import gc
from dataclasses import fields
from typing import Any

from wq import progress
from wq.cli.output import print_json, quiet_libraries
from wq.cli.summary import loading_line, summary
from wq.recipe import Options, load_recipe


def run(command: str, flags: dict[str, Any]) -> None:
    source, as_json = flags.pop("source"), flags.pop("json")
    options = Options(**{field.name: flags.pop(field.name, field.default) for field in fields(Options)})
    recipe = load_recipe(source, command, flags)
    with quiet_libraries():
        from wq.pipeline import quantize

        gc.freeze()  # spares every later collection the million objects of torch and transformers
        outcomes = quantize(command, recipe, options)
    for outcome in outcomes:
        progress.say(summary(outcome))
    results = [{"output": str(one.path), "kept": one.kept, "load": loading_line(one), **one.record} for one in outcomes]
    if as_json:
        print_json(results[0] if len(results) == 1 else {"outputs": results})
    else:
        print(*(outcome.path for outcome in outcomes), sep="\n")
