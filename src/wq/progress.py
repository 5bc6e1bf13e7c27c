"""Progress on stderr: bars on a terminal, plain lines elsewhere."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich.console import Console

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 4

# Without markup, a path or a layer name that holds brackets is printed as it is.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    console.print(message)


@contextmanager
def bar(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes how much is done so far."""
    if not console.is_terminal:
        yield _plain_lines(description, total)
        return

    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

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


def track(items: Collection[T], description: str) -> Iterator[T]:
    with bar(description, len(items)) as report:
        for done, item in enumerate(items, 1):
            yield item
            report(done)


def _plain_lines(description: str, total: float) -> Callable[[float], None]:
    start = last_line = time.monotonic()
    say(description)

    def report(done: float) -> None:
        nonlocal last_line
        now = time.monotonic()
        if now - last_line >= SECONDS_BETWEEN_LINES and 0 < done < total:
            last_line = now
            left = timedelta(seconds=round((now - start) * (total - done) / done))
            say(f"{description}: {done / total:.0%}, {left} left")

    return report
