"""A folder with just what belongs to a model, for other programs, which read whatever they find."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wq.shards import ShardWriter
from wq.source.model import Model


def _needs_rewriting(model: Model) -> bool:
    """Other programs fail on stale buffers and on old pickles, or would store a tied tensor twice."""
    files = model.repository.weight_files
    return not files[0].endswith(".safetensors") or bool(
        model.adapter or model.checkpoint.stale or model.checkpoint.redundant_twins()
    )


def prepare_view(model: Model, work: Path, with_weights: bool = True, changes: Mapping[str, Any] = {}) -> Path:
    """`changes` are to config.json."""
    view = work / "view" / model.short_name
    view.mkdir(parents=True)
    linked = list(model.side_files)
    if with_weights and _needs_rewriting(model):
        checkpoint, writer = model.checkpoint, ShardWriter(view)
        for name in sorted(checkpoint.keys.keys() - set(checkpoint.redundant_twins())):
            writer.add({checkpoint.saved_key(name): checkpoint.read_stored(name)})
        writer.close()
    elif with_weights:
        linked += [*model.repository.weight_files, *model.repository.matching(["model.safetensors.index.json"])]
    for name in linked:
        (view / name).parent.mkdir(exist_ok=True)
        (view / name).symlink_to(model.repository.fetch(name))
    config = {"architectures": [type(model.skeleton.model).__name__], **model.portable_config, **changes}
    (view / "config.json").write_text(json.dumps(config))
    return view
