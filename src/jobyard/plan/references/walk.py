"""Follow one reference to the file or program behind it, and on to all that this one names."""

from __future__ import annotations

import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Final

from msgspec import Struct, structs

from jobyard.model.files import FileState, normal_path
from jobyard.model.fingerprint import is_system_path
from jobyard.model.references import UNKNOWN, Reference, References, Role, is_pattern
from jobyard.plan.references import languages
from jobyard.plan.references.languages import OTHER, PYTHON, SHELL, R, language_of_runner
from jobyard.plan.references.packages import SITE_FOLDERS, PackageFolder, package_folders
from jobyard.plan.references.probe import ABSENT, FileProbe, Stamp
from jobyard.plan.references.shell import is_log, shell_references
from jobyard.plan.references.variables import variable_references

_LONGEST_SCRIPT: Final = 4 << 20  # what follows is data
_VARIABLE: Final = re.compile(r"\$\{(\w+)\}|\$(\w+)|\$\{[^}]*\}|\$.")
_BRACES: Final = re.compile(r"\{+([^{}]*,[^{}]*)\}+")
_MOST_BRACES: Final = 2  # in one word, since each multiplies the names
_SET_FOR_JOB: Final = re.compile(r"_|\d+|PWD|(?:SLURM|OAR|PBS|JOBYARD)_\w+")
_FIRST_LINE: Final = "#!"  # the `runner` of the command that a script's first line names
_STANDARD_LIBRARY: Final = os.path.dirname(os.__file__)


class Closure(Struct, eq=False, gc=False):
    """What one reference leads to."""

    code: dict[str, FileState] = {}
    data: dict[str, FileState] = {}
    matches: dict[str, dict[str, FileState]] = {}  # by pattern
    programs: dict[str, str] = {}
    installed: dict[str, FileState] = {}
    watched: dict[str, Stamp] = {}  # it holds for as long as these do
    variables: set[str] = set()
    is_counted: bool = True  # see `Role.LOADED`

    @property
    def is_empty(self) -> bool:
        return not (self.code or self.data or self.programs or self.matches or self.variables)

    @property
    def missing(self) -> list[str]:
        """The project's files that it names and that are not there, and its patterns."""
        absent = (path for path, stamp in self.watched.items() if stamp is ABSENT)
        return [*(path for path in absent if path[0] != "/" != path[-1]), *self.matches]


class _Place(Struct, frozen=True, gc=False):
    """The circumstances of the code that has a reference."""

    folder: str = ""  # the current one
    path: str | None = None  # None for the controller's own
    python_path: str | None = None
    file: str = ""
    imports: tuple[str, ...] | None = None  # its `sys.path`; None for the controller's own


