"""Recipes: what to quantize and how, from a YAML file and from flags."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    JsonValue,
    TypeAdapter,
    ValidationError,
)

from wq.combinations import backends, formats
from wq.errors import Refused, first_line, suggest

SHIPPED = Path(__file__).parent / "recipes"
FILE_KEYS = {"imatrix": "gguf", "load_awq": "awq", "load_quant": "awq"}  # and their sections
MAX_RECIPE_BYTES, MAX_VALUES, MAX_DEPTH = 256 * 1024, 100_000, 16

_lower_case = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_one_or_many = BeforeValidator(lambda value: [value] if isinstance(value, str) else value, list[str] | str)
GgufName = Annotated[str, AfterValidator(str.upper)]
BITS_PER_WEIGHT = re.compile(r"\s*(\d+\.?\d*)\s*bpw\s*", re.IGNORECASE)


def _checked_size(size: str) -> str:
    try:
        if BITS_PER_WEIGHT.fullmatch(size) or (
            size.strip()[-1:].isalpha() and TypeAdapter(ByteSize).validate_python(size)
        ):
            return size.replace(" ", "")
    except ValidationError:
        pass
    raise ValueError("should be a size with its unit, such as 80MB, 1.5GiB or 4.2bpw")


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


class Calibration(Strict):
    data: str = Field(default="builtin", min_length=1)
    samples: int = Field(default=128, ge=1)
    seq_len: int | None = Field(default=None, ge=2)
    seed: int = Field(default=0, ge=0, lt=2**32)


class Section(Strict):
    """What every quantizing command takes."""

    output: str | None = Field(default=None, min_length=1)
    max_kl: float | None = Field(default=None, ge=0)
    effort: Annotated[Literal["fast", "balanced", "best"], _lower_case] = "fast"
    target_size: Annotated[str, AfterValidator(_checked_size)] | None = None
    signed_scales: bool | None = None
    runtime: Annotated[Literal["vllm", "transformers", "llama.cpp", "ollama"] | None, _lower_case] = Field(
        default=None, alias="for"
    )

    @property
    def wants_modelfile(self) -> bool:
        return self.runtime == "ollama" or getattr(self, "ollama", False)

    def target_bytes(self, weights: int, besides: int = 0) -> int:
        """`besides` is what a file holds that its bits per weight do not count."""
        if found := BITS_PER_WEIGHT.fullmatch(str(self.target_size)):
            return int(float(found[1]) * weights / 8) + besides
        return int(TypeAdapter(ByteSize).validate_python(self.target_size))

    def deciding(self) -> dict[str, Any]:
        """The settings that decide an artifact's bytes. Files appear by name only."""
        keys = self.model_dump(exclude={"output", "max_kl", "strict", "ollama", "runtime", "tp"}, exclude_none=True)
        return {name: Path(value).name if name in FILE_KEYS else value for name, value in keys.items()}


class Override(Strict):
    bits: int | None = None
    group_size: int | None = None
    sym: bool | None = None


class Packed(Section):
    """For a safetensors checkpoint. What is None gets its default from the command and the backend."""

    backend: Annotated[Literal[backends()] | None, _lower_case] = None  # type: ignore[valid-type]
    backend_options: dict[str, JsonValue] = {}
    format: Annotated[Literal[formats()] | None, _lower_case] = None  # type: ignore[valid-type]
    bits: int | None = None
    group_size: int | None = None
    sym: bool | None = None
    fold: bool | None = None
    ignore: Annotated[list[str], _one_or_many] = []
    overrides: dict[str, Override] = {}
    tp: int | None = Field(default=None, ge=1)
    load_awq: str | None = None
    load_quant: str | None = None

    @property
    def loaded_file(self) -> Path | None:
        return Path(name).expanduser() if (name := self.load_awq or self.load_quant) else None


class Ptq(Packed):
    scheme: Annotated[Literal["int8", "int4", "intx", "float8"] | None, _lower_case] = None


class Gguf(Section):
    backend: Annotated[Literal["native", "llama.cpp"], _lower_case] = "native"
    type: Annotated[list[GgufName], Field(min_length=1), _one_or_many] = ["Q4_K_M"]
    tensor_type: Annotated[list[str], _one_or_many] = []
    output_tensor_type: GgufName | None = None
    token_embedding_type: GgufName | None = None
    imatrix: str | None = None
    fold: bool = False
    strict: bool = False
    ollama: bool = False


def _as_mapping(calibration: Any) -> Any:
    return {"data": calibration} if isinstance(calibration, str) else calibration


class Recipe(Strict):
    version: Literal[1] = 1
    model: str = Field(min_length=1)
    revision: str | None = None
    adapter: str | None = None
    calibration: Annotated[Calibration, BeforeValidator(_as_mapping, Calibration | str)] = Calibration()
    ptq: Ptq = Ptq()
    gptq: Packed = Packed()
    awq: Packed = Packed()
    gguf: Gguf = Gguf()


@dataclass(frozen=True)
class Options:
    """What a run takes from its flags alone: a recipe from elsewhere must not replace files or run code."""

    force: bool = False
    trust_remote_code: bool = False
    device: str | None = None
    threads: int | None = None
    llama_cpp: str | None = None
    work_dir: str | None = None


