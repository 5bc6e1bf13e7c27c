"""A model's files, in a folder or on the Hub."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from wq import progress
from wq.errors import Failed, Refused, first_line, suggest
from wq.hashing import hash_file, hash_json
from wq.recipe import SHIPPED, looks_like_path

# A list of what to take, not of what to leave: a training folder also holds logs, optimizer states and secrets.
SIDE_FILES = (
    "tokenizer*.json", "tokenizer.model*", "*.model", "*.tiktoken", "tekken.json", "vocab.*", "merges.txt",
    "special_tokens_map.json", "added_tokens.json", "generation_config.json", "*processor_config.json",
    "chat_template.*", "additional_chat_templates/*.jinja", "licen[sc]e*", "notice*", "use_policy*",
)  # fmt: skip
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Repository:
    name: str  # a Hub id, or a folder's last part
    files: tuple[str, ...]
    folder: Path  # for a Hub repo, its snapshot in the cache, which holds only what has been fetched
    commit: str | None = None

    def fetch(self, name: str) -> Path:
        if name not in self.files:
            raise Refused(f"{self.name} has no {name}")
        if self.commit and not (self.folder / name).exists():
            if name.endswith((".safetensors", ".bin", ".gguf")):
                progress.say(f"Downloading {self.name}/{name}")
            with hub_messages(self.name):
                hub.hf_hub_download(self.name, name, revision=self.commit)
        return self.folder / name

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads(self.fetch(name).read_bytes())
        except ValueError as error:
            raise Refused(f"{self.name}: {name} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise Refused(f"{self.name}: {name} is not a JSON object")
        return content

    def matching(self, patterns: Iterable[str]) -> list[str]:
        return [
            name
            for name in self.files
            if any(name.count("/") == pattern.count("/") and fnmatch(name.lower(), pattern) for pattern in patterns)
        ]

    @property
    def is_adapter(self) -> bool:
        return ADAPTER_CONFIG in self.files and not set(WEIGHT_FILES) & set(self.files)

    @property
    def base_name(self) -> str:
        """Of the model that an adapter was trained on."""
        if name := self.read_json(ADAPTER_CONFIG).get("base_model_name_or_path"):
            return name
        raise Refused(f"{self.name} is an adapter that names no base model; give that, with --adapter")

    @cached_property
    def weight_files(self) -> list[str]:
        """The files that transformers would load: safetensors before pickles."""
        name = next((name for name in (ADAPTER_FILES if self.is_adapter else WEIGHT_FILES) if name in self.files), None)
        if name is None:
            raise Refused(f"{self.name} has no weights: expected one of {', '.join(WEIGHT_FILES)}")
        if not name.endswith(".json"):
            return [name]
        shards = sorted(set(self.read_json(name).get("weight_map", {}).values()))
        if missing := [shard for shard in shards if shard not in self.files]:
            raise Refused(f"{self.name}: {name} lists {missing[0]}, which is missing")
        return shards

    @cached_property
    def weights_hash(self) -> str:
        """Identifies a folder's model, as a commit does on the Hub."""
        names = [ADAPTER_CONFIG if self.is_adapter else "config.json", *self.weight_files]
        return hash_json([hash_file(self.fetch(name)) for name in progress.track(names, f"Hashing {self.name}")])

    def identity(self) -> dict[str, str]:
        return {"name": self.name, **({"commit": self.commit} if self.commit else {"sha256": self.weights_hash})}


def open_repository(name: str, revision: str | None = None) -> Repository:
    path = Path(name).expanduser()
    if path.is_dir():
        if revision not in (None, "main"):
            raise Refused(f"{name} is a folder, so it has no revision '{revision}'")
        return Repository(path.resolve().name, _list_folder(path), path.resolve())
    if path.exists():
        raise Refused(f"{name} is a file; give the model's folder")
    if looks_like_path(name):
        raise Refused(f"{name}: no such folder")
    with hub_messages(name):
        commit = hub.resolve_revision(name, revision=revision).resolved
        snapshot = Path(hub.constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]), "snapshots", commit)
        return Repository(name, _list_hub(name, commit, snapshot), snapshot, commit)


@contextmanager
def hub_messages(name: str) -> Iterator[None]:
    """Says what the Hub's answers mean. It gives the same answer for a private repo as for a missing one."""
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    try:
        yield
    except hub_errors.HFValidationError as error:
        raise Refused(f"{name}: no such file or folder, and it is not a Hub id (owner/name)") from error
    except hub_errors.GatedRepoError as error:
        raise Refused(f"{name} is gated: ask for access at https://huggingface.co/{name}, then {log_in}") from error
    except hub_errors.RevisionNotFoundError as error:
        raise Refused(f"{name} has no such revision; give one of its branches, tags or commits") from error
    except hub_errors.HfHubHTTPError as error:
        if error.response.status_code not in (401, 403, 404):
            raise Failed(f"the Hub answered {error.response.status_code} for {name}; try again later") from error
        recipes = (file.stem for file in sorted(SHIPPED.glob("*.yaml")))
        hint = "" if "/" in name else f"; for a recipe, {suggest(name, recipes)}"
        raise Refused(
            f"{name} is not a path here, and on the Hub it is missing, private or gated: "
            f"check the spelling, or {log_in}{hint}"
        ) from error
    except (hub_errors.RevisionResolutionError, hub_errors.LocalEntryNotFoundError) as error:
        raise Failed(f"cannot reach the Hub, and {name} is not in the cache: {first_line(error)}") from error


def _list_hub(name: str, commit: str, snapshot: Path) -> tuple[str, ...]:
    try:
        return tuple(sorted(file.rfilename for file in hub.model_info(name, revision=commit).siblings or []))
    except Exception as error:
        answered = isinstance(error, hub_errors.HfHubHTTPError) and error.response.status_code < 500
        if answered or not snapshot.is_dir():
            raise
        return _list_folder(snapshot)


def _list_folder(folder: Path) -> tuple[str, ...]:
    paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    return tuple(sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file()))
