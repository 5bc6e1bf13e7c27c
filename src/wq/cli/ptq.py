from typing import Annotated

from typer import Option

from wq.cli.quantizing import packing, quantizing


@quantizing("ptq", packing)
def command(
    scheme: Annotated[str | None, Option(help="TorchAO's int8 (the default), intx, float8 or int4.")] = None,
    bits: Annotated[int | None, Option(help="Alone: pack at this width. With --scheme intx: 1 to 8.")] = None,
    format: Annotated[str | None, Option(help="With --bits: compressed-tensors (default), gptq or awq.")] = None,
    backend: Annotated[str | None, Option(help="torchao, or native for --bits alone.")] = None,
) -> None:
    """Quantize without calibration: through TorchAO, or with --bits into a packed format.

    \b
    wq ptq smollm2
    wq ptq ./my-model --bits 4
    """
