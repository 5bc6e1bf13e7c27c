"""A model to quantize or to measure: its config and tokenizer at once, its weights on demand."""

import math
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from wq.architectures import Architecture, architecture_of
from wq.errors import Refused, first_line
from wq.hashing import hash_file
from wq.recipe import Options, Recipe
from wq.source.adapter import MergedCheckpoint
from wq.source.artifact import Artifact, stored_size
from wq.source.checkpoint import Checkpoint
from wq.source.repository import SIDE_FILES, Repository, open_repository
from wq.source.skeleton import Skeleton
from wq.source.tensors import TensorFiles


class Model:
    def __init__(
        self, repository: Repository, trust_remote_code: bool = False, adapter: Repository | None = None
    ) -> None:
        self.repository, self.adapter = repository, adapter
        self.name = repository.name
        self.short_name = (adapter or repository).name.rpartition("/")[2]
        self.trust_remote_code = trust_remote_code
        self.raw_config = repository.read_json("config.json")
        self._require_known_architecture()
        self.side_files = repository.matching([*SIDE_FILES, *(["*.py"] if trust_remote_code else [])])
        for name in self.side_files:
            repository.fetch(name)
        try:
            self.config = AutoConfig.from_pretrained(repository.folder, trust_remote_code=trust_remote_code)
        except Exception as error:
            raise Refused(f"{self.name}: transformers rejects config.json: {first_line(error)}") from error

    @cached_property
    def architecture(self) -> Architecture:
        return architecture_of(self.config.model_type, bool(self.skeleton.experts), self.skeleton.needs_dense_weights)

    @property
    def quantization(self) -> dict[str, object] | None:
        """How the weights are already quantized, if they are. MLX uses the shorter key."""
        configs = (self.raw_config, self.raw_config.get("text_config") or {})
        found = (config.get(key) for config in configs for key in ("quantization_config", "quantization"))
        return next((entry for entry in found if entry), None)

    @property
    def dtype(self) -> torch.dtype:
        return self.config.dtype or torch.float32

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def head_size(self) -> int:
        config = self.config.get_text_config()
        return getattr(config, "head_dim", None) or config.hidden_size // getattr(config, "num_attention_heads", 1)

    @property
    def portable_config(self) -> dict[str, Any]:
        return _without_local_names(self.raw_config)

    @property
    def stop_ids(self) -> list[int]:
        """Where `generate` stops."""
        has_settings = "generation_config.json" in self.side_files
        settings = self.repository.read_json("generation_config.json") if has_settings else {}
        ids = settings.get("eos_token_id", getattr(self.config.get_text_config(), "eos_token_id", None))
        ids = self.tokenizer.eos_token_id if ids is None else ids
        return [ids] if isinstance(ids, int) else list(ids or [])

    def identities(self) -> dict[str, dict[str, str]]:
        """For the record."""
        return {"source": self.repository.identity()} | ({"adapter": self.adapter.identity()} if self.adapter else {})

    def paths(self) -> list[Path]:
        repository = self.repository
        files = ["config.json", *repository.weight_files, *self.side_files]
        return [
            repository.folder,
            *(repository.folder / name for name in files),
            *([self.adapter.folder] if self.adapter else []),
        ]

    def fingerprint(self) -> Any:
        side_files = {name: hash_file(self.repository.fetch(name)) for name in self.side_files}
        return [[one.commit or one.weights_hash for one in (self.repository, self.adapter) if one], side_files]

    @cached_property
    def skeleton(self) -> Skeleton:
        return Skeleton(self.config, self.trust_remote_code)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        # Given a config alone, transformers makes up a tokenizer with an empty vocabulary.
        if not self.repository.matching(["tokenizer.json", "*.model", "vocab.*", "*.tiktoken", "tekken.json"]):
            raise Refused(f"{self.name} has no tokenizer; put its files (tokenizer.json) beside config.json")
        try:
            return AutoTokenizer.from_pretrained(self.repository.folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise self._needs_remote_code() from error
            raise Refused(f"{self.name}: cannot load the tokenizer: {first_line(error)}") from error

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """Downloads the weights, and reads their headers."""
        files = TensorFiles(map(self.repository.fetch, self.repository.weight_files))
        checkpoint = (
            MergedCheckpoint(files, self.skeleton, self.adapter) if self.adapter else Checkpoint(files, self.skeleton)
        )
        if not self.quantization:
            checkpoint.require_complete(self.name, self.skeleton.stored_shapes)
        return checkpoint

    @cached_property
    def outline(self) -> Checkpoint:
        """The checkpoint's names, shapes and sizes, without downloading it."""
        repository = self.repository
        if all((repository.folder / name).exists() for name in repository.weight_files):
            return self.checkpoint
        if repository.weight_files[0].endswith(".safetensors"):
            tables = (Artifact(self.name, repository).safetensors_header(name)[0] for name in repository.weight_files)
            entries = {key: (one["shape"], stored_size(one)) for table in tables for key, one in table.items()}
        else:  # a pickle has no header
            shapes = self.skeleton.stored_shapes.items()
            entries = {name: (shape, math.prod(shape) * self.dtype.itemsize) for name, shape in shapes}
        return Checkpoint(TensorFiles.described(entries), self.skeleton)

    def _require_known_architecture(self) -> None:
        model_type = self.raw_config.get("model_type")
        sees = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and "vision_config" in self.raw_config
        if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or (sees and not self.raw_config.get("is_encoder_decoder")):
            return
        if "AutoModelForCausalLM" not in self.raw_config.get("auto_map", {}):
            raise Refused(f"{self.name} is of type '{model_type}', which is no causal language model in transformers")
        if not self.trust_remote_code:
            raise self._needs_remote_code()

    def _needs_remote_code(self) -> Refused:
        return Refused(f"{self.name} needs code from its own repo; read it, then pass --trust-remote-code")


def open_source(recipe: Recipe, options: Options) -> Model:
    """A model to quantize."""
    repository = open_repository(recipe.model, recipe.revision)
    adapter = open_repository(recipe.adapter) if recipe.adapter else None
    if repository.is_adapter and not adapter:
        repository, adapter = open_repository(repository.base_name), repository
    model = Model(repository, options.trust_remote_code, adapter)
    if model.quantization:
        method = model.quantization.get("quant_method", "an unnamed method")
        raise Refused(f"{model.name} is already quantized ({method}); give the model that it was made from")
    model.repository.weight_files  # noqa: B018  (refuses a repo that has none)
    return model


def _without_local_names(config: dict[str, Any]) -> dict[str, Any]:
    """Older transformers saved the folder that a model was loaded from. A Windows path's root covers both kinds."""
    return {
        key: _without_local_names(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key == "_name_or_path" and PureWindowsPath(str(value)).root)
    }
