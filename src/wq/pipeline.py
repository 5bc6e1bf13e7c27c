"""The one way through: resolve, plan, quantize, package, verify, move into place."""

import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal

from wq import __version__, memory
from wq.backends.native_walk import assist
from wq.destination import Destination
from wq.errors import Refused, Shortage
from wq.hashing import hash_json
from wq.jobs import Job
from wq.jobs.checkpoint import CheckpointJob
from wq.jobs.gguf import GgufJob
from wq.machine import prepare_device
from wq.ranks import Ranks, joined
from wq.recipe import Options, Recipe
from wq.record import Record, changed_file, library_versions, read_record, record_path, write_record
from wq.scratch import scratch_folder, used_bytes

SURELY_NEEDED = 0.8  # of the forecast of memory, which is rough


@dataclass(frozen=True)
class Outcome:
    path: Path
    record: Record
    kept: bool  # it was already there, made from the same inputs


def quantize(command: str, recipe: Recipe, options: Options) -> list[Outcome]:
    """Under `torchrun`, only the first rank has outcomes."""
    device = prepare_device(options.device, options.threads)
    with joined(device) as ranks:
        job = _plan(command, recipe, options, device)
        destinations = {path: Destination(path, options.force, job.input_paths()) for path in job.outputs}
        if ranks.leads:
            outcomes = _lead(command, job, destinations, options)
            ranks.exchange()
            return outcomes
        with scratch_folder(_work_folder(destinations[job.outputs[0]], options, ranks), job.outputs[0]) as work:
            assist(job.model, job.windows, work, device)
        return []


def preview(command: str, recipe: Recipe, options: Options) -> dict[str, Any]:
    """What `quantize` would do, without reading a weight."""
    job = _plan(command, recipe, options, device := prepare_device(options.device, options.threads))
    places = [Destination(path, options.force, job.input_paths()) for path in job.outputs]
    with tempfile.TemporaryDirectory() as work:
        outputs = job.preview(Path(work))
    work_folder = _work_folder(places[0], options, Ranks.current())
    return {
        "dry_run": True,
        "outputs": [{"output": str(path), **outputs[path]} for path in job.outputs],
        "device": str(device),
        "memory_bytes": job.work and job.work.memory,
        "disk_bytes": sum(job.disk_needed()),
        "seconds": job.work and job.work.seconds,
        "shortage": _shortage(job, places[0].path, work_folder),
    }


def _plan(command: str, recipe: Recipe, options: Options, device: torch.device) -> Job:
    return GgufJob(recipe, options, device) if command == "gguf" else CheckpointJob(command, recipe, options, device)


def _lead(command: str, job: Job, destinations: dict[Path, Destination], options: Options) -> list[Outcome]:
    companions = {path: text for output in job.outputs for path, text in job.companions(output).items()}
    for path, text in companions.items():
        beside = Destination(path, options.force, job.input_paths())
        if beside.is_occupied() and not options.force and not (path.is_file() and path.read_bytes() == text.encode()):
            raise beside.refusal("is not the one that this run would write")

    kept = {
        path: _keep(job, path, place)
        for path, place in destinations.items()
        if place.is_occupied() and not options.force
    }
    wanted = {path: place for path, place in destinations.items() if path not in kept}
    made = _make(command, job, wanted, options) if wanted else {}
    for path, text in companions.items():
        path.expanduser().write_text(text, encoding="utf-8")
    return [Outcome(path, (kept | made)[path], path in kept) for path in job.outputs]


def _keep(job: Job, output: Path, destination: Destination) -> Record:
    record = read_record(destination.path)
    if record is None:
        raise destination.refusal("was not made by wq")
    if record["inputs_sha256"] != _hash_inputs(job, output):
        raise destination.refusal("was made from other inputs or settings")
    if name := changed_file(destination.path, record):
        raise destination.refusal(f"its {name} has changed since wq wrote it")
    job.gate(record)
    return record


def _make(command: str, job: Job, destinations: dict[Path, Destination], options: Options) -> dict[Path, Record]:
    """No output is moved into place until all have passed."""
    first = next(iter(destinations.values()))
    with ExitStack() as stack:
        folders = {path: stack.enter_context(place.staging()) for path, place in destinations.items()}
        work = next(iter(folders.values()))
        if options.work_dir:
            work = stack.enter_context(scratch_folder(_work_folder(first, options, Ranks.current()), first.shown))
        if shortage := _shortage(job, first.path, work):
            raise Shortage(shortage)
        staged = {path: folder / "new" / destinations[path].path.name for path, folder in folders.items()}
        for path in staged.values():
            path.parent.mkdir()

        records = job.make(staged, work)
        for path, record in records.items():
            job.gate(record)
            versions = library_versions() | record.get("versions", {})
            content = {"wq_version": __version__, "command": command, **record, "versions": versions}
            records[path] = write_record(staged[path], content | {"inputs_sha256": _hash_inputs(job, path)})
        for path, place in destinations.items():
            place.commit(staged[path], [record_path(staged[path])] if staged[path].is_file() else [])
    return records


def _work_folder(place: Destination, options: Options, ranks: Ranks) -> Path:
    rank = "" if ranks.leads else f".rank{ranks.number}"
    if not options.work_dir:
        return place.partial(rank)
    folder = Path(options.work_dir).expanduser().resolve()
    if folder.is_relative_to(place.path) or folder.is_file():
        raise Refused(f"--work-dir {options.work_dir} must be a folder outside the output")
    return folder / f"{place.path.name}-{hash_json(str(place.path))[:8]}{rank}.partial"


def _shortage(job: Job, output: Path, work: Path) -> str | None:
    if job.work and SURELY_NEEDED * job.work.memory > (limit := memory.limit(job.work.device)):
        return f"too little memory: this needs about {decimal(job.work.memory)}, and the limit is {decimal(limit)}"
    beside, scratch = job.disk_needed()
    needs: Counter[int] = Counter()
    for path, size, where in (
        (output, beside, "beside the output"),
        (work, scratch - used_bytes(work), "for its work"),
    ):
        folder = next(parent for parent in path.parents if parent.exists())
        needs[disk := folder.stat().st_dev] += size
        if needs[disk] > (free := shutil.disk_usage(folder).free):
            advice = "; --work-dir can put the work on another disk" if path == work else ""
            return (
                f"too little disk: this needs about {decimal(needs[disk])} {where}, and {decimal(free)} is free{advice}"
            )
    return None


def _hash_inputs(job: Job, output: Path) -> str:
    return hash_json([__version__, job.inputs(output)])
