"""Options that several commands share. None means that the flag was not given, so the recipe's key holds."""

from typing import Annotated

from typer import Argument, Option

Source = Annotated[str, Argument(metavar="SOURCE", help="A recipe (by path or name), a model folder or a Hub id.")]
Output = Annotated[
    str | None,
    Option("--output", "-o", metavar="PATH", help="A folder, or a .gguf file. Default: named after the model."),
]
Force = Annotated[bool, Option("--force", help="Replace the output, once the new one is verified.")]
Revision = Annotated[str | None, Option(help="The Hub branch, tag or commit.")]
MaxKl = Annotated[float | None, Option(help="Exit 3 if the check's KL to the source is above this.")]

Bits = Annotated[int | None, Option(help="2, 3, 4 (the default) or 8.")]
GroupSize = Annotated[int | None, Option(help="Default: the largest of 128, 64, 32 that fits. -1 is per row.")]
Sym = Annotated[bool | None, Option("--sym/--asym", help="Symmetric grids, or with zero points.", show_default=False)]
Ignore = Annotated[list[str] | None, Option(metavar="GLOB", help="Layers to leave as they are. Can be repeated.")]
Effort = Annotated[str | None, Option(help="How hard the native backend works: fast (the default), balanced or best.")]

Calibration = Annotated[
    str | None,
    Option(metavar="DATA", help="builtin (the default), a file, c4, wikitext2, pileval or a Hub data set's id."),
]
Samples = Annotated[int | None, Option(help="Calibration windows. Default: 128.")]
SeqLen = Annotated[int | None, Option(min=2, help="Tokens in a window. Default: 512.")]
Seed = Annotated[int | None, Option(help="0 (the default) spaces the windows evenly; another seed draws them.")]

TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps. Default: cuda if there is one.")]
Threads = Annotated[int | None, Option(min=1, help="Default: the cores that this process may use.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, also for an error.")]
LlamaCpp = Annotated[
    str | None, Option(metavar="DIR", help="A build of llama.cpp. Default: WQ_LLAMA_CPP, or wq builds its own once.")
]
Fold = Annotated[
    bool | None, Option("--fold/--no-fold", help="Rescale channels: on for awq, off elsewhere.", show_default=False)
]
Adapter = Annotated[str | None, Option(metavar="LORA", help="A LoRA adapter to merge first: a folder or a Hub id.")]
SignedScales = Annotated[
    bool | None,
    Option("--signed-scales", help="Let symmetric scales be negative, for less KL. Unsafe in vLLM's int8 mode."),
]
TargetSize = Annotated[str | None, Option(metavar="SIZE", help="Mix types to fit a size, such as 80MB or 4.2bpw.")]
Runtime = Annotated[
    str | None, Option("--for", metavar="RUNTIME", help="vllm, transformers, llama.cpp or ollama: make what it takes.")
]
Tp = Annotated[int | None, Option(metavar="N", help="vLLM's tensor-parallel size: keep each group on one GPU.")]
WorkDir = Annotated[
    str | None, Option(metavar="DIR", help="For activations and finished blocks. Default: beside the output.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Print the plan, with its size, memory, disk and time, and stop.")]


def one_of(choices: tuple[str, ...]) -> str:
    *others, last = f"{choices[0]} (the default)", *choices[1:]
    return f"{', '.join(others)} or {last}."
