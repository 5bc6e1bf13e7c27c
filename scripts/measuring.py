"""What the benchmarks share: peers in environments of their own, and measuring a whole command."""

import json
import math
import os
import re
import subprocess
import sys
import time
import venv
from contextlib import suppress
from pathlib import Path

import psutil

SCRIPTS = Path(__file__).resolve().parent / "peers"
WQ = [sys.executable, "-m", "wq"]
# The other peers are among wq's own dependencies.
PEER_PACKAGES = {
    "llm-compressor": ["llmcompressor"],
    "gptqmodel": ["gptqmodel", "optimum"],
    "auto-round": ["auto-round", "gguf", "sentencepiece"],
}


def absolute_if_local(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).exists() else name


def slug(text: str) -> str:
    return re.sub(r"\W+", "-", text)


def complete_inputs(inputs: dict, work: Path) -> dict:
    """Adds what peers need from wq. In a process of its own, so that this one stays small."""
    path = work / "inputs.json"
    path.write_text(json.dumps(inputs))
    subprocess.run([sys.executable, SCRIPTS / "write_inputs.py", path], check=True, stdout=sys.stderr)
    return json.loads(path.read_text())


def peer_command(peer: str, inputs: dict, output: Path, environments: Path) -> tuple[str, list]:
    """The peer's name, with its version if it is installed for the purpose, and the command that runs it."""
    python, name = Path(sys.executable), peer
    if peer in PEER_PACKAGES:
        python = _peer_python(peer, environments)
        code = "import sys, importlib.metadata as m; print(m.version(sys.argv[1]))"
        name += " " + subprocess.check_output([python, "-c", code, PEER_PACKAGES[peer][0]], text=True).strip()
    path = output.with_name(f"{output.name}.json")
    path.write_text(json.dumps(inputs))
    return name, [python, SCRIPTS / f"run_{peer.replace('-', '_').replace('.', '_')}.py", path, output]


def _peer_python(name: str, environments: Path) -> Path:
    folder = environments / name
    python, installed = folder / "bin" / "python", folder / "installed"
    if not installed.exists():
        print(f"Installing {name}", file=sys.stderr)
        venv.create(folder, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_PACKAGES[name]], check=True, stdout=sys.stderr)
        installed.touch()
    return python


def measure(command: list, log: Path, limit: float = math.inf) -> dict:
    """Peak memory is the larger of the kernel's figure for one process and the sampled sum over all of them."""
    environment = {"GPTQMODEL_CPU_WORKERS": "2", **os.environ}
    start = last_spoke = time.perf_counter()
    peak = written = silence = 0
    with log.open("w") as sink:
        child = psutil.Popen(list(map(str, command)), stdout=sink, stderr=sink, env=environment, cwd=log.parent)
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            now, size = time.perf_counter(), log.stat().st_size
            silence, last_spoke, written = max(silence, now - last_spoke), now if size > written else last_spoke, size
            with suppress(psutil.Error):
                family = [child, *child.children(recursive=True)]
                peak = max(peak, sum(one.memory_info().rss for one in family))
                if now - start > limit:
                    for one in reversed(family):
                        one.kill()
            time.sleep(0.02 if now - start < 2 else 0.1)
    seconds = round(time.perf_counter() - start, 2)
    if ended[1]:
        failure = {"error": f"failed; see {log}", "exit_code": os.waitstatus_to_exitcode(ended[1])}
        return {"stopped_after": seconds} if seconds > limit else failure
    largest = ended[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": seconds, "peak_bytes": max(peak, largest), "longest_silence": round(silence, 1)}
