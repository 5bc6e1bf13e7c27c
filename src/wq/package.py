"""Makes a complete checkpoint of a backend's tensors, and accounts for every tensor of the source."""

import json
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from wq import memory
from wq.backends import Piece
from wq.errors import Failed
from wq.plan import Plan
from wq.shards import ShardWriter
from wq.source.model import Model


def package(plan: Plan, pieces: Iterable[Piece], folder: Path) -> dict[str, Any]:
    """Returns the record's account of the weights."""
    model, checkpoint = plan.model, plan.model.checkpoint
    folder.mkdir()
    writer = ShardWriter(folder)
    sizes: dict[str, int] = {}
    metadata: dict[str, str] = {}
    config: dict[str, Any] = {}
    for piece in pieces:
        batch = piece.tensors
        metadata |= piece.metadata
        config |= piece.config
        modules = {name: checkpoint.saved_key(name).rpartition(".")[0] for name in batch}
        writer.add({f"{modules[name]}.{part}": tensor for name in batch for part, tensor in batch[name].items()})
        sizes |= {name: sum(tensor.nbytes for tensor in parts.values()) for name, parts in batch.items()}
    if missing := [name for name in plan.schemes if f"{name}.weight" not in sizes]:
        raise Failed(f"the {plan.settings.backend} backend did not quantize {missing[0]}")

    memory.release()
    twins = checkpoint.redundant_twins()
    for name in checkpoint.keys:
        if name not in sizes and name not in twins:
            writer.add({checkpoint.saved_key(name): checkpoint.read_stored(name)})
    writer.close(plan.format.metadata(metadata))
    _write_config(plan, config, folder)
    copy_side_files(model, folder)

    layers = [layer for layer in model.skeleton.layers if layer.name in plan.schemes]
    quantized_count = sum(layer.rows * layer.columns for layer in layers)
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    return {
        "source_bytes": checkpoint.files.size,
        "bytes": size,
        "bits_per_weight": round(8 * size / model.skeleton.parameter_count, 3),
        "bits_per_quantized_weight": round(8 * sum(sizes[f"{one.name}.weight"] for one in layers) / quantized_count, 3),
        "quantized_layers": len(layers),
        "layers_by_bits": dict(Counter(str(bits) for bits in sorted(one.bits for one in plan.schemes.values()))),
        "quantized_share": round(quantized_count / model.skeleton.parameter_count, 4),
        "dropped_tensors": [*checkpoint.stale, *(checkpoint.keys[name] for name in twins)],
    }


def copy_side_files(model: Model, folder: Path) -> None:
    for name in model.side_files:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(model.repository.fetch(name), folder / name)


def _write_config(plan: Plan, changes: dict[str, Any], folder: Path) -> None:
    skeleton, checkpoint = plan.model.skeleton, plan.model.checkpoint

    def spellings(name: str) -> list[str]:
        """Loaders look a layer up by its name in the model, in the file, or in the language model alone."""
        saved = checkpoint.saved_key(f"{name}.weight") if f"{name}.weight" in checkpoint.keys else name
        return list(dict.fromkeys([name, saved.removesuffix(".weight"), name.replace(".language_model.", ".")]))

    untouched = [one for name in skeleton.linear_names() if name not in plan.schemes for one in spellings(name)]
    ignored = [*skeleton.spared, *(layer.name for layer in skeleton.layers if layer.name not in plan.schemes)]
    schemes = {one: scheme for name, scheme in plan.schemes.items() for one in spellings(name)}
    config = plan.model.portable_config
    config["quantization_config"] = plan.format.config(schemes, list(dict.fromkeys(untouched)), ignored) | changes
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
