"""Read a DAGMan file, with its splices, includes and rescue file."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from typing import Final

from msgspec import Struct

from jobyard.formats.htcondor.macros import Definition
from jobyard.formats.htcondor.reading import FileReader, Line, lines_of, placed, whole_number
from jobyard.model.errors import JobyardError, suggest
from jobyard.model.files import normal_path
from jobyard.system.text import warn

_FORMS: Final = {
    "JOB": "name file [DIR folder] [NOOP] [DONE]",
    "NODE": "name file [DIR folder] [NOOP] [DONE]",
    "FINAL": "name file [DIR folder] [NOOP]",
    "SUBDAG": "EXTERNAL name file [DIR folder] [NOOP] [DONE]",
    "SPLICE": "name file [DIR folder]",
    "SUBMIT-DESCRIPTION": "name {",
    "INCLUDE": "file",
    "CONFIG": "file",
    "PARENT": "node... CHILD node...",
    "VARS": 'node [PREPEND|APPEND] name="value"...',
    "SCRIPT": "[DEFER status seconds] [DEBUG file type] PRE|POST node program [argument...]",
    "PRE-SKIP": "node code",
    "RETRY": "node count [UNLESS-EXIT code]",
    "PRIORITY": "node number",
    "CATEGORY": "node name",
    "MAXJOBS": "category number",
    "ABORT-DAG-ON": "node code [RETURN code]",
    "DONE": "node",
    "ENV": "GET name...",
}
# These only describe DAGMan's own progress, so no result depends on them.
_REPORTING: Final = ("DOT", "NODE-STATUS-FILE", "JOBSTATE-LOG", "SAVE-POINT-FILE", "SET-JOB-ATTR")
_REFUSED: Final = ("SERVICE", "PROVISIONER", "CONNECT", "PIN-IN", "PIN-OUT", "REJECT")
_UNCOUNTED: Final = ("$QUEUED_COUNT", "$FUTILE_COUNT", "$EXIT_CODE_COUNTS", "$JOB_ABORT_COUNT")
_VARIABLE: Final = re.compile(r'(\+?[\w.]++)\s*=\s*"((?:[^"\\]|\\.)*+)"\s*')
_ALL: Final = "ALL_NODES"


class Script(Struct, frozen=True):
    """A PRE or POST script."""

    words: list[str]
    place: str
    defer: tuple[int, int] | None = None  # an exit code, and the seconds until the next try
    debug: tuple[str, str] | None = None  # a file, and which streams go there


class DagNode(Struct, eq=False):
    name: str  # with those of its splices
    place: str
    folder: str
    file: str
    inline: list[Line] | None = None
    is_subdag: bool = False
    is_noop: bool = False
    is_done: bool = False
    before: list[Definition] = []
    after: list[Definition] = []
    unplaced: list[Definition] = []  # the configuration says which of those two they join
    pre: Script | None = None
    post: Script | None = None
    pre_skip: int | None = None
    retries: int = 0
    unless_exit: int | None = None
    priority: int | None = None
    category: str = ""
    abort: tuple[int, int] | None = None  # the node's exit code, and then the DAG's


class Dag(Struct):
    nodes: dict[str, DagNode] = {}  # all but the final one
    final: DagNode | None = None
    links: list[tuple[list[DagNode], list[DagNode]]] = []  # parents, and their children
    limits: dict[str, int] = {}  # by category
    configuration: dict[str, Line] = {}


def read_dag(path: str, folder: str, reader: FileReader) -> Dag:
    """Read the DAG at `path`, which is relative to `folder`, where DAGMan would run."""
    scope, path = _Scope(Dag(), reader, "", folder), normal_path(os.path.join(folder, path))
    scope.read(path)
    if rescues := sorted(glob.glob(f"{glob.escape(path)}.rescue[0-9][0-9][0-9]")):
        warn(rescues[-1], "its DONE nodes are not run. To start afresh, delete the rescue files.")
        scope.rescue(rescues[-1])
    return scope.dag


class _Scope:
    """Reads the DAG itself, or one splice. Commands may name nodes that come further down."""

    def __init__(self, dag: Dag, reader: FileReader, prefix: str, folder: str) -> None:
        self.dag = dag
        self._reader = reader
        self._prefix = prefix
        self._folder = folder
        self._own: list[DagNode] = []
        self._splices: dict[str, tuple[list[DagNode], list[DagNode]]] = {}  # first and last nodes
        self._descriptions: dict[str, list[Line]] = {}
        self._later: list[tuple[str, str, str]] = []

    def read(self, path: str) -> None:
        self._include(path)
        for node in self._own + [self.dag.final] * (not self._prefix):
            if node and node.inline is None and not node.is_subdag:
                node.inline = self._descriptions.get(node.file)
        for keyword, rest, place in self._later:
            with placed(place):
                self._apply(keyword, rest, place)

    def rescue(self, path: str) -> None:
        for line, place in lines_of(self._reader.text(path), path):
            keyword, name, *_ = (*line.split(), "")
            if keyword.upper() != "DONE":
                continue
            if node := self.dag.nodes.get(name):
                node.is_done = True
            else:
                remedy = "It belongs to another DAG. Delete the rescue files, or this line."
                raise JobyardError(f"the DAG has no node '{name[:200]}'", remedy, place)

    def _include(self, path: str) -> None:
        with self._reader.inside(path):
            lines = lines_of(self._reader.text(path), path)
            for line, place in lines:
                word, *rest = line.split(None, 1)
                with placed(place):
                    self._declare(word.upper().replace("_", "-"), "".join(rest), lines, place)

    def _declare(self, keyword: str, rest: str, lines: Iterator[Line], place: str) -> None:
        """Carry out a command that defines something, and keep any other for `_apply`."""
        words = _Words(keyword, rest)
        if keyword in ("JOB", "NODE", "FINAL", "SUBDAG"):
            self._add_node(keyword, words, lines, place)
        elif keyword == "SUBMIT-DESCRIPTION":
            name = words.next()
            if (inline := _inline(words.next(), words, lines)) is None:
                raise words.error()
            self._descriptions[name] = inline
        elif keyword == "SPLICE":
            self._splice(words)
        elif keyword == "INCLUDE":
            self._include(self._path(words.last()))
        elif keyword == "CONFIG":
            path = self._path(words.last())
            for line, where in lines_of(self._reader.text(path), path):
                name, _, value = line.partition("=")
                self.dag.configuration[name.strip().upper()] = value.strip(), where
        elif keyword == "ENV":  # scripts and `getenv` see all of the run's variables as it is
            if not words.take("GET"):
                raise _unsupported("ENV SET", "Export those variables before the run")
        elif keyword in _FORMS:
            self._later.append((keyword, rest, place))
        elif keyword in _REPORTING:
            if keyword not in self._reader.warned:
                self._reader.warned.add(keyword)
                name = keyword.replace("-", "_")
                warn(place, f"{name} is for watching DAGMan; use `jobyard status` or `graph`")
        elif keyword in _REFUSED:
            raise _unsupported(keyword.replace("-", "_"))
        else:
            raise JobyardError(
                f"{keyword[:80]!r} is not a DAG command", suggest(keyword[:80], _FORMS)
            )

    def _add_node(self, keyword: str, words: _Words, lines: Iterator[Line], place: str) -> None:
        if keyword == "SUBDAG" and not words.take("EXTERNAL"):
            raise words.error()
        node = DagNode(self._new_name(words.next()), place, self._folder, words.next())
        node.inline, node.is_subdag = _inline(node.file, words, lines), keyword == "SUBDAG"
        while words:
            if words.take("DIR"):
                node.folder = self._path(words.next())
            elif words.take("NOOP"):
                node.is_noop = True
            elif words.take("DONE"):
                node.is_done = True
            else:
                raise words.error()
        self._reader.count_nodes(1)
        if keyword == "FINAL":
            if self._prefix or self.dag.final:
                raise JobyardError("a DAG has one FINAL node, and a splice has none", "Remove it.")
            self.dag.final = node
            return
        self.dag.nodes[node.name] = node
        self._own.append(node)

    def _splice(self, words: _Words) -> None:
        name, file = self._new_name(words.next()), words.next()
        folder = self._path(words.last()) if words.take("DIR") else self._folder
        words.end()
        inner = _Scope(Dag(limits=self.dag.limits), self._reader, f"{name}+", folder)
        inner.read(inner._path(file))
        nodes, links = inner.dag.nodes, inner.dag.links
        self._reader.spend(100 * len(nodes) + sum(len(one) + len(other) for one, other in links))
        self.dag.nodes |= nodes
        self.dag.links += links
        parents = {node for some, children in links if children for node in some}
        children = {node for parents, some in links if parents for node in some}
        self._splices[name] = (
            [node for node in nodes.values() if node not in children],
            [node for node in nodes.values() if node not in parents],
        )

    def _apply(self, keyword: str, rest: str, place: str) -> None:
        words = _Words(keyword, rest)
        changes: dict[str, object]
        if keyword == "PARENT":
            parents: list[DagNode] = []
            while not words.take("CHILD"):
                parents += self._linked(words.next(), 1)
            names = [words.next(), *words.rest()]
            self.dag.links.append((parents, [n for name in names for n in self._linked(name, 0)]))
            return
        if keyword == "MAXJOBS":
            category = self._category(words.next())
            self.dag.limits[category] = words.number(least=0)
            words.end()
            return
        if keyword == "SCRIPT":
            defer = (words.number(), words.number(least=0)) if words.take("DEFER") else None
            debug = (words.next(), words.next().upper()) if words.take("DEBUG") else None
            if (kind := words.next().lower()) not in ("pre", "post", "hold"):
                raise words.error()
        nodes = self._nodes(words.next())
        match keyword:
            case "VARS":
                self._define(nodes, "".join(rest.split(None, 1)[1:]), words, place)
                return
            case "SCRIPT" if kind == "hold":
                raise _unsupported("SCRIPT HOLD")
            case "SCRIPT":
                script = Script([words.next(), *words.rest()], place, defer, debug)
                for word in script.words[1:]:
                    if word.upper() in _UNCOUNTED:
                        raise _unsupported(word)
                changes = {kind: script}
            case "RETRY":
                changes = {"retries": words.number(least=0)}
                changes["unless_exit"] = words.number() if words.take("UNLESS-EXIT") else None
            case "ABORT-DAG-ON":
                code = words.number()
                changes = {"abort": (code, words.number(least=0) if words.take("RETURN") else code)}
            case "PRE-SKIP":
                changes = {"pre_skip": words.number(least=1)}
            case "PRIORITY":
                changes = {"priority": words.number()}
            case "CATEGORY":
                changes = {"category": self._category(words.next())}
            case _:
                changes = {"is_done": True}
        words.end()
        for node in nodes:
            for field, value in changes.items():
                setattr(node, field, value)

    def _define(self, nodes: list[DagNode], text: str, words: _Words, place: str) -> None:
        field = "unplaced"
        if match := re.match(r"(?i)(PREPEND|APPEND)\s+(?!=)", text):
            field, text = "after" if match[1].upper() == "APPEND" else "before", text[match.end() :]
        position, definitions = 0, list[Definition]()
        while position < len(text) or not definitions:
            if not (match := _VARIABLE.match(text, position)):
                raise words.error()
            definitions.append(Definition(match[1], re.sub(r'\\(["\\])', r"\1", match[2]), place))
            position = match.end()
        self._reader.spend(20 * len(nodes) * len(definitions))
        for node in nodes:
            getattr(node, field).extend(definitions)

    def _nodes(self, name: str) -> list[DagNode]:
        if name.upper() == _ALL:
            self._reader.spend(20 * len(self._own))
            return self._own
        final = self.dag.final
        if final and final.name == name:
            return [final]
        if node := self.dag.nodes.get(self._prefix + name):
            return [node]
        if self._prefix + name in self._splices:
            raise JobyardError(f"'{name}' is a splice, not a node", "Put this line in its file.")
        known = [node.name.removeprefix(self._prefix) for node in self._own[:10_000]]
        raise JobyardError(f"there is no node '{name[:200]}'", suggest(name[:200], known))

    def _linked(self, name: str, end: int) -> list[DagNode]:
        """The nodes that a name in a PARENT line means: a splice's first (0) or last (1)."""
        splice = self._splices.get(self._prefix + name)
        nodes = splice[end] if splice else self._nodes(name)
        if name.upper() == _ALL or self.dag.final in nodes:
            raise JobyardError(f"{name} cannot be a parent or a child", "Name ordinary nodes.")
        self._reader.spend(20 * len(nodes))
        return nodes

    def _new_name(self, name: str) -> str:
        if "+" in name or name.upper() in ("PARENT", "CHILD", _ALL):
            raise JobyardError(f"'{name}' cannot name a node", "Use no keyword, and no + sign.")
        final, whole = self.dag.final, self._prefix + name
        if whole in self.dag.nodes or whole in self._splices or (final and final.name == whole):
            raise JobyardError(f"'{name}' is defined twice", "Rename one.")
        return whole

    def _category(self, name: str) -> str:
        return name if name.startswith("+") else self._prefix + name

    def _path(self, path: str) -> str:
        return normal_path(os.path.join(self._folder, path))


