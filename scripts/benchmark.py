#!/usr/bin/env python
"""wq beside its peers, in one run: whole-command time, peak memory, size and KL.

    python scripts/benchmark.py MODEL --calibration TEXT --text HELD_OUT [--text ...] [--method gptq|awq|gguf]

Each peer is installed from the package index into an environment of its own, once. Peers get the very token
windows that wq cuts for itself, and otherwise run with their defaults. Run nothing else meanwhile.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from measuring import WQ, absolute_if_local, complete_inputs, measure, peer_command, slug
from rich.console import Console
from rich.table import Table

PEERS = {"gptq": ["llm-compressor", "gptqmodel", "auto-round"], "awq": ["gptqmodel"], "gguf": ["llama.cpp"]}
INPUTS = ("method", "model", "calibration", "samples", "seq_len", "bits", "group_size", "types")


def run_tool(tool: str, inputs: dict, args: argparse.Namespace) -> list[dict]:
    """A row for each artifact. `tool` is a peer, or wq with any further flags."""
    label, (tool, *flags) = slug(tool), shlex.split(tool)
    name, output = shlex.join([tool, *flags]), args.work / label
    shutil.rmtree(output, ignore_errors=True)
    if tool == "wq":
        command = [*WQ, args.method, args.model, "-o", output, "--calibration", args.calibration]
        command += ["--samples", args.samples, "--seq-len", args.seq_len, *flags]
        types = [part for kind in args.types for part in ("--type", kind)]
        command += types if args.method == "gguf" else ["--bits", args.bits, "--group-size", inputs["group_size"]]
    else:
        name, command = peer_command(tool, inputs, output, args.environments)
    print(f"Running {name}", file=sys.stderr)
    measured = measure(command, args.work / f"{label}.log")
    if args.method != "gguf" or "error" in measured:
        return [{"tool": name, "artifact": str(output), **measured}]
    files = {file.stem.rpartition("-")[2]: file for file in sorted(output.glob("*.gguf"))}  # by type, or target size
    return [{"tool": f"{name} {kind}", "artifact": str(file), **measured} for kind, file in files.items()]


def score(rows: list[dict], args: argparse.Namespace) -> None:
    made = [row for row in rows if "error" not in row]
    flags = [*(part for text in args.text for part in ("--text", text)), "--windows", str(args.windows), "--no-speed"]
    command = [*WQ, "eval", *(row["artifact"] for row in made), "--baseline", args.model, *flags, "--json"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    for row, entry in zip(made, result.get("artifacts", [result] * len(made)), strict=True):
        if "error" in entry:
            row["error"] = entry["error"]
        else:
            row |= {"bytes": entry["bytes"], "kl": {text: entry["quality"][text]["kl"] for text in args.text}}


def print_table(rows: list[dict], texts: list[str]) -> None:
    table = Table("tool", "time", "peak memory", "size", *(f"KL {Path(text).stem}" for text in texts), box=None)
    for row in rows:
        if "error" in row:
            table.add_row(row["tool"], row["error"])
            continue
        sizes = f"{row['peak_bytes'] / 1e9:.2f} GB", f"{row['bytes'] / 1e6:.1f} MB"
        table.add_row(row["tool"], f"{row['seconds']:.0f} s", *sizes, *(f"{kl:.3g}" for kl in row["kl"].values()))
    Console(markup=False, width=140).print(table)


def plot(rows: list[dict], text: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for row in (row for row in rows if "error" not in row):
        point = row["seconds"], row["kl"][text]
        axes.plot(*point, "o", color="tab:blue" if row["tool"].startswith("wq") else "tab:gray")
        axes.annotate(row["tool"], point, (0, 6), textcoords="offset points", ha="center", fontsize=8)
    axes.set(xscale="log", xlabel="seconds", ylabel=f"KL on {Path(text).stem}")
    axes.margins(0.15)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_formatter("{x:g}")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "wq"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=absolute_if_local)
    parser.add_argument("--calibration", type=absolute_if_local, default="builtin")
    parser.add_argument("--text", type=absolute_if_local, action="append", help="held-out text (default: builtin)")
    parser.add_argument("--windows", type=int, default=16, help="scored from each text")
    parser.add_argument("--method", choices=PEERS, default="gptq")
    parser.add_argument("--tools", nargs="+", help="peers, wq, or such as 'wq --effort best'; default: all")
    parser.add_argument("--types", nargs="+", default=["Q4_K_M"], help="for gguf; a tool's time is for all of them")
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"), help="artifacts, logs and results.json")
    parser.add_argument("--environments", type=Path, default=Path("build/peers"))
    args = parser.parse_args()
    args.text = args.text or ["builtin"]
    args.work, args.environments = args.work.resolve(), args.environments.resolve()
    args.work.mkdir(parents=True, exist_ok=True)

    inputs = complete_inputs({key: getattr(args, key) for key in INPUTS}, args.work)
    rows = [row for tool in args.tools or ["wq", *PEERS[args.method]] for row in run_tool(tool, inputs, args)]
    score(rows, args)
    (args.work / "results.json").write_text(json.dumps(rows, indent=2) + "\n")
    print_table(rows, args.text)
    plot(rows, args.text[0], args.work / "results.svg")
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
