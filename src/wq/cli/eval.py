from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
lazy from pydantic import ByteSize, TypeAdapter

from wq.cli import options as shared
from wq.cli.output import heavy_imports, print_json, print_table, quiet_libraries, require_writable
from wq.errors import Refused
lazy from wq.evaluate.comparison import run_comparison
lazy from wq.evaluate.gates import Gates
lazy from wq.evaluate.request import Request
lazy from wq.evaluate.tables import case_title, models, parting, tables

Many = list[str] | None


def _size(text: str) -> int:
    return int(TypeAdapter(ByteSize).validate_python(text))


def _share(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def command(
    artifacts: Annotated[Many, Argument(metavar="ARTIFACT...", help="Folders, GGUF files, Hub ids, repo:TYPE.")] = None,
    baseline: Annotated[str | None, Option(metavar="SOURCE", help="Default: the Hub model in the records.")] = None,
    adapter: shared.Adapter = None,
    text: Annotated[Many, Option(metavar="DATA", help="Default: builtin. Can be repeated.")] = None,
    windows: Annotated[int | None, Option(min=1, help="From each text. Default: 16; of wikitext2, all.")] = None,
    seq_len: shared.SeqLen = None,
    task: Annotated[Many, Option(metavar="FILE", help="Questions in JSONL or CSV. Can be repeated.")] = None,
    harness: Annotated[Many, Option(metavar="TASK", help="An lm-evaluation-harness task or its YAML file.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Questions from each task.")] = None,
    generate: Annotated[bool, Option("--generate", help="Show generations side by side.")] = False,
    prompt: Annotated[Many, Option(help="Generate from this. Can be repeated.")] = None,
    temperature: Annotated[list[float] | None, Option(min=0, help="Default: 0.7 and 1. Can be repeated.")] = None,
    seeds: Annotated[int, Option(min=0, help="Samples at each temperature.")] = 2,
    new_tokens: Annotated[int, Option(min=1, help="In each generation.")] = 48,
    speed: Annotated[bool, Option("--speed/--no-speed", help="Time each model in its own runtime.")] = True,
    batch_size: Annotated[list[int] | None, Option(min=1, help="Default: 1. Can be repeated.")] = None,
    repeats: Annotated[int, Option(min=1, help="Timed runs, after one to warm up.")] = 3,
    endpoint: Annotated[str | None, Option(metavar="URL", help="Time an OpenAI-compatible server.")] = None,
    endpoint_model: Annotated[str | None, Option(help="Default: the first that it lists.")] = None,
    concurrency: Annotated[list[int] | None, Option(min=1, max=1024, help="Default: 1, 4 and 16.")] = None,
    timeout: Annotated[float, Option(min=0.01, help="Seconds for one answer of the server.")] = 120,
    max_kl: Annotated[float | None, Option(help="Gate: exit 3 above this.")] = None,
    max_ppl_increase: Annotated[float | None, Option(parser=_share, metavar="SHARE", help="Gate: 0.05 or 5%.")] = None,
    min_accuracy: Annotated[float | None, Option(parser=_share, metavar="SHARE", help="Gate: 0.8 or 80%.")] = None,
    max_size: Annotated[int | None, Option(parser=_size, metavar="SIZE", help="Gate: such as 4.5GB.")] = None,
    min_tokens_per_second: Annotated[float | None, Option(help="Gate, at the smallest batch size.")] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write it all as one page.")] = None,
    llama_cpp: shared.LlamaCpp = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    device: shared.Device = None,
    threads: shared.Threads = None,
    json: shared.Json = False,
) -> None:
    """Compare artifacts with their source on the same tokens: quality, size and speed.

    \b
    wq eval model-gptq model-awq model-Q4_K_M.gguf --generate --report report.html
    wq eval model-gptq --baseline ./model --text held-out.txt --no-speed --max-kl 0.1
    wq eval --endpoint http://localhost:8080/v1
    """
    if not artifacts and not endpoint:
        raise Refused("give an ARTIFACT or --endpoint URL")
    require_writable(report, (".html", ".htm"))
    gates = Gates(max_kl, max_ppl_increase, min_accuracy, max_size, min_tokens_per_second)
    gates.require_measurable(bool(artifacts), bool(task or harness), speed or not artifacts)
    request = Request(
        artifacts=artifacts or [], baseline=baseline, adapter=adapter,
        texts=text or ["builtin"], windows=windows, seq_len=seq_len,
        tasks=task or [], harness=harness or [], limit=limit,
        generate=generate or bool(prompt), prompts=prompt or [], temperatures=temperature or [0.7, 1], seeds=seeds,
        new_tokens=new_tokens, speed=speed, batch_sizes=batch_size or [1], repeats=repeats,
        llama_cpp=llama_cpp, trust_remote_code=trust_remote_code, device=device, threads=threads,
    )  # fmt: skip
    with quiet_libraries():
        if request.artifacts:
            with heavy_imports():
                import_module("wq.evaluate.artifacts")
        server = (endpoint, endpoint_model, timeout, sorted(set(concurrency or [1, 4, 16]))) if endpoint else None
        result, failure = run_comparison(request, server, gates, report)
    if not json:
        _print(result)
    if failure:
        raise failure
    if json:
        print_json(result)


def _print(result: dict[str, Any]) -> None:
    for table in tables(result):
        print_table(table.header, table.rows, table.title)
    for index, case in enumerate(result.get("cases", ())):
        said = [(name, entry["generations"][index]) for name, entry in models(result) if "generations" in entry]
        rows = [(name, parting(one) if number else "", repr(one["text"])) for number, (name, one) in enumerate(said)]
        print_table(None, rows, f"{case['prompt'][:60]!r}: {case_title(case)}")
    for note in result["notes"]:
        print(f"Note: {note}.")
