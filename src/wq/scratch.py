"""Folders for unfinished work. Each belongs to one run at a time."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from wq import progress
from wq.errors import Failed, GateFailed, Refused, Shortage

JOURNAL = "journal"  # the only part that outlives a run


@contextmanager
def scratch_folder(folder: Path, output: Path) -> Iterator[Path]:
    """Empty but for an earlier run's journal. It is gone afterwards, unless a retry could resume from it."""
    created = [parent for parent in folder.parents if not parent.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        _lock(handle, folder, output)
        resumable = False
        try:
            _clear(folder)
            yield folder
        except BaseException as error:
            final = isinstance(error, Refused | GateFailed) and not isinstance(error, Shortage)
            resumable = not final and any(folder.glob(f"{JOURNAL}/*.json"))
            raise
        finally:
            if resumable:
                _clear(folder)
                progress.say(f"The finished blocks are kept in {folder}; the same command resumes from them.")
            else:
                shutil.rmtree(folder, ignore_errors=True)
                with suppress(OSError):
                    for parent in created:
                        parent.rmdir()
    finally:
        os.close(handle)


def used_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _lock(handle: int, folder: Path, output: Path) -> None:
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The run that held the lock may have removed the folder between our opening and locking it.
        if not os.path.samestat(os.fstat(handle), folder.stat()):
            raise FileNotFoundError
    except (BlockingIOError, FileNotFoundError) as error:
        raise Failed(f"another run is writing {output}; try again when it ends") from error


def _clear(folder: Path) -> None:
    for path in folder.iterdir():
        if not path.is_dir() or path.is_symlink():
            path.unlink()
        elif path.name != JOURNAL:
            shutil.rmtree(path)
