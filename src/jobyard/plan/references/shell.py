"""Find what a shell command names. It is never run, so this goes by its words and their places."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import filterfalse
from typing import Final

from jobyard.model.references import UNKNOWN, Reference, References, Role, is_pattern
from jobyard.plan.references.languages import (
    PYTHON,
    SHELL,
    R,
    is_code_name,
    language_of_runner,
    python_references,
    r_references,
)

_DEEPEST: Final = 8  # commands within commands
_FLAT: Final = r"""[^()'"\\]++|\\.|'[^']*+'|"(?:[^"\\]++|\\.)*+\""""
_SUBSTITUTION: Final = rf"\$\((?:{_FLAT}|\((?:{_FLAT}|\((?:{_FLAT})*+\))*+\))*+\)|`[^`]*+`"
_QUOTED: Final = rf"""'[^']*+'|"(?:{_SUBSTITUTION}|[^"\\]|\\.)*+"|\\."""
_TOKEN: Final = re.compile(
    rf"""[ \t\r]*+(?:\\\n|\#[^\n]*+
    |(?P<operator>[<>]\(|\d*+(?:<<<|<<-?|[<>]&|<>|>[>|]?|<)|&>>?|[;&|()\n])
    |(?P<word>(?:[^\s;&|()<>'"`\\$]++|{_QUOTED}|{_SUBSTITUTION}|\$)++)|.)""",
    re.VERBOSE | re.DOTALL,
)
_SPECIAL: Final = re.compile(rf"{_QUOTED}|{_SUBSTITUTION}|\$\w+|\$\{{\w+\}}", re.DOTALL)
_IN_QUOTES: Final = re.compile(rf"""\\["$`\\\n]|{_SUBSTITUTION}|\$\w+|\$\{{\w+\}}""", re.DOTALL)
_has_special: Final = re.compile(r"""['"\\$`]""").search
_has_syntax: Final = re.compile(r"""['"\\$`;&|()<>#\n]""").search
_assignment: Final = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL).match
is_log: Final = re.compile(r"\.(?:log|out|err|lock|pid)$|(?:^|/)logs?(?:/|$)").search
_names_result: Final = re.compile(r"-o$|--?(?:out(?:put)?|log)(?:[-_]?file)?$|of$").match

_KEYWORDS: Final = frozenset({"if", "then", "elif", "else", "while", "until", "do", "!", "{"})
_DECLARES: Final = frozenset({"export", "local", "declare", "readonly"})
_BUILT_IN: Final = frozenset(
    {"echo", "printf", "test", "[", "[[", ":", "true", "false", "exit", "return", "set", "unset"}
    | {"case", "esac", "fi", "done", "}", "function", "read", "wait", "kill", "trap"}
    | {"shift", "break", "continue", "ulimit", "umask", "pwd", "type", "eval", "popd"}
)
_READS_NOTHING: Final = frozenset(
    {"stat", "sleep", "mkdir", "rmdir", "chmod", "basename", "dirname", "seq", "realpath"}
)
_WRITES_ALL: Final = frozenset({"touch", "tee", "rm", "mv", "truncate", "mkfifo"})
_WRITES_LAST: Final = frozenset({"cp", "ln", "rsync", "install"})
_RUNS_COMMAND: Final = frozenset(
    {"exec", "command", "env", "time", "timeout", "nice", "ionice", "nohup", "setsid", "stdbuf"}
    | {"xargs", "parallel", "srun", "mpirun", "mpiexec", "taskset", "numactl", "xvfb-run"}
)
_TAKES_PROGRAM_FILE: Final = frozenset({"awk", "gawk", "mawk", "sed", "jq", "make"})
_HAS_O_FLAG: Final = frozenset({"unzip", "grep", "egrep"})  # so their -o names no output
_CONDA: Final = frozenset({"conda", "mamba", "micromamba"})


def shell_references(command: str, *, code_only: bool = False, folder: str = "") -> References:
    """What a command runs, reads and writes. With `code_only`, only what it runs."""
    reader = _Reader(code_only, folder)
    if _has_syntax(command):
        reader.read(command)
    else:  # as most lines of a long list are
        reader.command(command.split())
    return reader.references()


def words_references(words: list[str], *, code_only: bool, folder: str) -> References:
    """As `shell_references`, for a program and its arguments that no shell reads."""
    reader = _Reader(code_only, folder)
    reader.command(words)
    return reader.references()


def split_words(text: str) -> list[str]:
    """The words of some shell text, without their quotes."""
    if not _has_syntax(text):
        return text.split()
    reader = _Reader(True, "")
    return [reader.unquote(word) for match in _TOKEN.finditer(text) if (word := match["word"])]


