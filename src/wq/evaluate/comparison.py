"""All of `wq eval`: measure, gate, report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wq.errors import Failed, GateFailed, Refused
from wq.evaluate.gates import Gates
from wq.evaluate.request import Request
lazy from wq.evaluate.artifacts import Evaluation
lazy from wq.evaluate.endpoint import Endpoint
lazy from wq.evaluate.report import write_report

Server = tuple[str, str | None, float, Sequence[int]]  # URL, model, timeout, concurrencies


def run_comparison(
    request: Request, server: Server | None, gates: Gates, report: Path | None
) -> tuple[dict[str, Any], Failed | None]:
    """What could be measured is returned even when something failed."""
    result: dict[str, Any] = {"artifacts": [], "notes": []}
    if server:
        result["endpoint"] = Endpoint(*server[:3]).measure(server[3], request.repeats)
    if request.artifacts:
        result |= Evaluation(request).run()
    errors = [entry for entry in result["artifacts"] if "error" in entry]
    named = (
        one["error"] if one["artifact"] in one["error"] else f"{one['artifact']}: {one['error']}" for one in errors
    )
    result["failures"] = [*named, *gates.misses(result)]
    if report:
        write_report(result, report)
    if not result["failures"]:
        return result, None
    # An artifact that could not be measured outranks a missed gate.
    kind = {1: Failed, 2: Refused, 3: GateFailed}[max((entry["exit_code"] for entry in errors), default=3)]
    return result, kind("; ".join(result["failures"]), partial_result=result)
