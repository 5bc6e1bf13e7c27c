"""A Modelfile for Ollama, with the model's chat template rewritten in Go's template language."""

import json
import re
from collections.abc import Callable

from jinja2 import TemplateError

from wq.calibration.windows import render_chat, starts_with_bos
from wq.source.model import Model


def modelfile(file_name: str, model: Model | None) -> str:
    lines = [f'FROM "./{file_name}"']
    if model is not None:
        if template := _go_template(model):
            lines.append(f'TEMPLATE """{template}"""')
        stops = model.tokenizer.convert_ids_to_tokens(model.stop_ids)
        # A Modelfile has no escapes. llama.cpp stops at these tokens anyway.
        lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop and stop.isprintable() and '"' not in stop]
    return "\n".join(lines) + "\n"


def _go_template(model: Model) -> str | None:
    """Learns what surrounds each role's text. None if that does not explain a longer chat: Ollama then picks one."""
    tokenizer = model.tokenizer
    if not tokenizer.chat_template:
        return None

    def gaps(*roles: str, prompt: bool = True) -> list[str]:
        messages = [{"role": role, "content": "\0"} for role in roles]
        text = render_chat(tokenizer, messages, add_generation_prompt=prompt)
        # The runtime adds BOS itself.
        return (text.removeprefix(tokenizer.bos_token) if starts_with_bos(tokenizer) else text).split("\0")

    try:
        start, to_assistant, to_user, end = gaps("user", "assistant", "user")
        if gaps("user", "assistant", "user", "assistant", "user") != [start, *[to_assistant, to_user] * 2, end]:
            return None
    except TemplateError, ValueError:
        return None
    system = _try(lambda: gaps("system", "user"))
    before_system, after_system = system[:2] if len(system) == 3 else (start, "\n\n")
    return (
        f"{{{{ if .System }}}}{_text(before_system)}{{{{ .System }}}}{_text(after_system)}"
        f"{{{{ else }}}}{_text(start)}{{{{ end }}}}"
        '{{ $last := "" }}{{ range .Messages }}{{ if ne .Role "system" }}'
        f'{{{{ if eq $last "assistant" }}}}{_text(to_user)}{{{{ else if $last }}}}{_text(to_assistant)}{{{{ end }}}}'
        "{{ .Content }}{{ $last = .Role }}{{ end }}{{ end }}"
        f'{{{{ if ne $last "assistant" }}}}{_text(end)}{{{{ end }}}}'
    )


def _try(render: Callable[[], list[str]]) -> list[str]:
    try:
        return render()
    except TemplateError:
        return []


def _text(text: str) -> str:
    """As a Go string, so that braces and quotes in it can end neither the template's text nor the Modelfile's."""
    if not text:
        return ""
    return (
        "{{ "
        + re.sub(r"\\(.)", lambda m: r"\x22" if m[1] == '"' else m[0], json.dumps(text, ensure_ascii=False))
        + " }}"
    )
