"""Find the values that a rule's body names, which decide a result though Snakemake ignores them."""

from __future__ import annotations

import ast
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from string import Formatter
from types import FunctionType, ModuleType
from typing import Any, Final, TypeGuard

from jobyard.formats.describe import describe, describe_fully
from jobyard.formats.function_imports import reachable
from jobyard.formats.ordering import has_arbitrary_order, key_order
from jobyard.formats.snakemake.script_config import config_keys
from jobyard.formats.user_code import is_users
from jobyard.formats.variables import conditions_of_code, conditions_of_function
from jobyard.model.fingerprint import ORDER_OF, UNDECIDED
from jobyard.system.digests import hash_bytes

Scope = Mapping[str, Any]
# What Snakemake gives a body, other than the Snakefile's global names.
OF_THE_JOB: Final = frozenset(
    {"input", "output", "params", "wildcards", "log", "threads", "resources", "jobid", "rule"}
    | {"bench_iteration", "name", "rulename"}
)
_KEYS: Final = frozenset({"wildcards", "params"})  # by which a body may pick from a table


class NamedValues:
    """Describes values for the fingerprints of one Snakefile's jobs."""

    def __init__(self, code: Mapping[str, str], folders: list[str]) -> None:
        """`code` has each file as Python. The `folders` may differ without changing a result.

        The first is where `workflow.source_path` puts its copies, which count by their contents.
        """
        self._copies = re.compile(re.escape(folders[0]) + r"(?:(?! /)[^'\"\n,;])*")
        self._code = code
        self._folders = folders
        self.has_fixed_order = not any(
            has_arbitrary_order(text, "glob_wildcards") for text in code.values()
        )
        self._bodies: dict[FunctionType, tuple[dict[str, str], dict[str, Callable[..., Any]]]] = {}

    def of(self, name: str, value: object) -> dict[str, str]:
        """Give the conditions for one value."""
        try:
            ordered, unordered = self._portable(value, list), self._portable(value, _sorted)
            found = {name: describe_fully(unordered)}
            if isinstance(value, Mapping | list | tuple) and len(value) > 1:
                is_fixed = self.has_fixed_order or name.lstrip("{").startswith("config")
                order = describe([ordered, key_order(ordered)]) if is_fixed else UNDECIDED
                found[ORDER_OF + name] = order
            return found
        except Exception:  # it is nested too deep, or its class objects
            return {name: UNDECIDED}

    def in_command(self, command: str, scope: Scope) -> dict[str, str]:
        """Give the conditions for those placeholders of a command that `scope` has."""
        found: dict[str, str] = {}
        for field in _fields(command):
            if root_of(field) in scope:
                found |= self._looked_up(f"{{{field}}}", partial(value_of, field, scope))
        return found

    def in_script(self, text: str, config: Scope) -> dict[str, str]:
        """Give the conditions for the settings that a script reads, or for all if it may."""
        found: dict[str, str] = {}
        for key in config_keys(text):
            found |= (
                self.of(f"config[{key!r}]", config.get(key)) if key else self.of("config", config)
            )
        return found

    def in_function(self, body: FunctionType, keys: Scope) -> dict[str, str]:
        """Give the conditions for what a `run` body and its helpers read of the global names."""
        if body not in self._bodies:
            self._bodies[body] = {}, {}
            self._survey(body, *self._bodies[body], is_body=True)
            self._bodies[body][0].update(conditions_of_function(body, ()))
        fixed, picked = self._bodies[body]
        found = dict(fixed)
        for name, pick in picked.items():
            found |= self._looked_up(name, partial(pick, dict(keys)))
        return found

    def commands_in(self, body: FunctionType) -> Iterator[str]:
        """Give the texts that a `run` body and its helpers pass to `shell`."""
        for code in (one.__code__ for one in reachable(body) if self._is_helper(one)):
            for tree in _definitions(self._code[code.co_filename]).get(code.co_firstlineno, ()):
                yield from _commands(tree)

    def _survey(
        self,
        function: FunctionType,
        fixed: dict[str, str],
        picked: dict[str, Any],
        *,
        is_body: bool,
    ) -> None:
        code, names = function.__code__, function.__globals__
        for tree in _definitions(self._code[code.co_filename]).get(code.co_firstlineno, ()):
            text = "\n".join(map(ast.unparse, _statements(tree)))
            if not is_body:
                defaults = function.__defaults__, function.__kwdefaults__
                fixed[f"the function {function.__name__}"] = describe_fully([text, defaults])
            fixed |= conditions_of_code(text)
            own = _local_names(tree)
            scope = {name: names[name] for name in names.keys() - own if _counts(names[name])}
            for name in (names.keys() - own - scope.keys()).intersection(_names_in(tree)):
                if _is_imported(names[name]):
                    fixed[name] = describe_fully(names[name])
            for command in _commands(tree):
                fixed |= self.in_command(command, scope)
            for node in _statements(tree):
                for read in _reads(node, scope, _KEYS if is_body else frozenset()):
                    name = ast.unparse(read)
                    pick = partial(eval, compile(name, code.co_filename, "eval"), names)
                    if any(isinstance(n, ast.Name) and n.id in own for n in ast.walk(read)):
                        picked[name] = pick
                    elif not self._is_helper(helper := scope.get(name)):
                        fixed |= self._looked_up(name, partial(pick, {}))
                    elif f"the function {helper.__name__}" not in fixed:
                        self._survey(helper, fixed, picked, is_body=False)

    def _is_helper(self, value: object) -> TypeGuard[FunctionType]:
        return isinstance(value, FunctionType) and value.__code__.co_filename in self._code

    def _looked_up(self, name: str, look: Callable[[], object]) -> dict[str, str]:
        try:
            value = look()
        except Exception:  # the job may never get there, or will report it
            value = None
        return self.of(name, value)

    def _portable(self, value: Any, arrange: Callable[[Iterator[Any]], list[Any]]) -> Any:
        if isinstance(value, str | os.PathLike):
            text = str(os.fspath(value))
            if self._folders[0] in text and not hasattr(value, "rule"):  # an input counts as one
                text = self._copies.sub(lambda path: path[0] + _contents(path[0]), text)
            for folder in self._folders:
                text = text.replace(folder, "")
            return text
        if isinstance(value, Mapping):
            table = {key: self._portable(value[key], arrange) for key in value}
            if isinstance(value, defaultdict):
                return defaultdict(value.default_factory, table)
            return table
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return self._portable(value._asdict(), arrange)
        if isinstance(value, list | tuple):
            return arrange(self._portable(item, arrange) for item in value)
        return value


