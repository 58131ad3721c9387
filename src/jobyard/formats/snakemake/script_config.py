"""Find which settings the file of a `script:` rule reads through its `snakemake` object."""

from __future__ import annotations

import ast
import re
from functools import cache
from typing import Final

ALL: Final = ""  # in place of a key
# As in .config["a"], .config.get("a"), @config[["a"]] and @config$a.
_KEY: Final = r"""[.@]config\b(?:(?:\[\[?|\.get\()["']([^"'\n]+)["']|\$(\w+))?"""
_KEY_IN_BASH: Final = re.compile(r"""snakemake_config\b(?:\[["']?(\w+)["']?\])?""")
_PASSED_ON: Final = re.compile(r"^[^#\n]*(?:[(,=]|<-)\s*snakemake\s*(?:[,)]|$)", re.MULTILINE)


@cache
def config_keys(script: str) -> list[str]:
    """List the keys that a script reads, with `ALL` if it may read any."""
    try:
        names = _names_in_python(ast.parse(script))
    except (SyntaxError, ValueError, RecursionError):  # R, Julia, bash or a notebook
        names = None if _PASSED_ON.search(script) else {"snakemake"}
    if names is None:
        return [ALL]
    keys = re.findall(f"(?:{'|'.join(sorted(names))}){_KEY}", script)
    return sorted({*map("".join, keys), *_KEY_IN_BASH.findall(script)})


def _names_in_python(tree: ast.AST) -> set[str] | None:
    """Give the names that the object gets in a script, or None if it goes out of sight."""
    nodes = list(ast.walk(tree))
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    parameters = {one.name: one.args.args for one in nodes if isinstance(one, ast.FunctionDef)}
    reads = [one for one in nodes if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Load)]
    names = ["snakemake"]
    for node in (one for name in names for one in reads if one.id == name):
        match parents[node]:
            case ast.Attribute() | ast.Compare() | ast.If() | ast.Expr():
                continue
            case ast.BinOp(op=ast.MatMult()):  # R's snakemake@input can be read as Python
                continue
            case ast.Assign(targets=[ast.Name(id=new)]):
                pass
            case ast.Call(func=ast.Name(id=called), args=given) if (
                node in given[: len(parameters.get(called, ()))]
            ):
                new = parameters[called][given.index(node)].arg
            case _:
                return None
        if new not in names:
            names.append(new)
    return set(names)
