"""Progress on stderr: bars on a terminal, plain lines elsewhere."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta

from rich.console import Console
lazy from rich.live import Live
lazy from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
lazy from rich.spinner import Spinner

SECONDS_BETWEEN_LINES = 5

# Without markup, a path or a layer name that holds brackets is printed as it is.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@dataclass(eq=False)
class _Phase:
    description: str
    total: float
    done: float = 0
    start: float = field(default_factory=time.monotonic)
    expected_end: float = 0

    def report(self, done: float) -> None:
        if done > self.done:
            self.done, self.expected_end = done, self.start + (time.monotonic() - self.start) * self.total / done

    def __str__(self) -> str:
        now = time.monotonic()
        if now >= self.expected_end:
            return f"{self.description}: {timedelta(seconds=round(now - self.start))} so far"
        left = timedelta(seconds=round(self.expected_end - now))
        return f"{self.description}: {self.done / self.total:.0%}, {left} left"


_phases: list[_Phase] = []
_started = threading.Event()


def start_beating() -> None:
    """The first line is held back for the imports, so that a refusal which follows them at once is the only one."""
    _started.set()


def say(message: str) -> None:
    start_beating()
    console.print(message)


@contextmanager
def heartbeat() -> Iterator[None]:
    """Without a terminal, a line every few seconds, however long a single step takes."""
    ended, whole = threading.Event(), _Phase("Working", 1)

    def beat() -> None:
        _started.wait(SECONDS_BETWEEN_LINES)  # from a cold disk, the imports alone take several times as long
        while not ended.wait(SECONDS_BETWEEN_LINES):
            console.print(str([whole, *_phases][-1]))

    _started.clear()
    thread = threading.Thread(target=(lambda: None) if console.is_terminal else beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        _started.set()
        thread.join()


def spinner(description: str) -> AbstractContextManager[object]:
    """For a wait that may end in a refusal, which is one line: only on a terminal, and gone afterwards."""
    if not console.is_terminal:
        return nullcontext()

    # Libraries that are imported meanwhile keep the streams that they see.
    return Live(
        Spinner("dots", description), console=console, transient=True, redirect_stdout=False, redirect_stderr=False
    )


@contextmanager
def bar(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes how much is done so far."""
    if not console.is_terminal:
        say(description)
        _phases.append(phase := _Phase(description, total))
        try:
            yield phase.report
        finally:
            _phases.remove(phase)
        return

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    # One block of a large model takes minutes, and rich's default would forget its pace after 30 s.
    with Progress(*columns, console=console, refresh_per_second=2, speed_estimate_period=3600) as display:
        task = display.add_task(description, total=total)
        yield lambda done: display.update(task, completed=done)
        display.update(task, completed=total)


def track[T](items: Collection[T], description: str) -> Iterator[T]:
    with bar(description, len(items)) as report:
        for done, item in enumerate(items, 1):
            yield item
            report(done)
