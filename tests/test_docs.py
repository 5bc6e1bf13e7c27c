"""What the docs show is what the command line takes."""

import json
import re
import runpy
import shlex
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml

from wq.cli import app
from wq.recipe import load_recipe

ROOT = Path(__file__).parents[1]
PAGES = "\n".join(path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])
RECIPES = [
    *re.findall(r"```yaml\n(.*?)```", PAGES, re.DOTALL),
    *map(Path.read_text, sorted(ROOT.glob("recipes/*.yaml"))),
]


def test_generated_files_are_current():
    for path, text in runpy.run_path(str(ROOT / "scripts" / "generate_docs.py"))["generated"]().items():
        assert path.read_text(encoding="utf-8") == text, "run scripts/generate_docs.py"


def test_every_example_parses():
    commands = typer.main.get_command(app).commands
    examples = re.findall(rf"(?m)^ *wq ({'|'.join(commands)}) (.*)$", PAGES)
    assert len(examples) > 20
    for name, arguments in examples:
        commands[name].make_context(name, shlex.split(arguments, comments=True))


@pytest.mark.parametrize("text", RECIPES, ids=range(len(RECIPES)))
def test_recipes_pass_the_schema_and_wq(tmp_path, text):
    schema = json.loads((ROOT / "recipes" / "schema.json").read_text())
    jsonschema.validate(keys := yaml.safe_load(text), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(keys | {"gptq": {"bitz": 4}}, schema)
    (tmp_path / "recipe.yaml").write_text(text)
    assert load_recipe(str(tmp_path / "recipe.yaml"), "gptq", {}).model == keys["model"]


def test_shell_completion(wq_process):
    asked = {"_WQ_COMPLETE": "complete_bash", "COMP_WORDS": "wq gptq --eff", "COMP_CWORD": "2"}
    assert wq_process(**asked).ok().out.split() == ["--effort"]
