"""`wq eval`: an artifact beside the model that it was made from."""

from dataclasses import dataclass
from typing import Any

from wq.calibration.windows import held_out_windows, window_length
from wq.errors import Refused
from wq.evaluate.quality import compare
from wq.evaluate.stock import dense_weights
from wq.machine import faithful_arithmetic, prepare_device
from wq.record import RECORD_NAME
from wq.source.model import Model
from wq.source.repository import Repository, open_repository
from wq.source.runner import Runner


@dataclass(frozen=True)
class Request:
    artifact: str
    baseline: str | None
    texts: list[str]
    windows: int
    seq_len: int | None
    trust_remote_code: bool
    device: str | None
    threads: int | None


def evaluate(request: Request) -> dict[str, Any]:
    device = prepare_device(request.device, request.threads)
    artifact = Model(open_repository(request.artifact), request.trust_remote_code)
    baseline = Model(_find_baseline(artifact.repository, request.baseline), request.trust_remote_code)
    if artifact.tokenizer.get_vocab() != baseline.tokenizer.get_vocab():
        raise Refused(f"{artifact.name} and {baseline.name} have different vocabularies")
    length = window_length(baseline, request.seq_len)
    texts = {text: held_out_windows(baseline, text, request.windows, length).ids for text in request.texts}
    arithmetic = faithful_arithmetic(device, baseline.dtype)
    reference, other = (Runner(model.skeleton, dense_weights(model), arithmetic) for model in (baseline, artifact))
    quality = {
        text: compare(reference, [other], ids, f"Scoring {text}")[0].summary() | {"tokens": ids[:, 1:].numel()}
        for text, ids in texts.items()
    }
    entry = {"artifact": request.artifact, "bytes": artifact.checkpoint.files.size, "quality": quality}
    return {"baseline": baseline.name, "artifacts": [entry]}


def _find_baseline(artifact: Repository, given: str | None) -> Repository:
    source = artifact.read_json(RECORD_NAME).get("source", {}) if RECORD_NAME in artifact.files else {}
    if "commit" in source and given in (None, source["name"]):
        return open_repository(source["name"], source["commit"])
    if given is None:
        known = f"was made from a local folder, {source['name']}" if source else "has no record of its source"
        raise Refused(f"{artifact.name} {known}; give the source with --baseline")
    baseline = open_repository(given)
    if "sha256" in source and not baseline.commit and baseline.weights_hash != source["sha256"]:
        raise Refused(f"{given} is not the model that {artifact.name} was made from: its hash differs")
    return baseline
