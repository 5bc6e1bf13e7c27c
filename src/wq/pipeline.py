"""The one way through: resolve, plan, quantize, package, verify, move into place."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wq import __version__, memory, progress
from wq.backends import load_backend
from wq.destination import Destination
from wq.evaluate.check import check_checkpoint, check_windows, require_within
from wq.hashing import hash_file, hash_json
from wq.machine import prepare_device
from wq.package import package
from wq.plan import Plan, make_plan
from wq.recipe import Options, Recipe
from wq.record import Record, changed_file, library_versions, read_record, write_record


@dataclass(frozen=True)
class Outcome:
    path: Path
    record: Record
    kept: bool  # it was already there, made from the same inputs


def quantize(command: str, recipe: Recipe, options: Options) -> Outcome:
    device = prepare_device(options.device, options.threads)
    plan = make_plan(command, recipe, device, options.trust_remote_code)
    model, max_kl = plan.model, plan.settings.max_kl
    output = Path(plan.settings.output or f"{model.name.rpartition('/')[2]}-{command}")
    destination = Destination(output, options.force, plan.input_paths())
    windows = check_windows(model)

    if destination.is_occupied() and not options.force:
        record = _require_same_inputs(plan, destination)
        require_within(record["check"]["kl"], max_kl)
        return Outcome(output, record, kept=True)

    _require_finite_weights(plan)
    with destination.staging() as work:
        notes: dict[str, Any] = {}
        folder = work / "artifact"
        memory.release()
        weights = package(plan, load_backend(plan.settings.backend).quantize(plan, work, notes), folder)
        memory.release()
        check = check_checkpoint(folder, model, plan.schemes, windows, device)
        require_within(check["kl"], max_kl)
        content = {
            "wq_version": __version__,
            "command": command,
            "format": plan.format.name,
            "loader": plan.loader,
            "source": model.repository.identity(),
            "recipe": plan.resolved_recipe(),
            "calibration": plan.calibration.record(),
            "weights": weights,
            "backend": notes,
            "check": check,
            "versions": library_versions(),
            "inputs_sha256": _hash_inputs(plan),
        }
        record = write_record(folder, content)
        destination.commit(folder)
    return Outcome(output, record, kept=False)


def _require_same_inputs(plan: Plan, destination: Destination) -> Record:
    record = read_record(destination.path)
    if record is None:
        raise destination.refusal("was not made by wq")
    if record["inputs_sha256"] != _hash_inputs(plan):
        raise destination.refusal("was made from other inputs or settings")
    if name := changed_file(destination.path, record):
        raise destination.refusal(f"its {name} has changed since wq wrote it")
    return record


def _hash_inputs(plan: Plan) -> str:
    repository = plan.model.repository
    return hash_json(
        {
            "wq": __version__,
            "weights": repository.commit or repository.weights_hash,
            "side_files": {name: hash_file(repository.fetch(name)) for name in plan.model.side_files},
            "tokens": plan.calibration.record()["tokens_sha256"],
            "shape": plan.calibration.ids.shape,
            plan.command: plan.resolved_recipe()[plan.command],
        }
    )


def _require_finite_weights(plan: Plan) -> None:
    """One quick pass now is cheaper than finding NaN in the last block."""
    checkpoint = plan.model.checkpoint
    for name in progress.track(checkpoint.parameter_names(), "Reading the weights"):
        checkpoint.require_finite(name)
