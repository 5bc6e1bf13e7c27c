from typing import Annotated

from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from wq.cli import options as shared
from wq.cli.output import print_json, quiet_libraries
from wq.errors import GateFailed


def command(
    artifact: Annotated[str, Argument(metavar="ARTIFACT", help="A checkpoint folder or a Hub id.")],
    baseline: Annotated[str | None, Option(metavar="SOURCE", help="Default: the Hub model in the record.")] = None,
    text: Annotated[list[str] | None, Option(metavar="DATA", help="Default: builtin. Can be repeated.")] = None,
    windows: Annotated[int, Option(min=1, help="Windows from each text, evenly spaced.")] = 16,
    seq_len: shared.SeqLen = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    device: shared.Device = None,
    threads: shared.Threads = None,
    json: shared.Json = False,
) -> None:
    """Measure an artifact against its source: KL, top-1 agreement and perplexity.

    \b
    wq eval SmolLM2-135M-Instruct-gptq
    wq eval my-model-gptq --baseline ./my-model --text held-out.txt
    """
    with quiet_libraries():
        from wq.evaluate.artifacts import Request, evaluate

        texts = text or ["builtin"]
        result = evaluate(Request(artifact, baseline, texts, windows, seq_len, trust_remote_code, device, threads))
    rows = result["artifacts"][0]["quality"]
    if broken := next((name for name, row in rows.items() if not row["kl"] < float("inf")), None):
        raise GateFailed(f"the KL of {artifact} on {broken} is not finite")
    if json:
        print_json(result)
        return
    table = Table("text", "KL", "top-1", "perplexity", "source's", box=None)
    for name, row in rows.items():
        table.add_row(name, f"{row['kl']:.4g}", f"{row['top1']:.1%}", f"{row['ppl']:.3f}", f"{row['source_ppl']:.3f}")
    Console(markup=False, highlight=False, emoji=False).print(table)