class Walker:
    def __init__(self, probe: FileProbe, is_written: Callable[[str], bool]) -> None:
        """`is_written` tells the files that jobs write."""
        self._probe = probe
        self._is_written = is_written
        self._packages = cache(lambda folder, _stamp: PackageFolder(folder, probe))
        self._real = cache(os.path.realpath)
        self._which = cache(self._look_on_path)
        self._found = Closure()
        self._queue: deque[tuple[Reference, _Place]] = deque()

    def follow(self, reference: Reference, path: str | None) -> Closure:
        """Find all that a reference leads to.

        `path` is the job's PATH, if its rule's software sets that.
        """
        found = self._found = Closure(is_counted=reference.role is not Role.LOADED)
        self._queue = deque([(reference, _Place(path=path))])
        while self._queue:
            self._step(*self._queue.popleft())
        if reference.role is Role.BODY:
            found.code.pop(_short(reference.word), None)
        return found

    def _step(self, reference: Reference, outer: _Place) -> None:
        if reference.role is Role.VARIABLE:
            self._found.variables.add(reference.word)
            return
        role, place = reference.role, self._place_of(reference, outer)
        word = self._expand(reference.word, outer)
        if role is Role.IMPORT or role is Role.LOADED:
            if reference.runner:
                imports = self._import_path(reference.runner, place.folder, place)
                place = structs.replace(place, imports=imports)
            self._import(word, place)
        elif role is Role.COMMAND and "/" not in word:
            if path := self._which(word, self._search_path(place), place.folder):
                self._run(path, word, "", place)
        elif role is Role.BODY:
            self._read(_short(reference.word), place, reference.runner)
        elif role in (Role.ARGUMENT, Role.SCRIPT) and self._is_pattern(word, place):
            self._match(_short(_join(place.folder, word)), reference.runner, place)
        elif role is Role.ARGUMENT:
            path = self._locate(word, place)
            if path and not self._is_installed(path) and (state := self._watch(path)):
                self._found.data[path] = state
            elif not path:
                others = (structs.replace(reference, word=one) for one in files_within(word))
                self._queue += [(one, outer) for one in others if not is_log(one.word)]
        elif role in (Role.COMMAND, Role.SCRIPT) and (path := self._locate(word, place)):
            self._run(path, os.path.basename(path), reference.runner, place)

    def _place_of(self, reference: Reference, outer: _Place) -> _Place:
        changes: dict[str, str] = {}
        if reference.folder:
            changes["folder"] = _join(outer.folder, self._expand(reference.folder, outer))
        if reference.path != "$PATH":
            changes["path"] = self._expand(reference.path, outer)
        if reference.python_path != "$PYTHONPATH":
            changes["python_path"] = self._expand(reference.python_path, outer)
        return structs.replace(outer, **changes) if changes else outer

    def _expand(self, text: str, place: _Place) -> str:
        """Fill in the variables that jobs inherit. Others become `UNKNOWN`."""

        def value(match: re.Match[str]) -> str:
            name = match[1] or match[2] or "_"
            own = {"PATH": place.path, "PYTHONPATH": place.python_path}.get(name)
            return UNKNOWN if _SET_FOR_JOB.fullmatch(name) else own or variable(name) or UNKNOWN

        variable = self._probe.variable
        text = re.sub(r"(?:^|(?<=:))~(?=/|$)", "${HOME}", text) if "~" in text else text
        return _VARIABLE.sub(value, text) if "$" in text else text

    # Files and programs

    def _locate(self, word: str, place: _Place) -> str:
        """The file that a word names. An unknown folder may be the script's, or the job's."""
        path, beside = _join(place.folder, word), os.path.dirname(place.file)
        if path.startswith(UNKNOWN + "/"):
            path = path[len(UNKNOWN) + 1 :]
        for one in dict.fromkeys((path, _join(beside, word.removeprefix(UNKNOWN + "/")))):
            if "$" not in one and not self._is_written(one := _short(one)):
                if not place.file:  # a job may yet make it
                    self._found.watched[one] = self._probe.stamp(one)
                if self._probe.is_file(one):
                    return one
            if not place.file:
                break
        return ""

    def _is_pattern(self, word: str, place: _Place) -> bool:
        return is_pattern(word) and not self._probe.is_file(_short(_join(place.folder, word)))

    def _match(self, pattern: str, runner: str, place: _Place) -> None:
        """Take in the project's files that a pattern matches."""
        if "$" in pattern or self._is_installed(pattern) or self._is_written(pattern):
            return
        paths, watched = ["."], self._found.watched
        for part in pattern.split("/"):
            if is_pattern(part):
                paths = [path for path in paths if not self._is_written(normal_path(path))]
                watched.update({f"{path}/": self._probe.stamp(f"{path}/") for path in paths})
                paths = [f"{p}/{name}" for p in paths for name in self._probe.names_like(p, part)]
            else:
                paths = [f"{path}/{part}" for path in paths]
        found = self._found.matches[pattern] = {}
        for path in map(normal_path, paths):
            if not is_log(path) and not self._is_written(path) and (state := self._watch(path)):
                found[path] = state
                if languages.is_code_name(path):
                    self._read(path, place, runner)

    def _search_path(self, place: _Place) -> str:
        return (self._probe.variable("PATH") or "") if place.path is None else place.path

    def _look_on_path(self, name: str, search_path: str, current: str) -> str:
        for folder in search_path.split(":"):
            folder = _join(current, folder.replace(UNKNOWN + "/", "./", 1))
            path = _short(os.path.join(folder, name))
            if "$" not in path and self._probe.is_file(path) and os.access(path, os.X_OK):
                return "" if self._is_written(path) else path
        return ""

    def _watch(self, path: str) -> FileState | None:
        self._found.watched[path] = self._probe.stamp(path)
        return self._probe.file(path)

    def _is_installed(self, path: str) -> bool:
        """Whether a file is outside the project, or in an environment that lies within it."""
        if path.startswith("/") or any(name in path.split("/") for name in SITE_FOLDERS):
            return True
        prefix, is_program, _ = f"/{path}".rpartition("/bin/")
        return bool(is_program) and (
            prefix == "/.local"
            or self._probe.is_file(f".{prefix}/pyvenv.cfg")
            or self._probe.is_folder(f".{prefix}/conda-meta")
        )

    def _run(self, path: str, name: str, runner: str, place: _Place) -> None:
        """Take in a script or a program."""
        if not self._is_installed(path):
            self._read(path, place, runner)
            return
        real = self._real(path)
        is_system = is_system_path(real)
        if state := self._probe.file(path) if is_system else self._watch(path):
            self._found.programs[name] = f"{state.contents} {real}"
            if not is_system:
                self._found.installed[name] = state
                # What pip puts in `bin` stays the same from version to version.
                references, inner = self._references_of(state, place, runner)
                self._queue += [(one, inner) for one in references if one.role is Role.IMPORT]

    def _read(self, path: str, place: _Place, runner: str | None = None) -> None:
        """Take in a file of the user's code. One that is imported has no `runner`."""
        if path not in self._found.code and (state := self._watch(path)):
            self._found.code[path] = state
            references, inner = self._references_of(state, place, runner)
            self._queue += [(one, inner) for one in references]

    def _references_of(
        self, state: FileState, place: _Place, runner: str | None
    ) -> tuple[References, _Place]:
        path = state.path
        hint = PYTHON if runner is None else language_of_runner(os.path.basename(runner))
        scan = self._probe.scan(path, f"{state.contents} {hint}", partial(_scan, path, hint))
        references, imports = scan.references, place.imports
        if references and references[0].runner == _FIRST_LINE:
            if runner == "":
                runner = references[0].word
            else:
                references = references[1:]
        if scan.language == PYTHON:
            here = os.path.dirname(_short(self._real(path)))
            if runner is not None:
                imports = self._import_path(runner or "python3", here, place)
            added = (one.word for one in references if one.role is Role.IMPORT_FOLDER)
            bases = place.folder, here, os.path.join(here, "..")
            if extra := [_short(_join(base, word)) for word in added for base in bases]:
                imports = (*extra, *(self._own_import_path() if imports is None else imports))
        return references, structs.replace(place, file=path, imports=imports)

    # Python's modules

    def _import_path(self, python: str, first: str, place: _Place) -> tuple[str, ...]:
        """The `sys.path` that this interpreter will have, less the standard library."""
        given = place.python_path or self._probe.variable("PYTHONPATH") or ""
        named = [one.replace(UNKNOWN, ".", 1) for one in given.split(":") if one]
        folders = [first or ".", *(_short(_join(place.folder, one)) for one in named)]
        python = self._expand(python, place)
        if "/" not in python:
            python = self._which(python, self._search_path(place), place.folder)
        if python:
            prefix = os.path.dirname(os.path.dirname(python))
            if is_system_path(python):
                prefix = self._expand("~/.local", place)
            folders += package_folders(prefix or ".", self._probe)
        return tuple(folders)

    def _own_import_path(self) -> list[str]:
        return [
            _short(one)
            for one in self._probe.import_path()
            if not one.startswith(_STANDARD_LIBRARY) or one.endswith(SITE_FOLDERS)
        ]

    def _import(self, name: str, place: _Place) -> None:
        parts = name.lstrip(".").split(".")
        if name.startswith("."):
            levels = [".."] * (len(name) - len(name.lstrip(".")) - 1)
            folder = _short(os.path.join(os.path.dirname(place.file), *levels))
            self._take_modules([f"{folder}/__init__.py", *self._files_of(folder, parts)], place)
            return
        top, is_ours = parts[0], place.imports is None
        folders = self._own_import_path() if place.imports is None else place.imports
        if top in sys.stdlib_module_names:
            folders = () if is_ours else folders[:1]  # only a script's own folder comes before it
        for folder in folders if top != "jobyard" else ():
            if not folder.endswith(SITE_FOLDERS):
                files = list(self._files_of(folder, parts))
            elif found := (packages := self._packages_in(folder)).version_of(top):
                if not is_ours or place.path is None:  # or it runs in its rule's own software
                    self._take_package(f"package {top}", self._real(folder), *found)
                return
            else:
                files = self._editable_files(packages, parts)
            if files:
                self._take_modules(files, place)
                return

    def _packages_in(self, folder: str) -> PackageFolder:
        return self._packages(folder, self._probe.stamp(folder + "/"))

    def _take_package(self, name: str, folder: str, version: str, metadata: str) -> None:
        self._found.programs[name] = f"{version} {folder}"
        if not is_system_path(folder) and (state := self._watch(metadata)):
            self._found.installed[name] = state

    def _editable_files(self, packages: PackageFolder, parts: list[str]) -> list[str]:
        for one in packages.editable:
            folder, names = _short(one.word), parts
            if one.runner:
                folder, last = os.path.split(folder)
                names = [last, *parts[1:]]
            if one.runner in ("", parts[0]) and (files := list(self._files_of(folder, names))):
                return files
        return []

    def _files_of(self, folder: str, parts: list[str]) -> Iterator[str]:
        """Those that importing a dotted name runs, as far as its parts are modules."""
        for part in parts:
            folder = _short(os.path.join(folder, part))
            is_package = self._probe.is_folder(folder)
            if is_package and self._probe.is_file(first := f"{folder}/__init__.py"):
                yield first
            elif self._probe.is_file(module := f"{folder}.py"):
                yield module
                return
            elif not is_package:
                return

    def _take_modules(self, files: list[str], place: _Place) -> None:
        for path in map(_short, files):
            if not self._is_written(path) and not any(one in path for one in SITE_FOLDERS):
                self._read(path, place)


