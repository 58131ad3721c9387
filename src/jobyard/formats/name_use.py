"""Find what the user's code does with names: which it reads, changes, or keeps for itself.

Names are plain words, whichever module or object has them, so the answers err towards more.
"""

from __future__ import annotations

import ast
import linecache
import sys
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, lru_cache
from types import CodeType, FunctionType
from typing import Final

from jobyard.formats.user_code import is_users

ANY_NAME: Final = "*"  # among the names that are read, says that code may read any
_FUNCTIONS: Final = ast.FunctionDef, ast.AsyncFunctionDef
_FILLS: Final = frozenset({"add", "append", "extend", "insert", "setdefault", "update"})


class Use:
    """What one statement, with all that is nested in it, does with names."""

    def __init__(self, statement: ast.stmt) -> None:
        self.statement = statement
        self.bound: set[str] = set()  # by `=`, `def` or `import`
        self.rebound: set[str] = set()  # as by `config.RATE = 2`, or after `global`
        self.filled: set[str] = set()  # as by `TABLE[key] = 1`, `SEEN.append(1)` and `N += 1`
        self.touched: set[str] = set()  # by any assignment, or a method in a statement
        self.opened: set[str] = set()  # given whole to a function, such as `setattr`
        self.read: set[str] = set()
        self.aliases: dict[str, str] = {}
        self._targets: set[ast.AST] = set()
        self._globals: set[str] = set()
        self._emptied: set[ast.AST] = set()
        for node in ast.walk(statement):
            self._take(node)
        self.touched |= self.rebound | self.filled | self._globals

    def _take(self, node: ast.AST) -> None:
        match node:
            case ast.Global(names=names):
                self._globals.update(names)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self.bound.add(node.name)
            case ast.alias(name=name, asname=alias):
                self.bound.add(alias or name)
                self.aliases[alias or name] = name.rpartition(".")[2]
            case ast.AugAssign(target=target):
                if not isinstance(target, ast.Name) or target.id in self._globals:
                    self._fill(target)
            case ast.Assign(value=ast.Constant(value=None | 0) | ast.Dict(keys=[])):
                self._emptied.update(node.targets)
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr=method))):
                self.touched.update(map(_word, _chain(owner)))
                if method in _FILLS:
                    self._fill(owner)
            case ast.Call(func=function, args=args):
                given = *args, *(one.value for one in node.keywords)
                self.opened.update(_word(last) for one in given for last in _chain(one)[-1:])
                if isinstance(function, ast.Name) and function.id in ("globals", "eval", "exec"):
                    self.read.add(ANY_NAME)
                elif _word(function) == "setattr" and len(args) > 1:
                    self._fill(args[0])
                    self.rebound.add(_word(args[1]))
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                self._fill(node)
            case ast.Name() | ast.Attribute() if node not in self._targets:
                self._take_name(node)

    def _take_name(self, node: ast.Name | ast.Attribute) -> None:
        if isinstance(node.ctx, ast.Load):
            self.read.add(_word(node))
            if isinstance(node, ast.Attribute) and node.attr == "__dict__":
                self.opened.add(_word(node.value))
        elif isinstance(node, ast.Name):
            self.bound.add(node.id)
            if node.id in self._globals and node not in self._emptied:
                self.rebound.add(node.id)
        elif _chain(node):
            self.rebound.add(node.attr)
            self._fill(node.value)

    def _fill(self, target: ast.expr) -> None:
        self._targets.update(chain := _chain(target))
        self.filled.update(map(_word, chain))

    @property
    def is_definition(self) -> bool:
        return isinstance(self.statement, (*_FUNCTIONS, ast.ClassDef))

    def read_on_import(self) -> set[str]:
        """Give the names that it reads outside the bodies of functions."""
        found, nodes = set[str](), list[ast.AST]([self.statement])
        for node in nodes:
            if isinstance(node, _FUNCTIONS):
                nodes += node.args, *node.decorator_list
            elif not (isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)):
                nodes += ast.iter_child_nodes(node)
            if isinstance(node, ast.ImportFrom):
                found.update(one.name for one in node.names)
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
                found.add(_word(node))
        return found

    def remembered(self) -> set[str]:
        """Give the memo tables of this function, and the globals that it sets on first use."""
        if not isinstance(function := self.statement, _FUNCTIONS):
            return set()
        nodes = list(ast.walk(function))
        given = {one.arg for one in ast.walk(function.args) if isinstance(one, ast.arg)}
        tables, asked = set[str](), set[str]()
        for node in nodes:
            match node:
                case ast.Assign(targets=[*_, ast.Subscript(value=table, slice=key)], value=value):
                    if not isinstance(key, ast.Constant) and _word(value) not in given:
                        tables.add(_word(table))
                case ast.If(test=test) | ast.Try(body=[test, *_]):
                    asked.update(map(_word, ast.walk(test)))
                case ast.Attribute(value=table, attr="get"):
                    asked.add(_word(table))
        return asked & (tables if given else tables | (self.rebound & self._globals))


@cache
def statements(text: str) -> list[Use]:
    """Give the use of names by each statement at the top of a file."""
    try:
        found = [Use(one) for one in ast.parse(text).body]
    except (SyntaxError, ValueError):
        return []
    aliases = {alias: name for one in found for alias, name in one.aliases.items()}
    for use in found:
        for words in use.rebound, use.filled, use.touched, use.opened, use.read:
            words.update([aliases[word] for word in words if word in aliases])
    return found


