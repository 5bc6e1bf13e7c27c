"""GPT-QModel, in a child process. Its tensors are taken, and the rest of its output is not."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from wq import children
from wq.backends import Piece
from wq.errors import Refused
from wq.machine import fast_arithmetic
from wq.plan import Plan
from wq.source.checkpoint import Checkpoint
from wq.source.tensors import TensorFiles
from wq.source.view import prepare_view

SCRIPT = Path(__file__).parent / "scripts" / "run_gptqmodel.py"
# wq's own keys cover these, or its formats cannot hold what they make.
RESERVED = ("bits", "group_size", "sym", "format", "method", "dynamic", "lm_head", "pack_dtype", "adapter", "rotation")


def quantize(plan: Plan, work: Path, notes: dict[str, Any]) -> Iterator[Piece]:
    model, output = plan.model, work / "gptqmodel"
    request = work / "request.json"
    request.write_text(json.dumps(_request(plan, prepare_view(model, work), output)))
    environment = {"GPTQMODEL_CPU_WORKERS": "2", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    fraction = children.counted(r"\[(\d+) of \d+\]", len(model.skeleton.blocks))
    command = [*children.python_script(SCRIPT, ["gptqmodel"]), request]
    finished = children.run("gptqmodel", command, "Quantizing with GPT-QModel", fraction, environment, work, False)
    if refusal := re.search(r"REFUSED: (.*)", finished.log):
        raise Refused(f"GPT-QModel rejects the settings: {refusal[1]}")
    if finished.code or not any(output.glob("*.safetensors")):
        raise finished.failure()

    theirs = Checkpoint(TensorFiles(sorted(output.glob("*.safetensors"))), model.skeleton)
    saved = json.loads((output / "config.json").read_text())["quantization_config"]
    notes["folded"] = plan.command == "awq"
    yield Piece(config={"desc_act": True} if saved.get("desc_act") else {})
    for index in range(len(model.skeleton.blocks)):
        piece = Piece()
        for name in (name for name in theirs.keys if name.startswith(model.skeleton.prefix(index))):
            module, _, part = name.rpartition(".")
            tensor = theirs.read_stored(name)
            if module in plan.schemes and part not in ("weight", "bias"):
                piece.tensors.setdefault(f"{module}.weight", {})[part] = tensor
            elif name in model.checkpoint.keys and module not in plan.schemes or part == "bias":  # noqa: RUF021
                original = model.checkpoint.read_stored(name)
                if not torch.equal(original.to(tensor.dtype), tensor):  # folded, and not just cast
                    piece.tensors[name] = {part: tensor.to(original.dtype)}
        yield piece


def _request(plan: Plan, view: Path, output: Path) -> dict[str, Any]:
    assert plan.calibration
    options = plan.settings.backend_options
    if reserved := next((key for key in options if key in RESERVED), None):
        raise Refused(f"backend_options cannot set {reserved}; use the recipe's own keys")
    (scheme,) = set(plan.schemes.values())
    ignored = (layer.name for layer in plan.model.skeleton.layers if layer.name not in plan.schemes)
    config: dict[str, Any] = {
        "bits": scheme.bits,
        "group_size": scheme.group_size,
        "sym": scheme.sym,
        "format": "gemm" if plan.command == "awq" else "gptq" if scheme.sym else "gptq_v2",
        "dynamic": {f"-:^{re.escape(name)}$": {} for name in ignored} or None,
        "offload_to_disk_path": str(output.with_name("offload")),
    }
    products = fast_arithmetic(plan.device, plan.model.dtype).products
    return {
        "method": plan.command,
        "model": str(view),
        "output": str(output),
        "device": str(plan.device),
        "widen_products": plan.device.type == "cpu" and products == torch.float32,
        "trust_remote_code": plan.model.trust_remote_code,
        "config": config | options,
        "windows": plan.calibration.ids.tolist(),
    }
