"""llm-awq, from the user's checkout and in its own Python; or the files that it has made."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from wq import children
from wq.backends import Piece
from wq.backends.llm_awq_results import apply_search, repack
from wq.errors import Refused
from wq.machine import fast_arithmetic
from wq.plan import Plan
from wq.source.view import prepare_view

SCRIPT = Path(__file__).parent / "scripts" / "run_llm_awq.py"
FEWEST_TOKENS = 512  # its search for clipping samples as many, and crashes on fewer


def quantize(plan: Plan, work: Path, notes: dict[str, Any]) -> Iterator[Piece]:
    notes["folded"] = True
    file = plan.settings.loaded_file
    if file is None:
        return repack(plan, _run(plan, work))
    return apply_search(plan, file) if plan.settings.load_awq else repack(plan, file)


def require_runnable(plan: Plan) -> None:
    _installation()
    assert plan.calibration
    if (tokens := plan.calibration.ids.numel()) < FEWEST_TOKENS:
        raise Refused(f"llm-awq needs at least {FEWEST_TOKENS} tokens of calibration, and this has {tokens}")


def _installation() -> tuple[Path, str]:
    checkout, python = os.environ.get("WQ_LLM_AWQ"), os.environ.get("WQ_LLM_AWQ_PYTHON")
    if not checkout or not Path(checkout, "awq", "quantize").is_dir():
        raise Refused("set WQ_LLM_AWQ to a checkout of mit-han-lab/llm-awq, and WQ_LLM_AWQ_PYTHON to its Python")
    if not python or not shutil.which(python):
        raise Refused("set WQ_LLM_AWQ_PYTHON to a Python that has llm-awq's dependencies (transformers 4.46)")
    return Path(checkout).resolve(), python


def _run(plan: Plan, work: Path) -> Path:
    assert plan.calibration
    (checkout, python), model = _installation(), plan.model
    output, request = work / "weights-v2.pt", work / "request.json"
    # transformers 4 would pass over the newer key in silence, and search with the wrong rotary base.
    rope, changes = dict(model.raw_config.get("rope_parameters") or {}), {}
    if rope:
        changes = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
        if rope.get("rope_type", "default") == "default":
            changes["rope_scaling"] = None
    view = prepare_view(model, work, changes=changes)
    content = {
        "checkout": str(checkout),
        "model": str(view),
        "output": str(output),
        "cuda": plan.device.type == "cuda",
        "cpu_dtype": str(fast_arithmetic(torch.device("cpu"), model.dtype).activations).removeprefix("torch."),
        "group_size": plan.settings.group_size,
        "windows": plan.calibration.ids.tolist(),
    }
    request.write_text(json.dumps(content))
    fraction = children.counted(r"Running AWQ\.\.\.: +(\d+)%", 100)
    environment = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    command = [*children.python_script(SCRIPT, ["transformers.modeling_utils"], python), request]
    finished = children.run("llm-awq", command, "Searching with llm-awq", fraction, environment, work)
    if not output.is_file():
        raise finished.failure("exited 0 without writing its weights")
    return output
