"""Figures for the report and for `wq sim`."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

SMALLEST_ERROR = 1e-9


def scatter(points: Mapping[int, tuple[float, float]], x_label: str) -> str:
    """KL against something, as a data URL. Points carry the numbers of the report's rows, since names overlap."""
    figure = Figure(figsize=(5.2, 3.6), layout="constrained")
    axes = figure.subplots()
    for number, point in points.items():
        axes.scatter(*point, s=260, color=f"C{(number - 1) % 10}", zorder=2, clip_on=False, alpha=0.85)
        axes.annotate(str(number), point, ha="center", va="center", color="white", weight="bold")
    axes.set(xlabel=x_label, ylabel="KL to the baseline (lower is better)")
    axes.margins(0.15)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def save_heatmap(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    errors: dict[str, dict[str, float]] = {}
    for row in rows:
        setting = f"{row['bits']} bits, group {row['group_size']}"
        setting += f", {row['protect_ratio']:.0%} protected" if row["protect_ratio"] else ""
        errors.setdefault(row["layer"], {})[setting] = max(row["output_error"], SMALLEST_ERROR)
    settings = list(next(iter(errors.values())))
    figure = Figure(figsize=(5 + 0.5 * len(settings), 2.5 + 0.13 * len(errors)), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow([list(row.values()) for row in errors.values()], aspect="auto", norm=LogNorm(), cmap="magma_r")
    axes.set_xticks(range(len(settings)), settings, rotation=45, ha="left", fontsize=8)
    axes.xaxis.tick_top()
    axes.set_yticks(range(len(errors)), list(errors), fontsize=7)
    figure.colorbar(image, label="relative output error", shrink=min(1, 30 / len(errors)), anchor=(0, 1))
    figure.savefig(path)
