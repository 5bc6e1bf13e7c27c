from typing import Annotated

from typer import Option

from wq.cli import options as shared
from wq.cli.quantizing import run


def command(
    source: shared.Source,
    output: shared.Output = None,
    force: shared.Force = False,
    scheme: Annotated[str | None, Option(help="TorchAO's int8 (the default), intx, float8 or int4.")] = None,
    bits: Annotated[int | None, Option(help="Alone: pack at this width. With --scheme intx: 1 to 8.")] = None,
    group_size: shared.GroupSize = None,
    sym: shared.Sym = None,
    format: Annotated[str | None, Option(help="With --bits: compressed-tensors (default), gptq or awq.")] = None,
    ignore: shared.Ignore = None,
    backend: Annotated[str | None, Option(help="torchao, or native for --bits alone.")] = None,
    max_kl: shared.MaxKl = None,
    adapter: shared.Adapter = None,
    revision: shared.Revision = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    device: shared.Device = None,
    threads: shared.Threads = None,
    json: shared.Json = False,
) -> None:
    """Quantize without calibration: through TorchAO, or with --bits into a packed format.

    \b
    wq ptq smollm2
    wq ptq ./my-model --bits 4
    """
    run("ptq", dict(locals()))
