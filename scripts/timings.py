#!/usr/bin/env python
"""Times every command, backend, format, GGUF type and effort on one model, each beside the fastest peer for it.

    python scripts/timings.py MODEL [--only PATTERN]

MODEL is a Hub id, a folder, or `tiny` or `1b` for a random Llama. Times are of whole commands, wq's with its check.
"""

import argparse
import json
import math
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from measuring import SCRIPTS, WQ, absolute_if_local, complete_inputs, measure, peer_command, slug

NATIVE_TYPES = "Q4_K_M Q2_K Q3_K_M IQ4_XS IQ4_NL Q4_0 Q4_1 Q5_0 Q5_1 Q5_K_M Q6_K Q8_0".split()  # noqa: SIM905
REFUSED = 2


@dataclass(frozen=True)
class Feature:
    arguments: str  # of wq. For `eval` and `inspect`, the second word names an earlier feature's output
    peers: tuple[str, ...] = ()  # the first that takes the model is used
    inputs: dict = field(default_factory=dict)

    def peer_job(self) -> tuple:
        return self.arguments.split()[0], self.peers, self.inputs


FEATURES = [
    Feature("gptq", ("llm-compressor", "gptqmodel")),
    Feature("gptq --effort balanced", ("auto-round",)),
    Feature("gptq --effort best", ("auto-round",)),
    Feature("gptq --backend gptqmodel", ("gptqmodel",)),
    *(
        Feature(f"awq{flags}", ("gptqmodel",))
        for flags in ("", " --format gptq", " --format llm-awq", " --backend llm-awq", " --backend gptqmodel")
    ),
    *(Feature(f"ptq --bits 4 --format {name}", ("llm-compressor",)) for name in ("compressed-tensors", "gptq", "awq")),
    *(Feature(f"ptq --scheme {name}", ("torchao",), {"scheme": name}) for name in ("int8", "intx", "float8")),
    *(Feature(f"gguf --type {kind}", ("llama.cpp",), {"types": [kind]}) for kind in NATIVE_TYPES),
    *(
        Feature(f"gguf {flags}", ("llama.cpp",), {"types": ["Q4_K_M"]})
        for flags in ("--backend llama.cpp", "--effort balanced", "--target-size 6bpw")
    ),
    Feature("eval gptq --no-speed", ("transformers",)),
    Feature("eval gguf-type-Q4_K_M --no-speed", ("llama.cpp",)),
    Feature("eval gguf-type-Q4_K_M"),
    Feature("inspect gguf-type-Q4_K_M", ("gguf-dump",)),
    Feature("sim"),
    Feature("wq.sim", ("torchao",), {"scheme": "intx", "in_memory": True}),
]


def wq_command(feature: Feature, args: argparse.Namespace) -> tuple[list, dict]:
    """And what the peer needs to do the same."""
    command, *flags = shlex.split(feature.arguments)
    data = ["--calibration", args.calibration, "--samples", args.samples, "--seq-len", args.seq_len]
    if command == "wq.sim":
        return [sys.executable, SCRIPTS / "run_wq_sim.py", args.model], {}
    if command == "sim":
        return [*WQ, command, args.model, *data], {}
    if command in ("eval", "inspect"):
        folder = args.work / flags.pop(0)
        artifact = str(next(folder.glob("*.gguf"), folder))
        text = ["--baseline", args.model, "--text", args.calibration, "--windows", args.samples, *data[-2:]]
        return [*WQ, command, artifact, *flags, *(text if command == "eval" else [])], {"artifact": artifact}
    shutil.rmtree(output := args.work / slug(feature.arguments), ignore_errors=True)
    return [*WQ, command, args.model, "-o", output, *flags, *([] if command == "ptq" else data)], {"method": command}


def time_together(features: list[Feature], inputs: dict, args: argparse.Namespace) -> list[dict]:
    """Features for which the peer does the same job, so that it runs once, after them."""
    rows = []
    for feature in features:
        command, same = wq_command(feature, args)
        log, limit = args.work / f"{slug(feature.arguments)}.log", args.limit if "--backend" in command else math.inf
        rows.append({"feature": feature.arguments, "wq": measure(command, log, limit), "peer": {}})
    if finished := [row for row in rows if "seconds" in row["wq"]]:
        limit = min(args.limit, max(60, args.patience * max(row["wq"]["seconds"] for row in finished)))
        peer = time_peer(feature.peers, inputs | same | feature.inputs, limit, args)
        for row in finished:
            row["peer"] = peer
    return rows


def time_peer(peers: tuple[str, ...], inputs: dict, limit: float, args: argparse.Namespace) -> dict:
    for peer in peers:
        shutil.rmtree(output := args.work / slug(peer), ignore_errors=True)
        name, command = peer_command(peer, inputs, output, args.environments)
        if "error" not in (measured := measure(command, args.work / f"{output.name}.log", limit)):
            return {"name": name, **measured}
    return {}


def cell(measured: dict) -> str:
    if "stopped_after" in measured:
        return f"over {measured['stopped_after']:.0f}"
    if measured.get("exit_code") == REFUSED:
        return "refused"
    return f"{measured['seconds']:.1f}" if "seconds" in measured else measured.get("error", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=absolute_if_local)
    parser.add_argument("--only", type=re.compile, default="", help="features that match, such as '^gguf'")
    parser.add_argument("--patience", type=float, default=4, help="a peer is stopped at so many times wq's time")
    parser.add_argument("--limit", type=float, default=math.inf, help="seconds for a peer or a wrapped backend")
    parser.add_argument("--calibration", type=absolute_if_local, default="builtin", help="for GGUF also none")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--work", type=Path, default=Path("build/timings"), help="artifacts, logs and results.jsonl")
    parser.add_argument("--environments", type=Path, default=Path("build/peers"))
    args = parser.parse_args()
    args.work, args.environments = args.work.resolve(), args.environments.resolve()
    args.work.mkdir(parents=True, exist_ok=True)
    if args.model in ("tiny", "1b"):
        size, args.model = args.model, str(args.work / args.model)
        if not Path(args.model).exists():
            subprocess.run([sys.executable, SCRIPTS / "write_random_llama.py", size, args.model], check=True)

    inputs = {key: getattr(args, key) for key in ("model", "calibration", "samples", "seq_len")}
    inputs = complete_inputs(inputs | {"method": None, "bits": 4, "group_size": None}, args.work)
    print("| wq | Seconds | Longest silence | Peer | Seconds |\n|---|---|---|---|---|")
    chosen = (feature for feature in FEATURES if args.only.search(feature.arguments))
    for _, features in groupby(chosen, Feature.peer_job):
        for row in time_together(list(features), inputs, args):
            ours, peer = row["wq"], row["peer"]
            cells = f"`{row['feature']}`", cell(ours), ours.get("longest_silence", ""), peer.get("name", ""), cell(peer)
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            with (args.work / "results.jsonl").open("a") as results:
                print(json.dumps(row), file=results)


if __name__ == "__main__":
    main()