def root_of(field: str) -> str:
    return re.split(r"[.\[]", field, maxsplit=1)[0]


def value_of(field: str, scope: Scope) -> Any:
    return Formatter().get_field(field, (), scope)[0]


def could_have_given(command: str, filled_in: str, fill: Callable[[str], str | None]) -> bool:
    """Say whether a command could come out as `filled_in`. `fill` may leave a placeholder open."""
    parts = [""]
    for text, field, spec, conversion in Formatter().parse(command):
        parts[-1] += text
        if field is not None:
            value = None if conversion else fill(f"{field}:{spec}" if spec else field)
            parts[-1:] = [parts[-1], ""] if value is None else [parts[-1] + value]
    first, *others = map(re.escape, parts)
    middle = "".join(f"(?>.*?{part})" for part in others[:-1])
    return bool(re.fullmatch(f"{first}{middle}{'.*'.join(['', *others[-1:]])}", filled_in, re.S))


@cache
def _contents(text: str) -> str:
    """Digest the copy whose path starts a text. Other words may follow the path."""
    while text and not os.path.isfile(text):
        text = text.rpartition(" ")[0]
    return text and f" ({hash_bytes(Path(text).read_bytes())[:32]})"


def _sorted(items: Iterator[Any]) -> list[Any]:
    return sorted(items, key=describe_fully)


