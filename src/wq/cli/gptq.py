from typing import Annotated

from typer import Option

from wq.cli import options as shared
from wq.cli.quantizing import calibrating, packing, quantizing
from wq.combinations import backends, formats


@quantizing("gptq", packing, calibrating)
def command(
    bits: shared.Bits = None,
    format: Annotated[str | None, Option(help=shared.one_of(formats("gptq")))] = None,
    backend: Annotated[str | None, Option(help=shared.one_of(backends("gptq")))] = None,
    fold: shared.Fold = None,
) -> None:
    """Quantize with calibration, into a GPTQ or compressed-tensors checkpoint.

    \b
    wq gptq smollm2
    wq gptq ./my-model --calibration chats.jsonl --asym --format compressed-tensors
    wq gptq ./my-model --for vllm --tp 2 --dry-run
    """