def _unsupported(what: str, remedy: str = "Remove it") -> JobyardError:
    return JobyardError(f"Jobyard cannot run a DAG with {what}", f"{remedy}, or use DAGMan itself.")


class _Words:
    """The words of a command after its keyword, taken one at a time."""

    def __init__(self, keyword: str, text: str) -> None:
        self._keyword = keyword
        self._left = text.split()[::-1]

    def __bool__(self) -> bool:
        return bool(self._left)

    def error(self) -> JobyardError:
        keyword = "PRE_SKIP" if self._keyword == "PRE-SKIP" else self._keyword
        form = _FORMS.get(self._keyword, _FORMS["JOB"])
        return JobyardError(f"this {keyword} line is malformed", f"Write `{keyword} {form}`.")

    def extend(self, text: str) -> None:
        self._left[:0] = text.split()[::-1]

    def take(self, keyword: str) -> bool:
        if self._left and self._left[-1].upper().replace("_", "-") == keyword:
            return bool(self._left.pop())
        return False

    def next(self) -> str:
        if not self._left:
            raise self.error()
        return self._left.pop()

    def last(self) -> str:
        word = self.next()
        self.end()
        return word

    def number(self, least: int = -(2**31)) -> int:
        if (number := whole_number(self.next())) is None or not least <= number < 2**31:
            raise self.error()
        return number

    def rest(self) -> list[str]:
        rest, self._left = self._left[::-1], []
        return rest

    def end(self) -> None:
        """Refuse any word that is left. DAGMan allows no comment there, but people write them."""
        if self._left and not self._left[-1].startswith("#"):
            raise self.error()


def _inline(opening: str, words: _Words, lines: Iterator[Line]) -> list[Line] | None:
    """Read a submit description that is written in the DAG file, if `opening` starts one."""
    if opening != "{" and not opening.startswith("@="):
        return None
    closing, body = "}" if opening == "{" else f"@{opening[2:]}", list[Line]()
    for line, place in lines:
        if line.split()[0] == closing:
            words.extend(line[len(closing) :])
            return body
        body.append((line, place))
    raise JobyardError("this submit description never ends", f"Put {closing} on a line of its own.")
