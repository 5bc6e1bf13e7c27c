"""The check for a GGUF file. llama.cpp itself computes the KL, so the metadata is tested along with the weights."""

import math
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wq import progress
from wq.calibration.documents import read_corpus
from wq.errors import GateFailed, Refused
from wq.evaluate.check import WINDOW_LENGTH, judge, window_count
from wq.evaluate.probe import SAMPLED_ROWS, require_related
from wq.gguf_file.header import FLOAT_TYPES, GgufFile
from wq.llama.programs import LlamaCpp
from wq.machine import faithful_arithmetic
from wq.source.model import Model
from wq.source.runner import Runner

LOGIT_RANGE = 16  # nats below the top that llama-perplexity's file keeps
NOISE = 2e-3  # llama.cpp rounds activations to 8 bits
CONVERSION_LIMIT = 0.05
CONVERSION_WINDOWS = 1
WEIGHTS_PER_CHUNK = 2**20


class Reference:
    """The source's predictions for the second half of each window, in llama-perplexity's file."""

    def __init__(self, llama: LlamaCpp, path: Path, length: int) -> None:
        self.llama, self.path, self.length = llama, path, length

    def record(self, model: Model, windows: Tensor, device: torch.device) -> Iterator[None]:
        """Writes the file, a block at each step."""
        runner = Runner(model.skeleton, model.checkpoint, faithful_arithmetic(device, model.dtype))
        (count, length), batches = windows.shape, list(runner.embed(runner.split(windows)))
        for index in progress.track(range(len(model.skeleton.blocks)), "Measuring the source"):
            runner.advance(index, batches)
            yield
        hidden, head = torch.cat([batch.hidden[:, length // 2 : -1] for batch in batches]), runner.head()
        with self.path.open("wb") as file:
            for index, window in enumerate(hidden):
                logits = head(window)
                if not logits.sum(dtype=torch.float32).isfinite():
                    raise Refused(f"{model.name} itself gives NaN on ordinary text; the source model is broken")
                if index == 0:
                    file.write(b"_logits_" + struct.pack("<3i", length, logits.shape[1], count))
                    file.write(windows.int().numpy().tobytes())
                for part in logits.split(16):
                    file.write(_encode(part).cpu().numpy().tobytes())

    @classmethod
    def of_gguf(cls, llama: LlamaCpp, source: GgufFile, path: Path) -> Reference:
        text = path.with_suffix(".txt")
        text.write_text("".join(map(str, read_corpus("builtin", True, 0).documents)), encoding="utf-8")
        length = min(WINDOW_LENGTH, source.header.context_length or WINDOW_LENGTH)
        count = window_count(source.header.weight_count)
        arguments = ["-m", source.path, "-f", text, "-c", length, "--chunks", count, "-t", llama.threads]
        llama.run("perplexity", [*arguments, "--kl-divergence-base", path], "Measuring the source")
        return cls(llama, path, length)

    def measure(self, file: Path, description: str, windows: int | None = None) -> dict[str, float]:
        path = self.path if windows is None else self._first(windows)
        arguments = ["-m", file, "-c", self.length, "-b", self.length, "-t", self.llama.threads, "--kl-divergence"]
        # The last row of the running table, since the closing figures are left out for few tokens.
        last_row = rf"(?m)^ *{windows or self._count()} +(?:\S+ ± +\S+ +){{2}}(\S+) ± +\S+ +\S+ ± +\S+ % +(\S+) ±"
        arguments += ["--kl-divergence-base", path, "--no-warmup"]
        finished = self.llama.run("perplexity", arguments, description, check=False, last_words=last_row)
        if reason := re.search(r"error loading model: (.*)", finished.log):
            raise GateFailed(f"llama.cpp cannot load the file: {reason[1]}")
        if finished.code or not (row := re.search(last_row, finished.log)):
            raise finished.failure()
        return {"kl": max(float(row[1]), 0.0), "top1": float(row[2]) / 100}

    @property
    def tokens(self) -> int:
        return self._count() * (self.length - 1 - self.length // 2)

    def _count(self) -> int:
        with self.path.open("rb") as file:
            return struct.unpack("<8s3i", file.read(20))[3]

    def _first(self, windows: int) -> Path:
        with self.path.open("rb") as file:
            magic, length, vocabulary, count = struct.unpack("<8s3i", file.read(20))
            ids = file.read(4 * length * count)[: 4 * length * windows]
            size = (self.path.stat().st_size - file.tell()) // count * windows
            shorter = self.path.with_suffix(".short")
            shorter.write_bytes(struct.pack("<8s3i", magic, length, vocabulary, windows) + ids + file.read(size))
        return shorter


def _encode(logits: Tensor) -> Tensor:
    """Per token: a step and a lowest log-probability as floats, then each entry as 16 bits of steps above that."""
    log_p = logits.log_softmax(-1, dtype=torch.float32)
    lowest = log_p.amax(-1, keepdim=True) - LOGIT_RANGE
    step = torch.full_like(lowest, LOGIT_RANGE / 65535)
    steps = log_p.sub_(lowest).div_(step).round_().clamp_(0, 65535).int().short()
    return torch.cat([torch.cat([step, lowest], 1).view(torch.int16), steps, steps[:, : steps.shape[1] % 2]], 1)


def check_conversion(reference: Reference, converted: GgufFile) -> None:
    kl = reference.measure(converted.path, "Checking the conversion", CONVERSION_WINDOWS)["kl"]
    if not kl <= CONVERSION_LIMIT:
        raise GateFailed(f"even unquantized, llama.cpp does not compute what the source does (KL {kl:.3g})")


def check_gguf(reference: Reference, file: GgufFile, source: GgufFile, plain_kl: float | None) -> dict[str, Any]:
    """`plain_kl` is that of llama.cpp's own rounding, unless that is the file itself."""
    for name in progress.track(file.tensors, "Decoding every tensor"):
        _require_sound(file, source, name, close=plain_kl is None)
    measured = reference.measure(file.path, "Checking in llama.cpp")
    llama = reference.llama
    arguments = ["-m", file.path, "-p", "Once upon a time", "-n", 8, "-c", 64, "-t", llama.threads, "--temp", 0]
    finished = llama.run("completion", [*arguments, "--no-conversation", "--no-warmup", "--ignore-eos"], check=False)
    if finished.code:
        raise GateFailed(str(finished.failure("cannot generate from the file")))
    return judge(measured, plain_kl, NOISE, reference.tokens)


def _require_sound(file: GgufFile, source: GgufFile, name: str, close: bool) -> None:
    """With no yardstick for the KL, each tensor must at least be nearer to its source than zeros are."""
    if not file.can_decode(name):
        return
    rows, columns = len(file.rows(name)), file.tensors[name].shape[-1]
    close = close and file.tensors[name].type not in FLOAT_TYPES
    error = size = 0.0
    if (entry := file.tensors[name]).type not in FLOAT_TYPES:
        sample = (
            torch.from_numpy(one.decode(name, slice(0, rows, -(-rows // SAMPLED_ROWS)))) for one in (file, source)
        )
        require_related(name, next(sample), next(sample), 8 * entry.size // entry.count)
    for start in range(0, rows, step := max(1, WEIGHTS_PER_CHUNK // columns)):
        with np.errstate(all="ignore"):
            values = torch.from_numpy(file.decode(name, slice(start, start + step)))
        original = torch.from_numpy(source.decode(name, slice(start, start + step))) if close else values.new_zeros(())
        error += float((values - original).square_().sum())
        size += float(original.square().sum())
    if not math.isfinite(error):
        raise GateFailed(f"{name} decodes to NaN or infinity")
    if close and error > 0.99 * size + 1e-12:
        raise GateFailed(f"{name} does not decode to anything like its source")
