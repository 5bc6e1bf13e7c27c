"""An artifact's model card, for the Hub."""

import re
from pathlib import Path
from typing import Any

import yaml

from wq.record import Record
from wq.source.model import Model

CARD_NAME = "README.md"
INHERITED = ("license", "license_name", "license_link", "language")


def inherited_metadata(model: Model) -> dict[str, Any]:
    """From the front matter of the source's own card."""
    if CARD_NAME not in model.repository.files:
        return {}
    text = model.repository.fetch(CARD_NAME).read_text(encoding="utf-8-sig", errors="replace")
    front = re.match(r"\s*---\n(.*?)\n---", text, re.DOTALL)
    try:
        metadata = yaml.safe_load(front[1]) if front else None
    except yaml.YAMLError:
        return {}
    return {key: metadata[key] for key in INHERITED if key in metadata} if isinstance(metadata, dict) else {}


def write_card(folder: Path, model: Model, inherited: dict[str, Any], record: Record) -> None:
    weights, check = record["weights"], record["check"]
    metadata = {**inherited, "library_name": "transformers", "tags": ["wq", record["format"]]}
    if bases := [one.name for one in (model.repository, model.adapter) if one and one.commit]:
        metadata |= {"base_model": bases[0] if len(bases) == 1 else bases, "base_model_relation": "quantized"}
    licence = "Its licence is the source's" + ("." if "license" in inherited else ", whose card does not name it.")
    folded = " Its channels are rescaled, so the source's LoRA adapters do not fit it." * bool(
        record["backend"].get("folded")
    )
    recipe = yaml.safe_dump({key: value for key, value in record["recipe"].items() if value}, sort_keys=False)
    indented = "".join(f"    {line}\n" for line in recipe.splitlines())  # a code block that no name can end
    (folder / CARD_NAME).write_text(
        f"---\n{yaml.safe_dump(metadata)}---\n\n"
        f"# {_plain(model.short_name)} ({record['format']})\n\n"
        f"{_plain(model.name)}, quantized with wq. {licence}{folded}\n\n"
        "| Size | Bits per weight | KL to the source | KL of plain rounding | Top-1 agreement |\n"
        "|---|---|---|---|---|\n"
        f"| {weights['bytes'] / 1e6:,.1f} MB | {weights['bits_per_weight']:.2f} | {check['kl']} "
        f"| {check['plain_rounding_kl']} | {check['top1']:.1%} |\n\n"
        f"KL is in nats, on {check['tokens']:,} tokens of wq's held-out text, from the saved files.\n\n"
        f"## Recipe\n\n{indented}",
        encoding="utf-8",
    )


def _plain(name: str) -> str:
    return re.sub(r"[^\w ./-]", lambda found: f"&#{ord(found[0])};", name)
