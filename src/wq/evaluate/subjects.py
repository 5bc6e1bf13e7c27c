"""The models of one evaluation, each as dense weights for the baseline's architecture."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from wq.errors import Refused
from wq.evaluate.request import Request
from wq.evaluate.stock import dense_weights
from wq.gguf_file.header import GgufFile
from wq.gguf_file.placement import place, row_orders
from wq.inspection import format_name
from wq.machine import Arithmetic
from wq.recipe import load_recipe
from wq.record import Record
from wq.source.artifact import Artifact
from wq.source.checkpoint import Weights
from wq.source.model import Model
from wq.source.repository import Repository, open_repository
from wq.source.runner import Runner

SAME_TOKENS = 0.98  # the converter respells a few added tokens


@dataclass(frozen=True)
class Subject:
    name: str
    format: str
    path: Path
    bytes: int
    runner: Runner


class GgufWeights:
    def __init__(self, file: GgufFile, baseline: Model) -> None:
        self._file, self._baseline = file, baseline

    def read(self, name: str) -> Tensor:
        original = self._baseline.checkpoint.read(name)
        names = (name, self._baseline.skeleton.tied.get(name, name))
        placement = next(
            filter(None, (place(self._file, one, original, self._baseline.head_size) for one in names)), None
        )
        if placement is None or not self._file.can_decode(placement.name):
            raise Refused(f"{self._file.path.name} has no tensor that wq can read as {name} of {self._baseline.name}")
        stored = placement.decode(self._file)
        if original.ndim > 1:
            return stored if placement.is_in_order else stored[placement.order.argsort()]
        # The converter adds 1 to norms that multiply by 1 + weight, and reorders a bias along with its rows.
        orders = row_orders(name, original.shape, self._baseline.head_size)
        forms = [stored[0] - 1, *(stored[0][order.argsort()] for order in orders)]
        return min(forms, key=lambda form: float((form - original).norm()))


def open_subject(artifact: Artifact, baseline: Model, arithmetic: Arithmetic) -> Subject:
    vocabulary = baseline.tokenizer.get_vocab()
    different = Refused(f"{artifact.name} and {baseline.name} have different vocabularies")
    if artifact.gguf:
        file = GgufFile(artifact.repository.fetch(artifact.gguf))
        tokens = file.header.metadata.get("tokenizer.ggml.tokens", [])
        if sum(vocabulary.get(token) == index for index, token in enumerate(tokens)) < SAME_TOKENS * len(vocabulary):
            raise different
        runner = Runner(baseline.skeleton, GgufWeights(file, baseline), arithmetic)
        return Subject(artifact.name, "gguf", file.path, file.path.stat().st_size, runner)
    model = Model(artifact.repository, baseline.trust_remote_code)
    if model.tokenizer.get_vocab() != vocabulary or model.skeleton.vocabulary_size != baseline.skeleton.vocabulary_size:
        raise different
    return model_subject(artifact.name, model, arithmetic)


def model_subject(name: str, model: Model, arithmetic: Arithmetic) -> Subject:
    weights: Weights = dense_weights(model)
    kind, size = format_name(model.quantization or {}), model.checkpoint.files.size
    return Subject(name, kind, model.repository.folder, size, Runner(model.skeleton, weights, arithmetic))


def open_baseline(records: dict[str, Record], request: Request) -> Model:
    """`records` is by artifact. --baseline is a SOURCE, so it may be a recipe or an adapter too."""
    name, revision, adapter = None, None, request.adapter
    if request.baseline:
        recipe = load_recipe(request.baseline, "eval", {"adapter": adapter})
        name, revision, adapter = recipe.model, recipe.revision, recipe.adapter
    repository = _find_recorded(records, "source", "--baseline", name, revision)
    if repository and repository.is_adapter and not adapter:
        repository, adapter = _find_recorded(records, "source", "--baseline", repository.base_name), name
    if repository is None:
        raise Refused(f"{next(iter(records))} has no record of its source; give it with --baseline")
    return Model(repository, request.trust_remote_code, _find_recorded(records, "adapter", "--adapter", adapter))


def _find_recorded(
    records: dict[str, Record], role: str, flag: str, given: str | None, revision: str | None = None
) -> Repository | None:
    """The source or the adapter that the records name, unless another is given."""
    recorded = [(artifact, record[role]) for artifact, record in records.items() if role in record]
    if not recorded:
        return open_repository(given, revision) if given else None
    (first, identity), *others = recorded
    if other := next((name for name, one in others if _version(one) != _version(identity) and not given), None):
        raise Refused(f"{first} and {other} were made from different {role}s; choose one with {flag}")
    if "commit" in identity and given in (None, identity["name"]):
        return open_repository(identity["name"], identity["commit"])
    if given is None:
        raise Refused(f"{first} was made from a local {role}, {identity['name']}; give it with {flag}")
    return open_repository(given, revision)


def require_made_from(artifact: str, identity: dict[str, str], repository: Repository | None) -> None:
    """A folder cannot be compared with a commit, nor with the hash of a GGUF source."""
    if repository is None or ("commit" in identity) != bool(repository.commit) or identity["name"].endswith(".gguf"):
        return
    if _version(identity) != _version(repository.identity()):
        raise Refused(f"{repository.name} is not the model that {artifact} was made from: its hash differs")


def _version(identity: dict[str, str]) -> str:
    return identity.get("commit") or identity["sha256"]
