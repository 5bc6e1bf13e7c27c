"""The command line. Heavy libraries are imported lazily, so that help and refusals are quick."""

import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType

import typer

from wq import __version__, progress
from wq.cli import awq, gguf, gptq, inspect, ptq, sim
from wq.cli import eval as eval_command
from wq.cli.output import print_json
from wq.errors import Failed, first_line

app = typer.Typer(
    help="Weight-only quantization of language models, verified before it exits.",
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command("ptq")(ptq.command)
app.command("gptq")(gptq.command)
app.command("awq")(awq.command)
app.command("gguf")(gguf.command)
app.command("eval")(eval_command.command)
app.command("inspect")(inspect.command)
app.command("sim")(sim.command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"wq {__version__}")
        raise typer.Exit


@app.callback()
def _root(version: bool = typer.Option(False, "--version", callback=_print_version, help="Show the version.")) -> None:
    pass


class _Interrupted(BaseException):
    """Unwinds the run, so that its scratch files and child processes go with it."""


def _interrupt(number: int, _: FrameType | None) -> None:
    raise _Interrupted(number)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    handlers = {number: signal.signal(number, _interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with progress.heartbeat():
            return app(arguments, prog_name="wq", standalone_mode=False) or 0
    except (Exception, _Interrupted) as error:
        if os.environ.get("WQ_DEBUG"):
            progress.console.print_exception()
        message, code = _explain(error)
        progress.say(f"wq: {message}")
        if "--json" in arguments:
            print_json({"error": message, "exit_code": code, **getattr(error, "partial_result", {})})
        return code
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _explain(error: BaseException) -> tuple[str, int]:
    if isinstance(error, _Interrupted):
        return "interrupted", 128 + error.args[0]
    if isinstance(error, Failed):
        return " ".join(str(error).splitlines()), error.exit_code
    if isinstance(error, typer.TyperException):
        return " ".join(error.format_message().split()), error.exit_code
    if isinstance(error, OSError):
        return first_line(error), 1
    return f"{type(error).__name__}: {first_line(error)} (WQ_DEBUG=1 shows the traceback)", 1
