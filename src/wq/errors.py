"""Failures that end a command with one line and a documented exit code."""

import difflib
from collections.abc import Iterable
from typing import Any


class Failed(Exception):
    """The run failed, and a retry may help."""

    exit_code = 1

    def __init__(self, message: str, partial_result: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.partial_result = partial_result or {}


class Refused(Failed):
    """The input is bad, and a retry will not help."""

    exit_code = 2


class Shortage(Refused):
    """The machine has too little memory or disk. What earlier runs finished is still good."""


class GateFailed(Failed):
    """An artifact is not good enough."""

    exit_code = 3


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a word that is not among the choices."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f"did you mean '{by_lower_case[nearest[0]]}'?"
    return f"choose from {', '.join(by_lower_case.values())}"


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
