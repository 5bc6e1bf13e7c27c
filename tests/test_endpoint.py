import socket
import subprocess
import time
from urllib.request import urlopen

import pytest

from wq.llama.programs import find_llama_cpp


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


@pytest.fixture
def server(converted, listener):
    program, port = find_llama_cpp(None, 1).folder / "llama-server", listener.getsockname()[1]
    if not program.exists():
        pytest.skip("needs WQ_LLAMA_CPP with llama-server")
    listener.close()
    command = [program, "-m", converted, "--host", "127.0.0.1", "--port", port, "-t", 1, "--api-key", "secret"]
    with subprocess.Popen(
        [*map(str, command), "--grammar", "root ::= [a-z ]{500}"], stderr=subprocess.DEVNULL
    ) as process:
        for _ in range(300):
            try:
                urlopen(f"http://127.0.0.1:{port}/health").close()
                break
            except OSError:
                time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
        process.kill()


def test_llama_server(wq, server, monkeypatch):
    flags = ("eval", "--endpoint", server, "--concurrency", 1, "--concurrency", 2, "--repeats", 2)
    wq(*flags).refused("401", "WQ_ENDPOINT_KEY")
    monkeypatch.setenv("WQ_ENDPOINT_KEY", "secret")
    result = wq(*flags, "--json").ok()
    assert [row["concurrency"] for row in result.json["endpoint"]["speed"]] == [1, 2]
    assert all(row["tokens_per_second"]["min"] > 0 for row in result.json["endpoint"]["speed"])
    assert "secret" not in result.out + result.err
    wq(*flags, "--min-tokens-per-second", 1e9).refused("--min-tokens-per-second", code=3)


def test_a_server_that_stalls_or_is_gone(wq, listener):
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    wq("eval", "--endpoint", url, "--timeout", 0.2).refused("stalled", code=1)
    listener.close()
    wq("eval", "--endpoint", url).refused("cannot reach", code=1)
    wq("eval", "--endpoint", "file:///models").refused("plain URL")
