"""Loads a checkpoint as a user would, in a process that holds nothing else, and times it: REQUEST (JSON)."""

import json
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
import transformers
lazy from gptqmodel import GPTQModel

lazy from wq.source.skeleton import auto_class

request = json.loads(sys.argv[1])
device = torch.device(request["device"])
peaks = {"load": 0, "prefill": 0, "decode": 0}
seconds: dict[str, float] = {}


def used_bytes() -> int:
    """The device's or the process's, so that what kernels allocate beside torch counts too."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total - free
    return psutil.Process().memory_info().rss


@contextmanager
def phase(name: str) -> Iterator[None]:
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.01):
            peaks[name] = max(peaks[name], used_bytes())

    threading.Thread(target=sample, daemon=True).start()
    start = time.perf_counter()
    yield
    if device.type != "cpu":
        torch.accelerator.synchronize()
    seconds[name] = time.perf_counter() - start
    done.set()
    peaks[name] = max(peaks[name], used_bytes())


def load() -> Any:
    folder, trust = request["folder"], request["trust_remote_code"]
    if request["loader"] == "gptqmodel":
        return GPTQModel.load(folder, device=str(device), trust_remote_code=trust).model
    loader = auto_class(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust))
    return loader.from_pretrained(folder, device_map=str(device), trust_remote_code=trust)


def run(model: Any, batch_size: int) -> tuple[int, float, float]:
    ids = torch.randint(model.get_input_embeddings().num_embeddings, (batch_size, request["prompt_tokens"])).to(device)
    with phase("prefill"):
        output = model(ids, use_cache=True, logits_to_keep=1)
    with phase("decode"):
        for _ in range(request["new_tokens"]):
            output = model(output.logits[:, -1:].argmax(-1), past_key_values=output.past_key_values, use_cache=True)
    return batch_size, seconds["prefill"], seconds["decode"]


def kernel_of(module: torch.nn.Module) -> str | None:
    weight = module._parameters.get("weight")
    if hasattr(module, "qweight"):
        return type(module).__name__
    if weight is None or weight.ndim != 2 or isinstance(module, torch.nn.Embedding):
        return None
    return "dense" if type(weight) is torch.nn.Parameter else type(weight).__name__


torch.set_num_threads(request["threads"])
torch.set_grad_enabled(False)
with phase("load"):
    model = load()
runs = []
for size in request["batch_sizes"]:
    run(model, size)  # to warm up
    runs += [run(model, size) for _ in range(request["repeats"])]
kernels = Counter(filter(None, map(kernel_of, model.modules())))
kernel = next((name for name, _ in kernels.most_common() if name != "dense"), "dense")
result = {
    "runtime": f"transformers {transformers.__version__}",
    "kernel": kernel,
    "expands_weights": kernel == "dense" and getattr(model.config, "quantization_config", None) is not None,
    "load_seconds": seconds["load"],
    "memory_bytes": peaks,
    "runs": runs,
}
print("\nRESULT", json.dumps(result), flush=True)
