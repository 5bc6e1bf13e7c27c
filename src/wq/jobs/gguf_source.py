"""The two kinds of source for GGUF files: a Hugging Face model, and a 16-bit GGUF."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from wq.calibration.documents import Corpus, read_corpus
from wq.calibration.windows import (
    DEFAULT_LENGTH,
    STREAMED_CHARACTERS_PER_TOKEN,
    Windows,
    calibration_windows,
    plain_text,
)
from wq.errors import Refused
from wq.evaluate.check import check_windows
from wq.evaluate.gguf_check import Reference
from wq.gguf_file.header import FLOAT_TYPES, GgufFile
from wq.gguf_file.hollow import add_hollow_tensors
from wq.gguf_file.placement import file_shapes
from wq.hashing import hash_file, hash_json
from wq.jobs import resolved_recipe
from wq.llama.convert import convert
from wq.llama.programs import LlamaCpp
from wq.llama.quantize import measure_imatrix
from wq.machine import threads
from wq.recipe import Calibration, Options, Recipe
from wq.source.model import open_source

CHARACTERS_PER_TOKEN = 5  # more than most text has, so that llama.cpp finds all the tokens that were asked for


class ModelSource:
    def __init__(self, recipe: Recipe, options: Options, wanted: Calibration | None) -> None:
        self.model = model = open_source(recipe, options)
        self.short_name, self.weight_count = model.short_name, model.skeleton.parameter_count
        highest, rows = max(model.tokenizer.get_vocab().values()), model.skeleton.vocabulary_size
        if highest >= rows:
            raise Refused(f"{model.name}: the tokenizer has id {highest}, but the embedding has only {rows} rows")
        self.windows: Windows | None = calibration_windows(model, wanted) if wanted else None

    def paths(self) -> list[Path]:
        return [*self.model.paths(), *filter(None, [self.windows.path] if self.windows else [])]

    def fingerprint(self) -> Any:
        return [self.model.fingerprint(), self.windows and self.windows.fingerprint()]

    def size(self) -> int:
        return self.model.outline.files.size

    def disk_needed(self) -> int:
        rewritten = self.model.adapter or not self.model.repository.weight_files[0].endswith(".safetensors")
        return self.weight_count * (2 + (self.model.dtype.itemsize if rewritten else 0))

    def open(self, llama: LlamaCpp, work: Path, device: torch.device) -> tuple[GgufFile, Reference]:
        """As a 16-bit file, and with what it predicts."""
        model, windows = self.model, check_windows(self.model)
        model.checkpoint.require_finite()
        reference = Reference(llama, work / "reference", windows.shape[1])
        with threads(max(1, torch.get_num_threads() - 1)):  # the converter uses one
            converted = convert(model, work, meanwhile=reference.record(model, windows, device))
        return GgufFile(converted), reference

    def as_hollow_gguf(self, work: Path) -> Path:
        path, skeleton = convert(self.model, work, with_weights=False), self.model.skeleton
        stored = {
            name: tuple(tensor.shape)
            for name, tensor in skeleton.model.state_dict().items()
            if name not in skeleton.tied
        }
        add_hollow_tensors(path, file_shapes(stored, GgufFile(path).header.metadata["general.architecture"]))
        return path

    def measure_imatrix(self, llama: LlamaCpp, source: Path, output: Path) -> None:
        assert self.windows
        text = "".join(self.model.tokenizer.batch_decode(self.windows.ids))
        count, length = self.windows.ids.shape
        measure_imatrix(llama, source, text, count, length, output)

    def record(self, command: str, settings: dict[str, Any]) -> dict[str, Any]:
        return {
            **self.model.identities(),
            "recipe": resolved_recipe(self.model, self.windows, command, settings),
            "calibration": self.windows and self.windows.record(),
        }


class ConvertedSource:
    """Only llama.cpp can tokenize for it, so its calibration text is chosen by characters."""

    model = windows = None

    def __init__(self, name: str, wanted: Calibration | None) -> None:
        self.path = Path(name).expanduser().resolve()
        if not self.path.is_file():
            raise Refused(f"{name}: no such file")
        header = GgufFile(self.path).header
        if kind := next((entry.type for entry in header.tensors.values() if entry.type not in FLOAT_TYPES), None):
            raise Refused(
                f"{name} is already quantized ({kind}); give a 16-bit GGUF or the model that it was made from"
            )
        if header.metadata.get("split.count", 1) > 1:
            raise Refused(f"{name} is one part of a split GGUF; merge the parts with llama-gguf-split first")
        stem, _, suffix = self.path.stem.rpartition("-")
        self.short_name = stem if stem and suffix.upper() in FLOAT_TYPES else self.path.stem
        self.weight_count = header.weight_count
        self._corpus: Corpus | None = None
        self._text, self._tokens_used = "", 0
        if wanted:
            self._count = wanted.samples
            self._length = wanted.seq_len or min(DEFAULT_LENGTH, header.context_length or DEFAULT_LENGTH)
            self._corpus = read_corpus(wanted.data, False, self._count * self._length * STREAMED_CHARACTERS_PER_TOKEN)
            self._text = _spread("\n\n".join(map(plain_text, self._corpus.documents)), self._count, self._length)

    def paths(self) -> list[Path]:
        return [self.path, *filter(None, [self._corpus.path] if self._corpus else [])]

    def fingerprint(self) -> Any:
        return [self._hash, self._corpus and [hash_json(self._text), self._count, self._length]]

    def size(self) -> int:
        return self.path.stat().st_size

    def disk_needed(self) -> int:
        return 0

    def open(self, llama: LlamaCpp, work: Path, device: torch.device) -> tuple[GgufFile, Reference]:
        return (file := GgufFile(self.path)), Reference.of_gguf(llama, file, work / "reference")

    def as_hollow_gguf(self, work: Path) -> Path:
        return self.path

    def measure_imatrix(self, llama: LlamaCpp, source: Path, output: Path) -> None:
        self._tokens_used = measure_imatrix(llama, source, self._text, self._count, self._length, output)

    def record(self, command: str, settings: dict[str, Any]) -> dict[str, Any]:
        calibration = self._corpus and {
            "data": self._corpus.identity["data"],
            "samples": self._count,
            "seq_len": self._length,
        }
        return {
            "source": {"name": self.path.name, "sha256": self._hash},
            "recipe": {
                "version": 1,
                "model": self.path.name,
                "calibration": calibration or {"data": "none"},
                command: settings,
            },
            "calibration": self._corpus and {**self._corpus.identity, "tokens_used": self._tokens_used},
        }

    @cached_property
    def _hash(self) -> str:
        return hash_file(self.path)


def _spread(text: str, count: int, length: int) -> str:
    size = length * CHARACTERS_PER_TOKEN
    if len(text) <= count * size:
        return text
    return "".join(text[(start := index * len(text) // count) : start + size] for index in range(count))
