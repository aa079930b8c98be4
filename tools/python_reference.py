"""Write docs/python.md from the public names' signatures and docstrings: `python -m tools.python_reference`."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flowtick
from flowtick import training

PAGE = Path(__file__).parents[1] / "docs/python.md"
_INTRODUCTION = """\
# Python reference

`python -m tools.python_reference` writes this page from the code. Each entry has the first paragraph of its docstring,
and `help()` shows the rest. [api.md](api.md) lists the `**parameters` and a result's fields.
"""
# Classes whose methods are listed under another.
_TWINS = {"AsyncClient": "Client"}
# Public methods that only flowtick's own packages call.
_INTERNAL = ("to_wire", "sample_steps")


def page() -> str:
    lines = [_INTRODUCTION]
    for module in (flowtick, training):
        lines.append(f"## `{module.__name__}`\n")
        for name in sorted(module.__all__, key=str.lower):
            lines += _entries(name, getattr(module, name))
        lines.append("")
    return "\n".join(lines)


def _entries(name: str, value: Any) -> Iterator[str]:
    yield f"- {_entry(name, value)}"
    if not inspect.isclass(value) or name in _TWINS:
        return
    for key, member in vars(value).items():
        if inspect.isfunction(member) and not key.startswith("_") and key not in _INTERNAL:
            yield f"  - {_entry(key, member)}"


def _entry(name: str, value: Any) -> str:
    node = _definition(value)
    summary = (ast.get_docstring(node) or "").partition("\n\n")[0] if node else ""
    if isinstance(node, ast.ClassDef):
        node = next((part for part in node.body if isinstance(part, ast.FunctionDef) and part.name == "__init__"), None)
    call = f"({_parameters(node)})" if node else ""
    return f"`{name}{call}`" + (f": {' '.join(summary.split())}" if summary else "")


def _definition(value: Any) -> ast.FunctionDef | ast.ClassDef | None:
    """From the source, so that a default appears as it is written. None for a type's alias or a constant."""
    value = inspect.unwrap(value)
    if not (inspect.isfunction(value) or inspect.isclass(value)) or not value.__module__.startswith("flowtick"):
        return None
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(value))).body
    return node if isinstance(node, ast.FunctionDef | ast.ClassDef) else None


def _parameters(function: ast.FunctionDef) -> str:
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(function.args).removeprefix("self").removeprefix(", ")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
