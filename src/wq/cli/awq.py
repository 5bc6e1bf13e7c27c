from typing import Annotated

from typer import Option

from wq.cli import options as shared
from wq.cli.quantizing import calibrating, packing, quantizing
from wq.combinations import backends, formats


@quantizing("awq", packing, calibrating)
def command(
    bits: shared.Bits = None,
    format: Annotated[str | None, Option(help=shared.one_of(formats("awq")))] = None,
    backend: Annotated[str | None, Option(help=shared.one_of(backends("awq")))] = None,
    fold: shared.Fold = None,
    load_awq: Annotated[str | None, Option(metavar="FILE", help="Apply a search result of llm-awq.")] = None,
    load_quant: Annotated[str | None, Option(metavar="FILE", help="Package llm-awq's packed weights.")] = None,
) -> None:
    """Quantize with calibration and activation-aware scaling, into an AWQ or compressed-tensors checkpoint.

    \b
    wq awq smollm2
    wq awq ./my-model --load-quant weights-w4-g128-v2.pt
    """
