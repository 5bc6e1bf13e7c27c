"""The one way through: resolve, plan, quantize, package, verify, move into place."""

import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from wq import __version__
from wq.destination import Destination
from wq.errors import Refused
from wq.hashing import hash_json
from wq.jobs import Job
from wq.jobs.checkpoint import CheckpointJob
from wq.jobs.gguf import GgufJob
from wq.machine import prepare_device
from wq.recipe import Options, Recipe
from wq.record import Record, changed_file, library_versions, read_record, record_path, write_record


@dataclass(frozen=True)
class Outcome:
    path: Path
    record: Record
    kept: bool  # it was already there, made from the same inputs


def quantize(command: str, recipe: Recipe, options: Options) -> list[Outcome]:
    device = prepare_device(options.device, options.threads)
    job = GgufJob(recipe, options, device) if command == "gguf" else CheckpointJob(command, recipe, options, device)
    destinations = {path: Destination(path, options.force, job.input_paths()) for path in job.outputs}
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
    made = _make(command, job, wanted) if wanted else {}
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


def _make(command: str, job: Job, destinations: dict[Path, Destination]) -> dict[Path, Record]:
    """No output is moved into place until all have passed."""
    with ExitStack() as stack:
        folders = {path: stack.enter_context(place.staging()) for path, place in destinations.items()}
        staged = {path: folder / "new" / destinations[path].path.name for path, folder in folders.items()}
        work = next(iter(folders.values())) / "work"
        for folder in (work, *(path.parent for path in staged.values())):
            folder.mkdir()
        if (needed := job.disk_needed()) > (free := shutil.disk_usage(work).free):
            raise Refused(
                f"too little disk: this needs about {decimal(needed)} beside the output, and {decimal(free)} is free"
            )

        records = job.make(staged, work)
        for path, record in records.items():
            job.gate(record)
            versions = library_versions() | record.get("versions", {})
            content = {"wq_version": __version__, "command": command, **record, "versions": versions}
            records[path] = write_record(staged[path], content | {"inputs_sha256": _hash_inputs(job, path)})
        for path, place in destinations.items():
            place.commit(staged[path], [record_path(staged[path])] if staged[path].is_file() else [])
    return records


def _hash_inputs(job: Job, output: Path) -> str:
    return hash_json([__version__, job.inputs(output)])
