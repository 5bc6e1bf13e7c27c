"""The output path, the check and interruptions: an output that exists is whole and verified."""

import errno
import os
import queue
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file

from wq import children
from wq.cli import quantizing
from wq.destination import Destination
from wq.engine.walk import Walk
from wq.jobs.checkpoint import CheckpointJob
from wq.source.tensors import TensorFiles


def snapshot(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_retry_keeps_the_output_and_holds_it_to_the_gate(wq, source, quick):
    first = wq("gptq", source(), *quick, "--json").ok().json
    written = Path("tiny-llama-gptq/model.safetensors").stat().st_mtime_ns
    assert wq("gptq", source(), *quick, "--json", "--max-kl", 10).ok().json == {**first, "kept": True}
    wq("gptq", source(), *quick, "--max-kl", 1e-9).refused("--max-kl", code=3)
    assert Path("tiny-llama-gptq/model.safetensors").stat().st_mtime_ns == written


def test_other_inputs_need_force(wq, source, quick):
    shutil.copytree(source(), "model")
    wq("gptq", "model", "-o", "out", *quick).ok()
    before = snapshot("out")
    wq("gptq", "model", "-o", "out", *quick, "--bits", 8).refused("other inputs", "--force")
    wq("gptq", "model", "-o", "out", *quick, "--seed", 1).refused("other inputs")
    wq("gptq", source(seed=1), "-o", "out", *quick).refused("other inputs")
    Path("model/chat_template.jinja").write_text("changed")
    wq("gptq", "model", "-o", "out", *quick).refused("other inputs")
    wq("gptq", "model", "-o", "out", *quick, "--force", "--max-kl", 1e-9).refused("--max-kl", code=3)
    assert snapshot("out") == before
    assert wq("gptq", "model", "-o", "out", *quick, "--bits", 8, "--force", "--json").ok().json["kept"] is False
    assert snapshot("out") != before
    assert sorted(os.listdir()) == ["model", "out"]  # noqa: PTH208


def test_a_changed_output_is_not_kept(wq, source, quick):
    wq("gptq", source(), "-o", "out", *quick).ok()
    Path("out/model.safetensors").write_bytes(b"cut")
    wq("gptq", source(), "-o", "out", *quick).refused("model.safetensors has changed")


def test_force_spares_what_is_not_a_model_and_every_input(wq, source, quick):
    shutil.copytree(source(), "models/mine")
    shutil.copytree(source(), "other")
    Path("other/text.txt").write_text("Some text to calibrate on.")
    Path("project").mkdir()
    Path("project/config.json").write_text("{}")
    Path("link").symlink_to("models/mine")
    before = snapshot()
    wq("gptq", "models/mine", "-o", "project", *quick).refused("not made by wq")
    wq("gptq", "models/mine", "-o", "project", "--force", *quick).refused("not a model folder")
    for output in ("models/mine", "models", "link", "..", "models/mine/config.json"):
        wq("gptq", "models/mine", "-o", output, "--force", *quick).refused("is or holds")
    wq("gptq", "models/mine", "-o", "other", "--force", "--calibration", "other/text.txt").refused("text.txt")
    assert snapshot() == before


def test_an_empty_folder_is_used(wq, source, quick):
    Path("out").mkdir()
    wq("gptq", source(), "-o", "out", *quick).ok()
    assert Path("out/wq.json").is_file()


def test_two_runs_do_not_share_an_output(wq, source, quick):
    with Destination(Path("out"), False, []).staging() as work:
        (work / "theirs").touch()
        wq("gptq", source(), "-o", "out", *quick).refused("another run", code=1)
        assert (work / "theirs").exists()


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_interruption_in_the_first_block_leaves_nothing(wq, source, quick, monkeypatch, number, code):
    monkeypatch.setattr("wq.engine.statistics.Statistics.add_pair", lambda *_: signal.raise_signal(number))
    assert wq("gptq", source(), *quick, "--json").refused("interrupted", code=code).json["exit_code"] == code
    assert not any(Path().iterdir())


def test_a_full_disk_is_exit_1_and_loses_no_work(wq, source, quick, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("wq.package.shutil.copyfile", fail)
        wq("gptq", source(), *quick, "-o", "out").refused("No space left", code=1)
    assert [path.name for path in Path().iterdir()] == [".out.partial"]
    assert "Resuming after block 2 of 2" in wq("gptq", source(), *quick, "-o", "out").ok().err
    assert [path.name for path in Path().iterdir()] == ["out"]


@pytest.mark.parametrize(
    ("owner", "step", "line"),
    [
        (quantizing, "heavy_imports", "Working: "),
        (CheckpointJob, "__init__", "Working: "),
        (Walk, "quantize_block", "Quantizing: "),
    ],
)
def test_a_long_step_is_not_silent(wq, source, quick, monkeypatch, owner, step, line):
    lines, original = queue.SimpleQueue(), getattr(owner, step)

    def waiting_for_a_line(*arguments):
        while not lines.get(timeout=30).startswith(line):
            pass
        return original(*arguments)

    monkeypatch.setattr("wq.progress.SECONDS_BETWEEN_LINES", 0.01)
    monkeypatch.setattr("wq.progress.console.print", lines.put)
    monkeypatch.setattr(owner, step, waiting_for_a_line)
    wq("gptq", source(), *quick).ok()


def test_a_large_model_is_checked_on_half_the_text(wq, source, monkeypatch):
    small = wq("ptq", source(), "-o", "small", "--bits", 4, "--json").ok().json["check"]
    monkeypatch.setattr("wq.evaluate.check.LARGE_FROM", 0)
    large = wq("ptq", source(), "-o", "large", "--bits", 4, "--json").ok().json["check"]
    assert 2 * large["tokens"] == small["tokens"]
    assert large["kl"] == pytest.approx(small["kl"], rel=0.2)


def test_a_terminal_shows_at_once_that_wq_has_started(tmp_path):
    ours, theirs = os.openpty()
    (tmp_path / "empty").mkdir()
    command = [sys.executable, "-m", "wq", "gptq", "./empty"]
    done = subprocess.run(command, stderr=theirs, cwd=tmp_path, env=os.environ | {"TERM": "xterm"})
    shown = os.read(ours, 2**16).decode()
    os.close(ours), os.close(theirs)
    assert done.returncode == 2
    assert shown.index("Starting") < shown.index("empty")


def test_a_tensor_is_read_without_mapping_its_whole_file(tmp_path):
    tensors = {"big": torch.zeros(2**22), "none": torch.zeros(0, 3), "odd": torch.ones(3, dtype=torch.uint8)}
    tensors |= {"scalar": torch.tensor(7), "small": torch.arange(6.0).view(2, 3).bfloat16()}
    save_file(tensors, path := tmp_path / "model.safetensors")
    files = TensorFiles([path])
    assert all(files.read(key).equal(tensor) for key, tensor in tensors.items())
    before = psutil.Process().memory_info().vms
    held = [files.read("small") for _ in range(50)]
    assert psutil.Process().memory_info().vms - before < len(held) * path.stat().st_size / 4


def test_libraries_add_nothing_to_a_refusal_as_the_process_ends(wq_process, source):
    result = wq_process("gptq", source(), "--group-size", 96).refused("96")
    assert result.err.splitlines()[-1].startswith("wq: ")


def test_a_childs_log_ends_with_why_it_failed(tmp_path):
    (script := tmp_path / "fail.py").write_text("raise SystemExit('the reason')")
    finished = children.run("child", children.python_script(script, ["transformers.modeling_utils"]), check=False)
    assert (finished.code, finished.log.splitlines()[-1]) == (1, "the reason")


@pytest.mark.parametrize(("arguments", "code"), [(["--help"], 0), (["gptq", "smollm2", "--effort", "x"], 2)])
def test_help_and_a_refused_recipe_do_not_wait_for_torch(arguments, code):
    check = f"import sys; from wq.cli import main; assert main({arguments}) == {code} and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
