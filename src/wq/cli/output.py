"""Keeps stdout for the result and stderr for wq's own words."""

import atexit
import gc
import json
import logging
import math
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from wq import progress
from wq.errors import Refused


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Libraries print banners and advice, some from native code. WQ_DEBUG=1 shows it all, on stderr."""
    # OpenMP's threads would otherwise spin for so long that a second job on the same cores slows both tenfold.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # GPT-QModel imports Arrow, whose own allocator reserves a gigabyte at once, which counts under `ulimit -d`.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    debug = bool(os.environ.get("WQ_DEBUG"))
    if not debug:
        os.environ.setdefault("COMPRESSED_TENSORS_LOG_DISABLED", "true")
        if not progress.console.is_terminal:
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        logging.disable(logging.ERROR)
    sys.stdout.flush()
    saved, sink = os.dup(1), os.dup(2) if debug else os.open(os.devnull, os.O_WRONLY)
    os.dup2(sink, 1)
    # Never closed: libraries keep the stream that they saw at import, and write to it at exit.
    stream = os.fdopen(sink, "w")
    try:
        with redirect_stdout(stream), warnings.catch_warnings(action="default" if debug else "ignore"):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
        logging.disable(logging.NOTSET)


@contextmanager
def without_collection() -> Iterator[None]:
    """Libraries make up to a million objects, and none of them is garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def heavy_imports() -> Iterator[None]:
    with without_collection(), progress.spinner("Starting"):
        yield
    # Triton reports the objects that were frozen as leaks, in 30 lines, after wq's last word.
    atexit.register(lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), 2))
    progress.start_beating()


def require_writable(path: Path | None, suffixes: tuple[str, ...]) -> None:
    """Before the long work. The suffix also keeps a slip of the hand from replacing an input."""
    if path and path.suffix.lower() not in suffixes:
        raise Refused(f"{path} must end in {' or '.join(suffixes)}")
    if path and (path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise Refused(f"cannot write {path}")


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    table = Table(box=None, show_header=bool(header), header_style="bold", pad_edge=False)
    rows = [[Text(str(cell)) for cell in row] for row in rows]
    for name in header or [""] * len(rows[0]):
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(width=None if sys.stdout.isatty() else 240)
    if title:
        console.print(Text(title, "bold underline"))
    console.print(table, "")


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(_finite(result)))


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