class _Reader:
    def __init__(self, code_only: bool, folder: str) -> None:
        self._code_only = code_only
        self._folder = folder
        self._variables: dict[str, str] = {}
        self._found: dict[Reference, None] = {}
        self._written: set[tuple[str, str]] = set()
        self._quoted: set[str] = set()  # words such as '.*', which only look like patterns
        self._depth = 0

    def references(self) -> References:
        if not (written := self._written):
            return tuple(self._found)
        return tuple(
            one
            for one in self._found
            if one.role is Role.WRITTEN or (one.folder, one.word.removeprefix("./")) not in written
        )

    def read(self, text: str) -> None:
        """Follow a script in a shell of its own."""
        if self._depth > _DEEPEST:
            return
        self._depth += 1
        folders, variables, words, given = [self._folder], dict(self._variables), [], ""
        tokens = _tokens(text)
        for operator, word in tokens:
            if not operator:
                words.append(plain := self.unquote(word))
                if "/" not in plain and is_pattern(plain) > is_pattern(_SPECIAL.sub("", word)):
                    self._quoted.add(plain)
            elif operator == "<<":
                given = word
            elif operator[-1] != "(" and ("<" in operator or ">" in operator):
                after, target = next(tokens)
                if not after:
                    self._redirect(operator, self.unquote(target))
                elif after[-1] == "(":  # as in `> >(tee log)`
                    self.command(words)
                    words = []
                    folders.append(self._folder)
            else:
                self.command(words, given)
                words, given = [], ""
                if operator[-1] == "(":
                    folders.append(self._folder)
                elif operator == ")" and len(folders) > 1:
                    self._folder = folders.pop()
        self._folder, self._variables = folders[0], variables
        self._depth -= 1

    def unquote(self, word: str) -> str:
        """Also follows the commands in it, and fills in the variables that the script has set."""
        return _SPECIAL.sub(self._expand, word) if _has_special(word) else word

    def _expand(self, match: re.Match[str]) -> str:
        text = match[0]
        if text[0] == "'":
            return text[1:-1]
        if text[0] == '"':
            return _IN_QUOTES.sub(self._expand, text[1:-1])
        if text[0] == "\\":
            return text[1].strip("\n")
        if text[0] == "`" or text[1] == "(":
            if not text.startswith("$(("):
                self.read(text[1 if text[0] == "`" else 2 : -1])
            return "${_}"
        return self._variables.get(text.strip("${}"), text)[:4096]

    def _redirect(self, operator: str, target: str) -> None:
        if ">" in operator and not operator.endswith("&"):
            self._write(target)
        elif operator == "<":
            self._argument(target)

    def command(self, words: list[str], given: str = "") -> None:
        """Follow one simple command. `given` is its here-document."""
        before, start = self._variables, 0
        for word in words:
            if "=" in word and (match := _assignment(word)):
                self._variables = self._variables | {match[1]: match[2]}
            elif word not in _KEYWORDS and word not in _DECLARES:
                break
            start += 1
        else:
            return
        name, arguments, own = words[start], words[start + 1 :], self._variables
        if name == "for":
            self._arguments(arguments[2:])
        elif name not in _BUILT_IN and not self._changes_shell(name, arguments):
            self._program(name, arguments, given)
        if self._variables is own:
            self._variables = before  # they were for this command alone

    def _changes_shell(self, name: str, arguments: list[str]) -> bool:
        if name in ("cd", "pushd"):
            last = arguments[-1] if arguments else "~"
            is_whole = last.startswith(("$", "~"))
            self._folder = last if is_whole else os.path.join(self._folder, last)
        elif name in ("source", ".") and arguments:
            if arguments[0].endswith("/activate") and len(arguments) == 1:
                self._put_on_path(os.path.dirname(arguments[0]))
            elif arguments[0].endswith("activate"):
                self._activate(arguments[1:])
            else:
                self._add(Role.SCRIPT, arguments[0], "sh")
        elif name in _CONDA and arguments[:1] == ["activate"]:
            self._activate(arguments[1:])
        elif name in ("module", "ml", "spack"):
            self._variables = self._variables | {"PATH": UNKNOWN}
        else:
            return False
        return True

    def _activate(self, arguments: list[str]) -> None:
        self._variables = self._variables | {"PATH": conda_path("".join(arguments[-1:]))}

    def _put_on_path(self, folder: str) -> None:
        self._variables = self._variables | {"PATH": f"{folder}:{self.unquote('$PATH')}"}

    def _program(self, word: str, arguments: list[str], given: str) -> None:
        self._add(Role.COMMAND, word)
        name = word.rpartition("/")[2]
        if name in _RUNS_COMMAND:
            self._inner_command(arguments, given)
        elif name in (*_CONDA, "uv", "poetry", "pixi") and arguments[:1] == ["run"]:
            before = self._variables
            self._variables = before | {"PATH": UNKNOWN}
            self._inner_command(arguments[1:], given)
            self._variables = before
        elif language := language_of_runner(name):
            self._interpreter(word, language, arguments, given)
        elif name in _WRITES_ALL or (name == "sed" and "-i" in arguments):
            for argument in arguments:
                self._write(argument)
        elif name == "ls":  # as in `for f in $(ls *.txt)`
            self._arguments(list(filter(is_pattern, arguments)))
        elif name not in _READS_NOTHING:
            if name in _WRITES_LAST and arguments and not _has_target_option(name, arguments):
                self._write(arguments[-1])
            if name in _TAKES_PROGRAM_FILE and "-f" in arguments[:-1]:
                self._add(Role.SCRIPT, arguments[arguments.index("-f") + 1], word)
            if name in _HAS_O_FLAG:
                arguments = [word for word in arguments if word != "-o"]
            self._arguments(arguments)

    def _inner_command(self, words: list[str], given: str) -> None:
        """Find the command after a launcher's options, of which any may take a value."""
        for index, word in enumerate(words[:50]):
            if word[:1] in "-0123456789{" and not word.startswith(("{input", "{params")):
                continue
            option = words[index - 1] if index else ""
            may_be_value = option.startswith("-") and "=" not in option and option != "--"
            if word.startswith("$") and may_be_value:
                continue
            if may_be_value and "/" not in word and not language_of_runner(word):
                self._add(Role.COMMAND, word)
                self._argument(word)
                continue
            self._argument(word)
            if self._depth <= _DEEPEST:
                self._depth += 1
                self.command([*word.split(), *words[index + 1 :]], given)
                self._depth -= 1
            return

    def _interpreter(self, runner: str, language: str, arguments: list[str], given: str) -> None:
        for index, word in enumerate(arguments):
            before = arguments[index - 1] if index else ""
            flag = before[-1] if before[:1] == "-" and before[:2] != "--" else ""
            if flag == "m" and language == PYTHON:
                self._add(Role.IMPORT, f"{word}.__main__", runner)
            elif flag == ("c" if language in (PYTHON, SHELL) else "e"):
                self._inline(runner, language, word)
            elif word == "-":
                break
            elif word.startswith("-") or (flag and flag in "oWX"):
                continue
            else:
                self._add(Role.SCRIPT, word, runner)
            self._arguments(arguments[index + 1 :])
            return
        self._inline(runner, language, given)
        self._arguments(arguments)

    def _inline(self, runner: str, language: str, code: str) -> None:
        if language == SHELL:
            self.read(code)
        elif language in (PYTHON, R):
            for one in python_references(code) if language == PYTHON else r_references(code):
                self._add(one.role, one.word, one.runner or runner)

    def _arguments(self, words: list[str]) -> None:
        is_result = False
        for word in filterfalse(self._quoted.__contains__, words):
            option, equals, value = word.partition("=")
            if is_result and word[:1] != "-":
                self._write(word)
            elif equals and _names_result(option):
                self._write(value)
            elif equals:
                self._argument(value)
            if word[:1] != "-":
                self._argument(word)
            is_result = word[:1] == "-" and bool(_names_result(word))

    def _argument(self, word: str) -> None:
        if is_code_name(word):
            self._add(Role.SCRIPT, word)
        elif not self._code_only and not word.isdigit() and not is_log(word):
            self._add(Role.ARGUMENT, word)

    def _write(self, word: str) -> None:
        self._written.add((self._folder, word.removeprefix("./")))
        if not self._code_only:
            self._add(Role.WRITTEN, word)

    def _add(self, role: Role, word: str, runner: str = "") -> None:
        if word and len(word) < 1000 and "\n" not in word and "\0" not in word:
            get = self._variables.get
            paths = get("PATH", "$PATH"), get("PYTHONPATH", "$PYTHONPATH")
            self._found[Reference(role, word, runner, self._folder, *paths)] = None