@cache
def _fields(command: str) -> list[str]:
    try:
        return list(dict.fromkeys(field for _, field, _, _ in Formatter().parse(command) if field))
    except ValueError:
        return []


@cache
def _definitions(source: str) -> dict[int, list[ast.FunctionDef | ast.Lambda]]:
    """The functions of a file, by their first lines."""
    found: dict[int, list[ast.FunctionDef | ast.Lambda]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            line = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            found.setdefault(line, []).append(node)
    return found


def _statements(tree: ast.FunctionDef | ast.Lambda) -> list[ast.AST]:
    if isinstance(tree, ast.Lambda):
        return [tree.body]
    return [*tree.body[ast.get_docstring(tree) is not None :]]


def _local_names(tree: ast.AST) -> set[str]:
    nodes = list(ast.walk(tree))
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return stored | {node.arg for node in nodes if isinstance(node, ast.arg)}


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _is_imported(value: object) -> bool:
    """Whether a value that is not the user's is a module or a function, other than Snakemake's."""
    if isinstance(value, ModuleType):
        return not value.__name__.startswith("snakemake")
    return isinstance(value, FunctionType) and not value.__module__.startswith("snakemake")


def _counts(value: object) -> bool:
    """Whether a global value is the user's, rather than a part of Snakemake or of a library."""
    if isinstance(value, ModuleType):
        return is_users(getattr(value, "__file__", None) or os.__file__)
    if isinstance(value, FunctionType):
        return is_users(value.__code__.co_filename)
    maker = value if isinstance(value, type) else type(value)
    is_plain = isinstance(value, str | list | dict)
    return is_plain or not maker.__module__.startswith(("snakemake", "logging", "os", "_io"))


def _commands(tree: ast.AST) -> Iterator[str]:
    """Give the texts in the calls of `shell`, and in the local variables that those are given."""
    nodes, commands = list(ast.walk(tree)), list[ast.AST]()
    for node in nodes:
        match node:
            case ast.Call(ast.Name("shell"), [command, *_]):
                commands.append(command)
    given = {one.id for one in commands if isinstance(one, ast.Name)}
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AugAssign(ast.Name(name), _, value):
                commands += [value] * (name in given)
    for part in commands:
        texts = (one.value for one in ast.walk(part) if isinstance(one, ast.Constant))
        yield from (text for text in texts if isinstance(text, str))


def _reads(node: ast.AST, scope: Scope, keys: frozenset[str]) -> Iterator[ast.AST]:
    """Find the narrowest lookups of global values, such as `config["a"][wildcards.b]`."""
    root = _root(node, {*scope, *keys})
    if root in scope and (not isinstance(node, ast.Attribute) or _is_module(node.value, scope)):
        if not _is_module(node, scope):
            yield node
        return
    for child in ast.iter_child_nodes(node):
        yield from _reads(child, scope, keys)


def _is_module(node: ast.AST, scope: Scope) -> bool:
    return isinstance(node, ast.Name) and isinstance(scope.get(node.id), ModuleType)


def _root(node: ast.AST, names: set[str]) -> str | None:
    """The name that a plain lookup starts from: empty for constants, None for any other code."""
    parts: list[ast.expr]
    match node:
        case ast.Constant():
            return ""
        case ast.Name(name):
            return name if name in names else None
        case ast.Attribute(base):
            parts = [base]
        case ast.Subscript(base, key):
            parts = [base, key]
        case ast.Call(ast.Attribute(base, "get"), arguments, []):
            parts = [base, *arguments]
        case ast.Tuple(items):
            parts = [ast.Constant(None), *items]
        case _:
            return None
    roots = [_root(part, names) for part in parts]
    return None if None in roots else roots[0]
