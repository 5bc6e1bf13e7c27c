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
    format: Annotated[str | None, Option(help="awq (the default), compressed-tensors, gptq or llm-awq.")] = None,
    ignore: shared.Ignore = None,
    backend: Annotated[str | None, Option(help="native (the default), gptqmodel or llm-awq.")] = None,
    effort: shared.Effort = None,
    fold: shared.Fold = None,
    load_awq: Annotated[str | None, Option(metavar="FILE", help="Apply a search result of llm-awq.")] = None,
    load_quant: Annotated[str | None, Option(metavar="FILE", help="Package llm-awq's packed weights.")] = None,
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
    """Quantize with calibration and activation-aware scaling, into an AWQ or compressed-tensors checkpoint.

    \b
    wq awq smollm2
    wq awq ./my-model --load-quant weights-w4-g128-v2.pt
    """
    run("awq", dict(locals()))
