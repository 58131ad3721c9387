"""Tell a script's language, and find what Python and R code imports.

Patterns do this, rather than a parser, since a script may be for any version of its language.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Final

from jobyard.model.references import Reference, References, Role

PYTHON: Final = "python"
R: Final = "R"
SHELL: Final = "shell"
OTHER: Final = "other"  # code in which nothing is looked for

_BY_SUFFIX: Final = {
    "py": PYTHON,
    **dict.fromkeys(("R", "r", "Rmd", "qmd"), R),
    **dict.fromkeys(("sh", "bash", "zsh", "ksh"), SHELL),
    **dict.fromkeys(("awk", "sed", "jq", "pl", "rb", "jl", "js", "lua", "tcl", "jar"), OTHER),
}
_RUNNER: Final = re.compile(
    r"(?P<python>(?:python|pypy)[\d.]*)|(?P<R>Rscript|R)|(?P<shell>(?:ba|da|z|k)?sh)"
    r"|(?P<other>perl|ruby|julia|node|lua|php|tclsh|octave|gnuplot)"
)
_IMPORT: Final = re.compile(
    r"""(?:^|[;:])[ \t]*+(?:import[ \t]++(?P<modules>[\w., \t]++)
    |from[ \t]++(?P<package>[\w.]++)[ \t]++import[ \t]*+(?P<names>\([^()]*+\)|[\w*, \t]++))
    |(?:import_module|__import__)\(\s*+["'](?P<named>\w[\w.]*+)["']""",
    re.MULTILINE | re.VERBOSE,
)
_COMMENT: Final = re.compile(r"(?:^|(?<=\s))#[^\n]*+", re.MULTILINE)
_STRING: Final = re.compile(r"""["']([^"'\n]*+)["']""")
_IMPORT_FOLDER: Final = re.compile(r"\bsys\.path(?:\.insert|\.append|\.extend| *\+=)([^\n]*+)")
_STARTS_PROGRAM: Final = re.compile(r"\b(?:subprocess\.\w++|system2?|shell)\(([^()]{0,1000}+)")
_SOURCE: Final = re.compile(r"\b(?:source|sourceCpp|render)\(([^\n)]*+)")


def language_of_runner(name: str) -> str:
    """The language of an interpreter, by its name; nothing for any other program."""
    match = _RUNNER.fullmatch(name)
    return (match and match.lastgroup) or ""


def language_of_name(path: str) -> str:
    _, dot, suffix = path.rpartition(".")
    return _BY_SUFFIX.get(suffix, "") if dot else ""


def is_code_name(word: str) -> bool:
    return bool(language_of_name(word))


def interpreter_of(text: str) -> str:
    """The program that a script's first line names, past any `env`."""
    words = text.partition("\n")[0][2:].split() if text.startswith("#!") else []
    named = (w for w in words if not w.endswith("/env") and w[0] != "-" and "=" not in w)
    return next(named, "")


def python_references(text: str) -> References:
    text = _COMMENT.sub("", text.replace("\\\n", " "))
    folders = (_joined_strings(line) or "." for line in _IMPORT_FOLDER.findall(text))
    return (
        *(Reference(Role.IMPORT_FOLDER, folder) for folder in dict.fromkeys(folders)),
        *(Reference(Role.IMPORT, name) for name in dict.fromkeys(_imports(text))),
        *_started_scripts(text),
    )


def r_references(text: str) -> References:
    text = _COMMENT.sub("", text)
    calls = (re.sub(r",\s*\w+\s*=.*", "", call) for call in _SOURCE.findall(text))
    paths = dict.fromkeys(filter(None, map(_joined_strings, calls)))
    return *(Reference(Role.SCRIPT, path, "Rscript") for path in paths), *_started_scripts(text)


def scripts_named_in(text: str) -> References:
    """The words that have the suffix of a script."""
    words = dict.fromkeys(re.findall(r"[\w./-]+", text))
    return tuple(Reference(Role.SCRIPT, word) for word in words if is_code_name(word))


def _imports(text: str) -> Iterator[str]:
    """`from a import b` gives `a.b`, whether or not `b` is a module."""
    for match in _IMPORT.finditer(text):
        package = match["package"] or ""
        prefix = package + "." * bool(package.strip("."))
        for part in (match["modules"] or match["names"] or match["named"]).strip("()").split(","):
            if words := part.split():
                yield prefix + words[0]


def _started_scripts(text: str) -> References:
    calls = " ".join(_STARTS_PROGRAM.findall(text))
    return scripts_named_in(" ".join(_STRING.findall(calls)))


def _joined_strings(code: str) -> str:
    """The path that a call such as `file.path(here, "lib", "a.R")` makes, less what it computes."""
    parts = _STRING.findall(code)
    return os.path.join(*parts) if parts else ""
