"""Other programs: their output goes to a log, their progress is shown as wq's, and none outlives wq."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil
from platformdirs import user_cache_path

from wq import progress
from wq.errors import Failed

LAUNCHER = Path(__file__).parent / "scripts" / "launch.py"
POLL_SECONDS, REPORT_SECONDS, CUE_SECONDS = 0.02, 0.5, 30
TAIL_BYTES = 8192
LAST_LINES = 8

Fraction = Callable[[str], float | None]  # from the end of a log, how much is done


def cache_folder() -> Path:
    return Path(os.environ.get("WQ_CACHE") or user_cache_path("wq")).resolve()


def python_script(script: Path, libraries: Sequence[str], python: str = sys.executable) -> list[object]:
    """The start of a command. `libraries` are the heavy modules that the script will import."""
    return [python, LAUNCHER, ",".join(libraries), script]


def counted(pattern: str, total: float | None = None) -> Fraction:
    """Progress from the last match, whose groups are what is done and, without `total`, out of how much."""

    def fraction(tail: str) -> float | None:
        matches = list(re.finditer(pattern, tail))
        return float(matches[-1][1]) / (total or float(matches[-1][2])) if matches else None

    return fraction


@dataclass(frozen=True)
class Finished:
    name: str
    code: int
    log: str
    peak_bytes: int  # sampled

    def failure(self, what: str | None = None) -> Failed:
        """Keeps the log, and shows its last lines."""
        folder = cache_folder() / "logs"
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, prefix=f"{self.name}-", suffix=".log", delete=False) as kept:
            kept.write(self.log)
        lines = [line.strip() for line in self.log.splitlines() if line.strip()]
        for line in lines[-LAST_LINES:]:
            progress.say(f"  {self.name}: {line[:300]}")
        ended = f"was killed by signal {-self.code}" if self.code < 0 else f"exited with {self.code}"
        return Failed(f"{self.name} {what or ended}; its log is {kept.name}")


@dataclass(frozen=True)
class Reply:
    """A child's input, which is held back until its log has the cue."""

    cue: str
    text: str

    def give(self, child: psutil.Popen, log: IO[bytes]) -> None:
        deadline = time.monotonic() + CUE_SECONDS
        while child.poll() is None and time.monotonic() < deadline and self.cue not in _tail(log):
            time.sleep(POLL_SECONDS)
        with suppress(BrokenPipeError), child.stdin:
            child.stdin.write(self.text.encode())


def run(
    name: str,
    command: Sequence[object],
    description: str | None = None,
    fraction: Fraction = lambda _: None,
    environment: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    check: bool = True,
    meanwhile: Iterable[object] = (),
    reply: Reply | None = None,
) -> Finished:
    """`meanwhile` is work of our own, in steps, which is given up if the child fails."""
    program = shutil.which(str(command[0])) or str(command[0])
    with tempfile.TemporaryFile() as log, ExitStack() as stack:
        child = psutil.Popen(
            [os.path.abspath(program), *map(str, command[1:])],  # noqa: PTH100  (resolving would leave a venv)
            stdin=subprocess.PIPE if reply else subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, **(environment or {})},
            cwd=cwd,
            start_new_session=True,
        )
        stack.callback(_end_group, child)
        for _ in meanwhile:
            if child.poll():
                break
        if reply:
            reply.give(child, log)
        report = stack.enter_context(progress.bar(description, 1)) if description else lambda _: None
        done, peak, reported = 0.0, 0, time.monotonic()
        while child.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, child.memory_info().rss)
            time.sleep(POLL_SECONDS)
            if time.monotonic() - reported > REPORT_SECONDS:
                report(done := fraction(_tail(log)) or done)
                reported = time.monotonic()
        log.seek(0)
        finished = Finished(name, child.poll() or 0, _without_secrets(log.read().decode(errors="replace")), peak)
    if check and finished.code:
        raise finished.failure()
    return finished


def _tail(log: IO[bytes]) -> str:
    start = max(0, os.fstat(log.fileno()).st_size - TAIL_BYTES)
    return os.pread(log.fileno(), TAIL_BYTES, start).decode(errors="replace")


def _end_group(child: psutil.Popen) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def _without_secrets(log: str) -> str:
    return re.sub(r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s@]+(?=@)", "***", log)
