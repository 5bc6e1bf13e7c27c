"""File formats: each one's writer beside its reader, as `FORMAT` in the module of its name."""

from importlib import import_module

from wq.combinations import formats
from wq.formats.base import Format

FORMATS: dict[str, Format] = {name: import_module(f"wq.formats.{name.replace('-', '_')}").FORMAT for name in formats()}
