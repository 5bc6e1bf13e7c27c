"""The shape of the source."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import wq

ROOT = Path(wq.__file__).parent


def test_imports_point_down():
    parts, needs = {path.stem for path in ROOT.iterdir()}, defaultdict(set)
    for file in ROOT.rglob("*.py"):
        part = file.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "wq":
                needs[part] |= {f"{node.module}.{alias.name}".split(".")[1] for alias in node.names} & parts - {part}
    order = list(TopologicalSorter(needs).static_order())  # fails on a cycle, and names it
    assert order.index("source") < order.index("engine") < order.index("backends") < order.index("cli")