def files_within(word: str) -> list[str]:
    """Give what may be files in a word such as `L{1,2}.fq`, `a.fq,b.fq` or `@arguments.txt`."""
    if len(_BRACES.findall(word)) > _MOST_BRACES:
        return []
    if braces := _BRACES.search(word):
        parts = [
            word[: braces.start()] + one + word[braces.end() :] for one in braces[1].split(",")
        ]
    else:
        parts = word.removeprefix("@").split(",")
    return [one for one in parts if one != word and " " not in one and re.search("[./]", one)]


def _script_references(text: str, language: str) -> References:
    """The code that a script runs."""
    if language == SHELL:
        return shell_references(text, code_only=True)
    if language == PYTHON:
        return languages.python_references(text)
    return languages.r_references(text) if language == R else ()


def _scan(path: str, hint: str) -> tuple[str, References]:
    """A file's language and references. Its `#!` line comes first."""
    with open(path, "rb") as file:
        if b"\0" in (start := file.read(1024)):
            return OTHER, ()
        text = (start + file.read(_LONGEST_SCRIPT)).decode(errors="replace")
    interpreter = languages.interpreter_of(text)
    language = hint or language_of_runner(os.path.basename(interpreter))
    language = language or languages.language_of_name(path) or OTHER
    first = [Reference(Role.COMMAND, interpreter, _FIRST_LINE)] if interpreter else []
    variables = variable_references(text, is_shell=language == SHELL)
    return language, (*first, *_script_references(text, language), *variables)


def _join(folder: str, word: str) -> str:
    return word if not folder or word.startswith(UNKNOWN) else os.path.join(folder, word)


def _short(path: str) -> str:
    return normal_path(os.path.normpath(path))
