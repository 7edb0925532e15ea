"""Prints docs/reference.md, from the source of the public names that docs/api.md lists.

From a checkout:

    python -m launch.write_reference > docs/reference.md
"""

import ast
import inspect
import pathlib
import pkgutil
import re
import textwrap
from collections.abc import Iterator

API = pathlib.Path(__file__).parents[1] / "docs" / "api.md"
WIDTH = 100
HEADER = """# Python reference

This page gives the signature and the docstring of each [public name](api.md#python). It is
generated from the source by `python -m launch.write_reference`. The [glossary](glossary.md#axes)
explains the letters in the shapes.
"""


def public_names() -> dict[str, list[str]]:
    """Reads each module's public names from the table in docs/api.md."""
    rows = re.findall(r"(?m)^\| `([\w.]+)` \| (.+) \|$", API.read_text())
    return {module: re.findall("`(.+?)`", cell) for module, cell in rows}


def signature(function: ast.FunctionDef) -> str:
    """Writes a function's first line as the source has it, or with one argument on each line."""
    returns = f" -> {ast.unparse(function.returns)}" if function.returns else ""
    arguments = ast.unparse(function.args).replace("=", " = ")
    if len(line := f"def {function.name}({arguments}){returns}:") <= WIDTH:
        return line
    each = re.split(r", (?=\*|\w+: )", arguments)
    return "\n".join([f"def {function.name}(", *(f"    {x}," for x in each), f"){returns}:"])


def outline(node: ast.stmt, methods: set[str]) -> Iterator[str]:
    """Yields a definition without its code. A class keeps its fields and its public methods."""
    assert isinstance(node, ast.FunctionDef | ast.ClassDef)
    text = ast.get_docstring(node) or ""
    docstring = f'"""{text}' + "\n" * ("\n" in text) + '"""'
    if isinstance(node, ast.FunctionDef):
        yield from (f"@{ast.unparse(x)}" for x in node.decorator_list)
        yield signature(node)
        yield textwrap.indent(docstring if text else "...", "    ")
        return
    bases = ", ".join(map(ast.unparse, node.bases))
    yield f"class {node.name}({bases}):" if bases else f"class {node.name}:"
    yield textwrap.indent(docstring, "    ")
    for part in node.body:
        if isinstance(part, ast.AnnAssign | ast.Assign) and not ast.unparse(part).startswith("_"):
            yield f"    {ast.unparse(part)}"
        elif isinstance(part, ast.FunctionDef) and part.name in {*methods, "__call__"}:
            yield textwrap.indent("\n" + "\n".join(outline(part, set())), "    ")


def page() -> str:
    """Returns the whole page."""
    sections = [HEADER]
    for module, names in public_names().items():
        entries = []
        for name in (name for name in names if "." not in name):
            value = pkgutil.resolve_name(f"{module}:{name}")
            if inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value)):
                (node,) = ast.parse(inspect.getsource(value)).body
                methods = {x.partition(".")[2] for x in names if x.startswith(f"{name}.")}
                entries.append("\n".join(outline(node, methods)))
            else:
                is_path = isinstance(value, pathlib.Path)
                entries.append(f"{name}: pathlib.Path" if is_path else f"{name} = {value!r}")
        code = "\n\n\n".join(entries)
        sections.append(f"## `{module}`\n\n```text\n{code}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    print(page(), end="")
