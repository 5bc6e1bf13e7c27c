"""An evaluation as one self-contained page."""

import math
from pathlib import Path
from typing import Any

from jinja2 import Environment

from wq.evaluate.plots import scatter
from wq.evaluate.tables import case_title, models, parting, tables

TEMPLATE = Path(__file__).with_name("report.html")


def write_report(result: dict[str, Any], path: Path) -> None:
    scored = [entry for entry in result["artifacts"] if entry.get("quality")]
    kls = {number: next(iter(entry["quality"].values()))["kl"] for number, entry in enumerate(scored, 1)}
    drawn = [(number, scored[number - 1], kl) for number, kl in kls.items() if math.isfinite(kl)]
    sizes = {number: (entry["bytes"] / 1e6, kl) for number, entry, kl in drawn}
    speeds = {
        number: (entry["cost"]["speed"][0]["tokens_per_second"]["median"], kl)
        for number, entry, kl in drawn
        if "cost" in entry
    }
    plots = {
        label: scatter(points, label)
        for label, points in (("size, MB", sizes), ("tokens per second", speeds))
        if points
    }
    page = Environment(autoescape=True).from_string(TEMPLATE.read_text(encoding="utf-8"))
    helpers = {"case_title": case_title, "parting": parting}
    content = page.render(
        result=result, tables=tables(result), models=models(result), scored=scored, plots=plots, **helpers
    )
    path.write_text(content, encoding="utf-8")