@cache
def read_on_import(text: str) -> set[str]:
    """Give the names that a module reads outside the bodies of its functions."""
    return {name for use in statements(text) for name in use.read_on_import()}


def text_of(file: str) -> str:
    """Give a file's text, less the blank end that differs with the way it was read."""
    return "".join(linecache.getlines(file)).rstrip()


def users_texts() -> frozenset[str]:
    """Give the texts of the user's imported modules, workflow, script and notebook cells."""
    cells = tuple(getattr(sys.modules["__main__"], "_ih", ()))
    return _users_texts(cells, len(sys.modules), sys.modules.get("__jobyard_workflow__"))


@lru_cache(1)
def _users_texts(cells: tuple[str, ...], *stamp: object) -> frozenset[str]:
    files = (getattr(one, "__dict__", {}).get("__file__") for one in list(sys.modules.values()))
    own = (file for file in files if isinstance(file, str) and file[-3:] != ".so")
    return frozenset([*map(text_of, filter(is_users, own)), *cells])


def is_assigned_outside(name: str, file: str) -> bool:
    """Whether any of the user's code outside this file assigns to a name, or into it."""
    uses = (use for text in users_texts() - {text_of(file)} for use in statements(text))
    return any(name in use.rebound or name in use.filled for use in uses)


def names_behind(names: Iterable[str], texts: frozenset[str]) -> set[str]:
    """Give these names, and all that the definitions of them in these texts lead to."""
    leads = _leads(texts, users_texts())
    found, waiting = set[str](), list(names)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += leads.get(name, ())
    return found


@lru_cache(16)
def _leads(texts: frozenset[str], others: frozenset[str]) -> dict[str, set[str]]:
    found = defaultdict[str, set[str]](set)
    for text in texts:
        for use in statements(text):
            kept = _kept(use, text, others) if use.is_definition else set()
            for name in [_word(use.statement)] if use.is_definition else use.bound | use.touched:
                found[name] |= {*use.read, *use.filled, *use.aliases.values()} - kept
    return found


def names_in(function: FunctionType) -> set[str]:
    """Give the names that a function may read, other than its `bookkeeping`."""
    found, codes = set[str](), [function.__code__]
    for code in codes:
        codes += (one for one in code.co_consts if isinstance(one, CodeType))
        found.update(code.co_names)
    if (use := use_by(function)) and ANY_NAME in use.read:
        found.add(ANY_NAME)
    return found - bookkeeping(function)


def may_read_whole(function: FunctionType, module: str) -> bool:
    """Whether a function may read any member of a module that its body imports."""
    uses = statements(text_of(function.__code__.co_filename))
    is_given = any(module.rpartition(".")[2] in use.opened for use in uses)
    return is_given or not names_in(function).isdisjoint(("getattr", "vars", "__dict__"))


def use_by(function: FunctionType) -> Use | None:
    """Give a function's use of names, unless it is a lambda or has no text."""
    return _use_by(function.__code__, function.__code__.co_filename)


def bookkeeping(function: FunctionType) -> set[str]:
    """Give the names of what a function keeps for itself, which has no bearing on its result.

    These are counters and timers that it only writes, memo tables, and what it opens on first use.
    """
    use = use_by(function)
    if not use or not use.touched:
        return set()
    return _kept(use, text_of(function.__code__.co_filename), users_texts())


def own_attributes(function: FunctionType) -> dict[str, object]:
    """Give a function's attributes, less those that only it writes, as a timing wrapper does."""
    use, file = use_by(function) if vars(function) else None, function.__code__.co_filename
    written = use.filled | use.rebound if use else ()
    return {
        name: one
        for name, one in vars(function).items()
        if name not in written or is_assigned_outside(name, file)
    }


@lru_cache(4096)
def _kept(use: Use, text: str, others: frozenset[str]) -> set[str]:
    """Give the bookkeeping of a function in this text, less what other code may set for it."""
    tallies, memos = use.filled - use.read, use.remembered() if use.touched else set()
    for other_text in others | {text} if tallies or memos else ():
        for other in statements(other_text):
            first, last = other.statement.lineno, other.statement.end_lineno or 0
            if other_text != text:
                memos -= other.opened
            elif not other.is_definition or first <= use.statement.lineno <= last:
                continue
            tallies -= other.rebound
            memos -= other.rebound | other.filled
    return tallies | memos


@cache
def _use_by(code: CodeType, file: str) -> Use | None:
    for use in statements(text_of(file)) if is_users(file) else ():
        if code.co_name in use.bound and code.co_firstlineno <= (use.statement.end_lineno or 0):
            for node in (one for one in ast.walk(use.statement) if isinstance(one, _FUNCTIONS)):
                line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
                if (node.name, line) == (code.co_name, code.co_firstlineno):
                    return use if node is use.statement else Use(node)
    return None


def _word(node: ast.AST) -> str:
    """Give the name of a variable, an attribute or a definition, or the text of a constant."""
    if isinstance(node, ast.Constant):
        return str(node.value)
    return str(getattr(node, "id", "") or getattr(node, "attr", "") or getattr(node, "name", ""))


def _chain(node: ast.expr) -> list[ast.expr]:
    """List the names in an expression like `a.b[0].c`. None of an object's own attributes count."""
    names: list[ast.expr] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        names[:0] = [node] if isinstance(node, ast.Attribute) else []
        node = node.value
    return [node, *names] if isinstance(node, ast.Name) and node.id != "self" else []
