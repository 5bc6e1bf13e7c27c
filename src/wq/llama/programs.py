"""Finds llama.cpp's programs, and runs them."""

import os
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path

from wq import children, progress
from wq.children import Finished, Fraction, Reply
from wq.errors import Refused
from wq.llama.source import built_programs

PROGRAMS = tuple(
    f"llama-{name}" for name in ("quantize", "imatrix", "perplexity", "completion", "tokenize", "batched-bench")
)
ATTEMPTS, RETRY_SECONDS = 3, 20  # at least so many and for so long: the quickest runs lose their log most


@dataclass(frozen=True)
class LlamaCpp:
    folder: Path
    threads: int

    def run(
        self,
        program: str,
        arguments: Sequence[object],
        description: str | None = None,
        fraction: Fraction = lambda _: None,
        cwd: Path | None = None,
        check: bool = True,
        environment: Mapping[str, str] | None = None,
        last_words: str = "",
        reply: Reply | None = None,
    ) -> Finished:
        """`last_words` matches the end of a whole log. The programs can exit before their logger has written it."""
        name, deadline = f"llama-{program}", time.monotonic() + RETRY_SECONDS
        command = [self.folder / name, *arguments]
        for attempt in count(1):
            finished = children.run(name, command, description, fraction, environment, cwd, check, reply=reply)
            exhausted = attempt >= ATTEMPTS and time.monotonic() > deadline
            if finished.code or re.search(last_words, finished.log) or exhausted:
                break
            description = None
        return finished

    @cached_property
    def version(self) -> str:
        found = re.search(r"^version: (.+)$", self.run("perplexity", ["--version"]).log, re.MULTILINE)
        return found[1].strip() if found else "unknown"


def given_llama_cpp(given: str | None, threads: int) -> LlamaCpp | None:
    if given := given or os.environ.get("WQ_LLAMA_CPP"):
        root = Path(given).expanduser().resolve()
        folder = min((root, root / "bin", root / "build" / "bin"), key=lambda folder: len(_missing(folder)))
        if missing := _missing(folder):
            raise Refused(f"{given} has no {', '.join(missing)}; give a recent llama.cpp build, or let wq make one")
        return LlamaCpp(folder, threads)
    return None


def find_llama_cpp(given: str | None, threads: int) -> LlamaCpp:
    if llama := given_llama_cpp(given, threads):
        return llama
    if built := built_programs(PROGRAMS, threads):
        return LlamaCpp(built, threads)
    if (on_path := shutil.which(PROGRAMS[0])) and not _missing(Path(on_path).parent):
        progress.say(f"Note: no CMake or C++ compiler to build the pinned llama.cpp; using {Path(on_path).parent}.")
        return LlamaCpp(Path(on_path).parent.resolve(), threads)
    raise Refused(
        "llama.cpp must be built once: install CMake and a C++ compiler (apt install cmake g++), "
        "or install llama.cpp and pass --llama-cpp DIR"
    )


def _missing(folder: Path) -> list[str]:
    return [name for name in PROGRAMS if not os.access(folder / name, os.X_OK)]
