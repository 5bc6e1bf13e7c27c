from typing import Annotated

from typer import Option

from wq.cli import options as shared
from wq.cli.quantizing import calibrating, quantizing


@quantizing("gguf", calibrating)
def command(
    type: Annotated[list[str] | None, Option(help="Any of llama-quantize's. Default: Q4_K_M. Can be repeated.")] = None,
    tensor_type: Annotated[list[str] | None, Option(metavar="REGEX=TYPE", help="As in llama-quantize.")] = None,
    output_tensor_type: Annotated[str | None, Option(metavar="TYPE", help="As in llama-quantize.")] = None,
    token_embedding_type: Annotated[str | None, Option(metavar="TYPE", help="As in llama-quantize.")] = None,
    backend: Annotated[str | None, Option(help="native (the default) or llama.cpp.")] = None,
    imatrix: Annotated[str | None, Option(metavar="FILE", help="An importance matrix, for llama.cpp.")] = None,
    fold: Annotated[bool | None, Option("--fold/--no-fold", hidden=True)] = None,
    signed_scales: Annotated[bool | None, Option("--signed-scales", hidden=True)] = None,
    strict: Annotated[bool | None, Option("--strict", help="Exit 3 if a tensor falls back to another type.")] = None,
    ollama: Annotated[bool | None, Option("--ollama", help="Write a Modelfile beside the file.")] = None,
    llama_cpp: shared.LlamaCpp = None,
) -> None:
    """Quantize into a GGUF file, for llama.cpp and Ollama. `--calibration none` uses no data.

    \b
    wq gguf smollm2 --type Q4_K_M --ollama
    wq gguf ./my-model --type Q4_K_M --type Q8_0 -o files
    wq gguf smollm2 --target-size 95MB --effort balanced
    """