def _has_target_option(name: str, arguments: list[str]) -> bool:
    """Whether a copy is told its folder first, as in `cp -t DIR FILE`."""
    return name != "rsync" and any(w == "-t" or w.startswith("--target") for w in arguments)


def conda_path(environment: str) -> str:
    """The folders in which a conda environment of this name or prefix may have its programs."""
    if "/" in environment:
        return f"{environment}/bin"
    roots = "$MAMBA_ROOT_PREFIX", "~/.conda", "$CONDA_EXE/../.."
    return ":".join(f"{root}/envs/{environment}/bin" for root in roots)


def _tokens(text: str) -> Iterator[tuple[str, str]]:
    """Split shell text into operators and words. A here-document is both: `<<` and its text."""
    position, resume = 0, 0  # `resume` is the end of this line's here-documents
    while match := _TOKEN.match(text, position):
        position = match.end()
        if word := match["word"]:
            yield "", word
        elif (operator := match["operator"]) in ("<<", "<<-"):
            if (name := _TOKEN.match(text, position)) and name["word"]:
                position = name.end()
                start = resume or text.find("\n", position) + 1 or len(text)
                end = _end_of_document(name["word"]).search(text, start)
                resume = end.end() if end else len(text)
                yield "<<", text[start : end.start() if end else None]
        elif operator:
            yield operator, ""
            if operator == "\n" and resume:
                position, resume = max(resume, position), 0
    yield from [("\n", "")] * 2  # the first may be taken for the target of a redirection


@lru_cache(maxsize=16)
def _end_of_document(word: str) -> re.Pattern[str]:
    delimiter = re.escape(re.sub(r"""['"\\]""", "", word))
    return re.compile(rf"^[ \t]*{delimiter}$", re.MULTILINE)
