from typing import Annotated

from typer import Option

from wq.cli.options import one_of
from wq.cli.quantizing import packing, quantizing
from wq.combinations import formats


@quantizing("ptq", packing)
def command(
    scheme: Annotated[str | None, Option(help="TorchAO's int8 (the default), intx, float8 or int4.")] = None,
    bits: Annotated[int | None, Option(help="Alone: pack at this width. With --scheme intx: 1 to 8.")] = None,
    format: Annotated[str | None, Option(help="With --bits: " + one_of(formats("ptq", "native")))] = None,
    backend: Annotated[str | None, Option(help="torchao, or native for --bits alone.")] = None,
) -> None:
    """Quantize without calibration: through TorchAO, or with --bits into a packed format.

    \b
    wq ptq smollm2
    wq ptq ./my-model --bits 4
    """
