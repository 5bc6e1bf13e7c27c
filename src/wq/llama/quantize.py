"""llama-quantize and llama-imatrix."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from wq.children import Finished, counted
from wq.errors import Refused, suggest
from wq.gguf_file.header import TYPES
from wq.llama.programs import LlamaCpp
from wq.llama.source import PIN
from wq.recipe import Gguf

IMATRIX_NAME = "imatrix.gguf"  # llama-quantize records the name that it is given, so it runs beside the file
OFFERED = re.compile(r"^ *\d+ +or +(\S+) *:", re.MULTILINE)
PLANNED = re.compile(r"\] (\S+) +- \[.*type = +(\w+), size = .*?MiB(?: -> .*\((\w+)\))?$", re.MULTILINE)
FALLBACK = re.compile(r"(\S+) +- ncols +(\d+) not divisible by +(\d+) \(required for type +(\w+)\).*?back to +(\w+)")
NEEDS_IMATRIX = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "IQ3_XXS", "Q2_K_S")


@dataclass(frozen=True)
class TypePlan:
    """What llama.cpp's rules make of one file type."""

    tensors: dict[str, str]  # the type of each
    fallbacks: list[dict[str, object]]


def require_known_types(llama: LlamaCpp | None, settings: Gguf, has_imatrix: bool) -> None:
    """None stands for the pinned llama.cpp, which need not be built to answer."""
    offered = (
        OFFERED.findall(llama.run("quantize", ["--help"], check=False).log) if llama else PIN["file_types"].split()
    )
    for name in settings.type:
        if name not in offered:
            guess = suggest(name, offered)
            listed = f" The types are {', '.join(offered)}" if guess.endswith("?") else ""
            raise Refused(f"unknown type {name}; {guess}{listed}")
        if name in NEEDS_IMATRIX and not has_imatrix:
            raise _needs_imatrix(name)
    known = [name for name, _, _ in TYPES.values()]
    for rule in settings.tensor_type:
        if not rule.partition("=")[0] or "=" not in rule:
            raise Refused(f"--tensor-type takes PATTERN=TYPE, such as attn_v=Q8_0, not '{rule}'")
    by_rule = [rule.partition("=")[2] for rule in settings.tensor_type]
    for name in filter(None, [*by_rule, settings.output_tensor_type, settings.token_embedding_type]):
        if name.upper() not in known:
            raise Refused(f"unknown tensor type {name}; {suggest(name, known)}")


def plan_types(llama: LlamaCpp, source: Path, file_type: str, settings: Gguf, imatrix: Path | None) -> TypePlan:
    arguments = ["--dry-run", *_options(settings, imatrix), source, file_type]
    finished = llama.run("quantize", arguments, cwd=imatrix and imatrix.parent, check=False)
    if "will require an imatrix" in finished.log:
        raise _needs_imatrix(file_type)
    tensors = {name: (new or old).upper() for name, old, new in PLANNED.findall(finished.log)}
    if finished.code or not tensors:
        raise _explain(finished)
    for rule in settings.tensor_type:
        if not any(re.search(rule.partition("=")[0].lower(), name) for name in tensors):
            raise Refused(f"--tensor-type {rule} matches no tensor; they are named like {list(tensors)[-1]}")
    fallbacks: list[dict[str, object]] = [
        {"tensor": name, "wanted": wanted.upper(), "type": used.upper(), "why": f"{columns} is no multiple of {block}"}
        for name, columns, block, wanted, used in FALLBACK.findall(finished.log)
    ]
    return TypePlan(tensors, fallbacks)


def quantize(
    llama: LlamaCpp,
    source: Path,
    output: Path,
    file_type: str,
    settings: Gguf,
    imatrix: Path | None,
    metadata: Sequence[str],
) -> None:
    overrides = [part for entry in metadata for part in ("--override-kv", entry)]
    arguments = [*_options(settings, imatrix), *overrides, source, output, file_type, llama.threads]
    fraction = counted(r"\[ *(\d+)/ *(\d+)\]")
    finished = llama.run("quantize", arguments, f"Writing {file_type}", fraction, imatrix and imatrix.parent, False)
    if finished.code or not output.is_file():
        raise _explain(finished)


def measure_imatrix(llama: LlamaCpp, source: Path, text: str, count: int, length: int, output: Path) -> int:
    """Returns the tokens that it was measured on."""
    text_file = output.with_name("calibration.txt")
    text_file.write_text(text, encoding="utf-8")
    arguments = ["-m", source, "-f", text_file.name, "-o", output.name, "-t", llama.threads, "--chunks", count]
    arguments += ["--process-output", "--parse-special", "--no-escape", "--output-frequency", count + 1]
    while True:
        fraction = counted(r"\[(\d+)\]", count)
        finished = llama.run(
            "imatrix", [*arguments, "-c", length], "Measuring importance", fraction, output.parent, False
        )
        # It wants two whole windows; with less text, the windows get shorter.
        short = re.search(r"tokenizes to only (\d+) tokens", finished.log)
        if not short or not 2 <= int(short[1]) // 2 < length:
            break
        length = int(short[1]) // 2
    chunks = re.search(r"computing over (\d+) chunks", finished.log)
    if finished.code or not chunks or not output.is_file():
        raise finished.failure()
    return int(chunks[1]) * length


def _options(settings: Gguf, imatrix: Path | None) -> list[str]:
    values = [
        ("--imatrix", imatrix and imatrix.name),
        ("--output-tensor-type", settings.output_tensor_type),
        ("--token-embedding-type", settings.token_embedding_type),
        *(("--tensor-type", rule) for rule in settings.tensor_type),
    ]
    return [str(part) for pair in values if pair[1] for part in pair]


def _needs_imatrix(file_type: str) -> Refused:
    return Refused(f"{file_type} needs calibration; drop --calibration none, or give --imatrix FILE")


def _explain(finished: Finished) -> Exception:
    found = re.search(r"failed to quantize: (.*(?:imatrix|importance matrix|regex|architecture).*)", finished.log)
    if found or re.search(r"load_(legacy_)?imatrix: (failed|no data|missing)", finished.log):
        return Refused(f"llama-quantize: {found[1] if found else 'the importance matrix cannot be read'}")
    return finished.failure()
