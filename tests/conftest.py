import json
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache

import pytest

os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # GPT-QModel would compile its decoding for every shape

import tiny
from hub import StandInHub

from wq.cli import main


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def ok(self):
        assert self.code == 0, self.err
        return self

    def refused(self, *words, code=2):
        assert self.code == code, self.err
        assert "Traceback" not in self.err
        (line,) = (line for line in self.err.splitlines() if line.startswith("wq: "))
        for word in words:
            assert word in line
        return self


@pytest.fixture
def wq(tmp_path, monkeypatch, capfd):
    """The command line, run in this process and in an empty folder."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")

    def run(*arguments):
        capfd.readouterr()
        code = main([str(argument) for argument in arguments])
        return Result(code, *capfd.readouterr())

    return run


@pytest.fixture
def wq_process(wq):
    """The same in a process of its own, for what depends on the environment at import."""

    def run(*arguments, **environment):
        command = [sys.executable, "-m", "wq", *map(str, arguments)]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        return Result(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A tiny model's folder, shared between tests: copy it to change it."""

    @cache
    def folder(model_type="llama", **changes):
        return tiny.save(tiny.build(model_type, **changes), tmp_path_factory.mktemp("models") / f"tiny-{model_type}")

    return folder


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text(tiny.PROSE[:12000], encoding="utf-8")
    return path


@pytest.fixture
def quick(text):
    """Flags for a short calibration."""
    return ("--calibration", text, "--samples", 16, "--seq-len", 64)


@pytest.fixture
def hub(tmp_path):
    with StandInHub(tmp_path / "hub-home") as server:
        yield server


@pytest.fixture
def meant(monkeypatch):
    """Fills with the dense weights that the engine chose, before any packing."""
    from wq.engine.walk import Walk

    weights, quantize_block = {}, Walk.quantize_block

    def spy(*arguments):
        results = quantize_block(*arguments)
        weights.update({f"{name}.weight": weight.decode() for name, weight in results[0].layers.items()})
        weights.update(results[0].folded)
        return results

    monkeypatch.setattr(Walk, "quantize_block", spy)
    return weights


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """Wide enough for K-quants, with a tokenizer that the converter knows."""
    return tiny.save_sentencepiece(tiny.build(hidden_size=256), tmp_path_factory.mktemp("models") / "wide")


@pytest.fixture(scope="session")
def converted(wide, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "wide-F16.gguf"
    assert main(["gguf", str(wide), "--type", "F16", "--calibration", "none", "-o", str(path)]) == 0
    return path


@pytest.fixture
def no_conversion(monkeypatch, converted):
    """The converter takes seconds to start."""

    def convert(*_, meanwhile):
        list(meanwhile)
        return converted

    monkeypatch.setattr("wq.jobs.gguf_source.convert", convert)
