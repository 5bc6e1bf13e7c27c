from typing import Annotated

from typer import Option

from wq.cli import options as shared
from wq.cli.quantizing import run


def command(
    source: shared.Source,
    output: shared.Output = None,
    force: shared.Force = False,
    bits: shared.Bits = None,
    group_size: shared.GroupSize = None,
    sym: shared.Sym = None,
    format: Annotated[str | None, Option(help="gptq (the default) or compressed-tensors.")] = None,
    ignore: shared.Ignore = None,
    backend: Annotated[str | None, Option(help="native (the default) or gptqmodel.")] = None,
    effort: shared.Effort = None,
    fold: shared.Fold = None,
    calibration: shared.Calibration = None,
    samples: shared.Samples = None,
    seq_len: shared.SeqLen = None,
    seed: shared.Seed = None,
    max_kl: shared.MaxKl = None,
    adapter: shared.Adapter = None,
    revision: shared.Revision = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    device: shared.Device = None,
    threads: shared.Threads = None,
    json: shared.Json = False,
) -> None:
    """Quantize with calibration, into a GPTQ or compressed-tensors checkpoint.

    \b
    wq gptq smollm2
    wq gptq ./my-model --calibration chats.jsonl --asym --format compressed-tensors
    """
    run("gptq", dict(locals()))
