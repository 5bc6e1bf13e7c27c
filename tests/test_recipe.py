from pathlib import Path

import pytest

from wq.recipe import load_recipe

RECIPES = Path(__file__).parents[1] / "recipes"
MODELS = {
    "opt125m": "facebook/opt-125m",
    "tinyllama": "TinyLlama/TinyLlama-1.1B-Chat-v1.0",
    "qwen2.5-0.5b": "Qwen/Qwen2.5-0.5B-Instruct",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


@pytest.mark.parametrize("name", MODELS)
def test_shipped_recipes_by_name_and_by_path(name):
    recipe = load_recipe(name, "gptq", {})
    assert recipe.model == MODELS[name]
    assert recipe == load_recipe(str(RECIPES / f"{name}.yaml"), "gptq", {})


def test_a_flag_overrides_only_its_own_key():
    recipe = load_recipe(
        "opt125m", "gptq", {"bits": 8, "sym": None, "calibration": "builtin", "seq_len": 64, "revision": "v2"}
    )
    assert (recipe.gptq.bits, recipe.gptq.sym, recipe.gptq.group_size) == (8, False, 128)
    assert (recipe.calibration.data, recipe.calibration.samples, recipe.calibration.seq_len) == ("builtin", 128, 64)
    assert recipe.revision == "v2"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_people_save_and_type_it(tmp_path, encoding):
    text = (
        "model: a/b\r\ncalibration: c4\r\ngguf:\r\ngptq:\r\n  format: GPTQ\r\n  ignore: '*.fc2'\r\n  max_kl: 1e-2\r\n"
    )
    (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
    recipe = load_recipe(str(tmp_path / "r.yaml"), "gptq", {})
    assert (recipe.calibration.data, recipe.gptq.format, recipe.gptq.ignore) == ("c4", "gptq", ["*.fc2"])
    assert recipe.gptq.max_kl == 0.01


def test_inputs_beside_a_recipe_are_found_from_anywhere(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "text.txt").touch()
    (tmp_path / "r.yaml").write_text("model: model\ncalibration: {data: text.txt}\n")
    recipe = load_recipe(str(tmp_path / "r.yaml"), "gptq", {})
    assert (recipe.model, recipe.calibration.data) == (str(tmp_path / "model"), str(tmp_path / "text.txt"))


@pytest.mark.parametrize(
    "options",
    [
        "{a0: &a0 [x], " + ", ".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(11)) + "}",
        "&loop {a: *loop}",
        "{a: " + "[" * 20 + "]" * 20 + "}",
    ],
)
def test_aliases_and_nesting_have_limits(wq, options):
    Path("r.yaml").write_text(f"model: a/b\ngptq: {{backend_options: {options}}}\n")
    wq("gptq", "r.yaml").refused("100,000 values", "16 deep")
