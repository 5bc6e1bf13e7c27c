#!/usr/bin/env python
"""Writes the command reference and the recipes' JSON schema. A test fails when either is out of date."""

import json
from pathlib import Path

import typer

from wq.cli import app
from wq.recipe import Recipe

ROOT = Path(__file__).resolve().parents[1]


def command_reference() -> str:
    root = typer.main.get_command(app)
    settings = {**root.context_settings, "terminal_width": 110}
    parent = typer.Context(root, info_name="wq", **settings)
    contexts = [parent, *(typer.Context(command, parent, name) for name, command in root.commands.items())]
    sections = (f"## {one.command_path}\n\n```text\n{one.get_help()}\n```\n" for one in contexts)
    return "\n".join(["# Commands\n\nGenerated from `--help` by `scripts/generate_docs.py`.\n", *sections])


def generated() -> dict[Path, str]:
    return {
        ROOT / "docs" / "commands.md": command_reference(),
        ROOT / "recipes" / "schema.json": json.dumps(Recipe.model_json_schema(), indent=2) + "\n",
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8")
