"""Which commands, backends, formats, widths and devices go together. A new format or backend is listed only here."""

from collections.abc import Sequence
from dataclasses import dataclass

from wq.scheme import PER_ROW

CT = "compressed-tensors"
BOTH = (True, False)


@dataclass(frozen=True)
class Combination:
    """The first of each sequence is the default. None allows whatever the format holds."""

    command: str
    backend: str
    formats: Sequence[str]
    sym: Sequence[bool]
    scheme: str | None = None  # TorchAO's
    bits: Sequence[int] | None = None
    group_sizes: Sequence[int] | None = None
    default_group_size: int | None = None  # otherwise the largest usual one that fits
    fold: Sequence[bool] = (False,)
    calibrated: bool = True
    ignores: bool = True
    mixes: bool = False
    needs_cuda: bool = False
    model_types: Sequence[str] | None = None

    @property
    def tunes(self) -> bool:
        return self.backend == "native" and self.calibrated

    def __str__(self) -> str:
        choice = f"--scheme {self.scheme}" if self.scheme else f"--backend {self.backend}"
        return f"wq {self.command} {choice}"


COMBINATIONS = (
    Combination("gptq", "native", ("gptq", CT), BOTH, fold=(False, True), mixes=True),
    Combination("gptq", "gptqmodel", ("gptq",), BOTH),
    Combination("awq", "native", ("awq", CT, "gptq", "llm-awq"), (False, True), fold=BOTH, mixes=True),
    Combination("awq", "gptqmodel", ("awq",), (False, True), fold=(True,)),
    Combination(
        "awq", "llm-awq", ("awq", CT, "llm-awq"), (False,), bits=(4,), group_sizes=(32, 64, 128), fold=(True,),
        ignores=False, model_types=("llama", "qwen2", "opt"),
    ),
    Combination("ptq", "native", (CT, "gptq", "awq"), (False, True), calibrated=False, mixes=True),
    Combination("ptq", "torchao", ("torchao",), (True,), "int8", (8,), default_group_size=PER_ROW, calibrated=False),
    Combination("ptq", "torchao", ("torchao",), BOTH, "intx", (4, 1, 2, 3, 5, 6, 7, 8), calibrated=False),
    Combination("ptq", "torchao", ("torchao",), (True,), "float8", (8,), (PER_ROW,), PER_ROW, calibrated=False),
    Combination(
        "ptq", "torchao", ("torchao",), (False,), "int4", (4,), (32, 64, 128, 256), calibrated=False, needs_cuda=True,
    ),
)  # fmt: skip


def formats(command: str | None = None, backend: str | None = None) -> tuple[str, ...]:
    """The default first."""
    rows = (row for row in COMBINATIONS if command in (None, row.command) and backend in (None, row.backend))
    return tuple(dict.fromkeys(name for row in rows for name in row.formats))


def backends(command: str | None = None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(row.backend for row in COMBINATIONS if command in (None, row.command)))