def load_recipe(source: str, command: str, flags: Mapping[str, Any]) -> Recipe:
    """The recipe that SOURCE stands for, with each flag that was given in place of the key of the same name."""
    file = _find_recipe(source)
    keys: dict[str, Any] = _read(file) if file else {"model": source}
    if file:
        _validate(keys, f"{file.name}: ")
        _anchor_paths(keys, file.parent)
    if flags.get("target_size"):
        keys.get(command, {}).pop("bits", None)  # the flag stands in for it
    for name, value in flags.items():
        if value is None:
            continue
        if name == "calibration" or name in Calibration.model_fields:
            keys.setdefault("calibration", {})["data" if name == "calibration" else name] = value
        elif name in Recipe.model_fields:
            keys[name] = value
        else:
            keys.setdefault(command, {})[name] = value
    return _validate(keys, "")


def looks_like_path(name: str) -> bool:
    """Whether a name must never be looked up on the Hub."""
    return name.startswith((".", "/", "~")) or name.lower().endswith((".yaml", ".yml"))


def _find_recipe(source: str) -> Path | None:
    path = Path(source).expanduser()
    if path.exists():
        return None if path.is_dir() or path.suffix.lower() == ".gguf" else path
    shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.yaml"))}
    if looks_like_path(source):
        hint = f"; the recipe that ships with wq is called '{path.stem}'" if path.stem in shipped else ""
        raise Refused(f"{source}: no such file or folder{hint}")
    return shipped.get(source)


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        """Through aliases, a few lines can stand for billions of values."""
        waiting, values = [(node, 0)], 0
        while waiting:
            inner, depth = waiting.pop()
            if (values := values + 1) > MAX_VALUES or depth > MAX_DEPTH:
                raise Refused(f"a recipe has at most {MAX_VALUES:,} values, nested up to {MAX_DEPTH} deep")
            if isinstance(inner, yaml.CollectionNode):
                parts = inner.value if isinstance(inner, yaml.SequenceNode) else chain(*inner.value)
                waiting += [(part, depth + 1) for part in parts]
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if len(set(names)) < len(names):
            repeated = next(name for name in names if names.count(name) > 1)
            raise yaml.MarkedYAMLError(problem=f"'{repeated}' is given twice", problem_mark=node.start_mark)
        return super().construct_mapping(node, deep)

    def construct_number_or_text(self, node: yaml.ScalarNode) -> float | str:
        """YAML 1.1 reads `1e-3` as text, which nobody means."""
        mantissa, _, exponent = node.value.lower().partition("e-")
        return float(node.value) if not node.style and mantissa.isdigit() and exponent.isdigit() else node.value


_Loader.add_constructor("tag:yaml.org,2002:str", _Loader.construct_number_or_text)


def _read(file: Path) -> dict[str, Any]:
    if file.stat().st_size > MAX_RECIPE_BYTES:
        raise Refused(f"{file}: too large for a recipe (over 256 KiB); for a model, give its folder")
    try:
        keys = yaml.load(file.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; put a pattern that starts with * in quotes" if "alias" in f"{error.context}{error.problem}" else ""
        raise Refused(f"{file}{line}: not valid YAML: {error.problem}{hint}") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise Refused(f"{file}: not valid YAML: {first_line(error)}") from error
    if not isinstance(keys, dict):
        raise Refused(f"{file}: a recipe is a mapping, such as 'model: facebook/opt-125m'")
    keys["calibration"] = _as_mapping(keys.get("calibration"))
    return {name: value for name, value in keys.items() if value is not None or name not in Recipe.model_fields}


def _anchor_paths(keys: dict[str, Any], folder: Path) -> None:
    """An input that lies beside the recipe is found from any current folder."""
    in_sections = ((keys.get(section, {}), name) for name, section in {"data": "calibration", **FILE_KEYS}.items())
    for section, name in ((keys, "model"), (keys, "adapter"), *in_sections):
        if section.get(name) not in (None, "builtin", "none") and (folder / section[name]).exists():
            section[name] = str(folder / section[name])


def _validate(keys: dict[str, Any], prefix: str) -> Recipe:
    try:
        return Recipe.model_validate(keys)
    except ValidationError as error:
        # A misspelt `model` is both missing and unknown, and the second says more.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        *parents, name = map(str, problem["loc"])
        where = ".".join([*parents, name])
        if problem["type"] == "extra_forbidden":
            raise Refused(f"{prefix}unknown key '{where}'; {suggest(name, _keys_under(parents))}") from error
        if problem["type"] == "missing":
            raise Refused(f"{prefix}the key '{where}' is required") from error
        given = problem["input"]
        shown = f"a {type(given).__name__}" if isinstance(given, list | dict) else repr(given)
        message = (
            "Input should be a mapping"
            if problem["type"] == "model_type"
            else problem["msg"].removeprefix("Value error, ")
        )
        raise Refused(f"{prefix}{where} {message.removeprefix('Input ')}, not {shown}") from error


def _keys_under(path: list[str]) -> list[str]:
    kind: Any = Recipe
    for name in path:
        kind = get_args(kind)[1] if get_args(kind) else kind.model_fields[name].annotation
    return [field.alias or name for name, field in kind.model_fields.items()]
