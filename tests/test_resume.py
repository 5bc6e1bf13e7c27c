"""A run that stops goes on from its last finished block, alone or with several ranks."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from wq.journal import Journal
from wq.machine import threads

# The command line, in a process that the named rank kills as it is about to commit its second block.
DYING = """
import os, signal, sys
from wq.cli import main
from wq.journal import Journal
commit = Journal.commit
def dying(journal, *args, **kwargs):
    if journal.steps == 1 and os.environ.get("RANK", "0") == os.environ["DIES"]:
        os.kill(os.getpid(), signal.SIGKILL)
    commit(journal, *args, **kwargs)
Journal.commit = dying
sys.exit(main())
"""


def contents(path):
    return {file.name: file.read_bytes() for file in Path(path).iterdir()}


@pytest.fixture
def interrupted(wq, monkeypatch):
    """Runs a command until SIGTERM arrives, when so many steps are in the journal."""

    def run(steps, *arguments):
        commit = Journal.commit

        def stopping(journal, *args, **kwargs):
            if journal.steps == steps:
                signal.raise_signal(signal.SIGTERM)
            commit(journal, *args, **kwargs)

        with monkeypatch.context() as patch:
            patch.setattr(Journal, "commit", stopping)
            wq(*arguments, "-o", "out").refused("interrupted", code=143)
        assert not [*Path("out").glob("[!.]*")]

    return run


def ranks(*arguments, dies="none"):
    """Two ranks through torchrun, on loopback."""
    Path("../dying.py").write_text(DYING)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    command = [sys.executable, *map(str, [*launch, "../dying.py", *arguments])]
    environment = os.environ | {"DIES": dies, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("model_type", "flags", "steps", "after"),
    [
        ("llama", ["awq"], 1, "1 of 2\n"),
        ("llama", ["gptq", "--effort", "balanced"], 1, "1 of 2 of the backward pass"),
        ("gpt2", ["gptq", "--effort", "balanced"], 2, "2 of 2 of the backward pass"),
        ("llama", ["gptq", "--effort", "best"], 3, "1 of 2\n"),
        ("mixtral", ["gptq", "--work-dir", "../w"], 1, "1 of 2\n"),
        ("llama", ["ptq", "--bits", 3], 1, "1 of 2\n"),
    ],
)
def test_the_same_bytes_as_an_unbroken_run(wq, source, quick, interrupted, model_type, flags, steps, after):
    arguments = (flags[0], source(model_type), *(() if flags[0] == "ptq" else quick), *flags[1:])
    wq(*arguments, "-o", "unbroken").ok()
    interrupted(steps, *arguments)
    assert Path("../w").exists() == ("--work-dir" in flags) != Path(".out.partial").exists()
    assert f"Resuming after block {after}" in wq(*arguments, "-o", "out").ok().err
    assert contents("out") == contents("unbroken")
    assert not [*Path("..").rglob("*.partial")]


@pytest.mark.parametrize("calibrated", [True, False])
def test_gguf(wq, wide, quick, interrupted, no_conversion, calibrated):
    flags = quick if calibrated else ("--calibration", "none")
    arguments = ("gguf", wide, *flags, "--type", "Q4_K_M", "--type", "Q3_K_M")
    wq(*arguments, "-o", "unbroken").ok()
    interrupted(1, *arguments)
    assert "Resuming after block 1 of 2" in wq(*arguments, "-o", "out").ok().err
    assert contents("out") == contents("unbroken")


@pytest.mark.parametrize("change", ["seed", "bits", "format", "model", "activations", "results"])
def test_changed_inputs_and_damaged_work_never_resume(wq, source, quick, interrupted, change):
    interrupted(1, "gptq", source(), *quick)
    files = {"activations": "activations/3.1", "results": "0.safetensors"}
    if change in files:
        with Path(".out.partial/journal", files[change]).open("r+b") as file:
            file.seek(5000)
            file.write(b"damage")
    flags = {"seed": ("--seed", 1), "bits": ("--bits", 8), "format": ("--format", "compressed-tensors")}.get(change, ())
    assert "Resuming" not in wq("gptq", source(seed=int(change == "model")), *quick, *flags, "-o", "out").ok().err


def test_batches_that_do_not_fit_in_memory_give_the_same_bytes(wq, source, text, monkeypatch):
    arguments = ("awq", source(), "--calibration", text, "--seq-len", 64, "--effort", "balanced")
    wq(*arguments, "-o", "paused").ok()
    monkeypatch.setattr("wq.engine.walk.Walk._room_to_pause", lambda *_: 1)
    wq(*arguments, "-o", "replayed").ok()
    assert contents("paused") == contents("replayed")


def test_two_ranks_match_one_and_survive_a_death(wq, source, text):
    arguments = ("gptq", source(), "--calibration", text, "--seq-len", 64, "--format", "compressed-tensors", "--json")
    alone = wq(*arguments, "-o", "alone").ok().json
    assert ranks(*arguments, "-o", "out", dies="1").returncode
    assert not Path("out").exists()
    resumed = ranks(*arguments, "-o", "out")
    assert resumed.returncode == 0, resumed.stderr
    assert "Resuming after block 1 of 2" in resumed.stderr
    assert json.loads(resumed.stdout)["check"]["kl"] == pytest.approx(alone["check"]["kl"], rel=0.1)
    assert sorted(path.name for path in Path().iterdir()) == ["alone", "out"]


def test_two_ranks_with_a_backward_pass_into_gguf(wq, wide, quick):
    arguments = ("gguf", wide, *quick, "--effort", "balanced", "--json")
    alone, shared = wq(*arguments, "-o", "alone").ok().json, ranks(*arguments, "-o", "out")
    assert shared.returncode == 0, shared.stderr
    assert json.loads(shared.stdout)["check"]["kl"] == pytest.approx(alone["check"]["kl"], rel=0.15)


@pytest.mark.parametrize("model_type", ["gpt2", "mixtral", "qwen3_5"])
def test_batches_on_two_threads_give_the_same_bytes_after_a_stop(wq, source, text, interrupted, model_type):
    arguments = ("gptq", source(model_type), "--calibration", text, "--seq-len", 64, "--effort", "balanced", "--json")
    with threads(1):  # and puts the count back afterwards
        alone = wq(*arguments, "--threads", 1, "-o", "alone").ok().json
        shared = wq(*arguments, "--threads", 2, "-o", "unbroken").ok().json
        interrupted(1, *arguments, "--threads", 2)
        wq(*arguments, "--threads", 2, "-o", "out").ok()
    assert shared["check"]["kl"] == pytest.approx(alone["check"]["kl"], rel=0.15)
    assert contents("out") == contents("unbroken")


def test_a_retry_that_does_not_fit_keeps_the_finished_blocks(wq, source, quick, interrupted, monkeypatch):
    interrupted(1, "gptq", source(), *quick)
    with monkeypatch.context() as patch:
        patch.setattr("wq.memory.limit", lambda _: 10**8)
        wq("gptq", source(), *quick, "-o", "out").refused("too little memory")
    assert "Resuming after block 1 of 2" in wq("gptq", source(), *quick, "-o", "out").ok().err
