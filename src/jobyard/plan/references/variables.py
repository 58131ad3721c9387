"""Find the environment variables that the text of a command or a script may read."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Final

from jobyard.model.references import ANY_KEY, Reference, References, Role

COMMENT: Final = re.compile(r"^[ \t]*+#.*+", re.MULTILINE)
# As in $N, ${#N}, os.environ["N"], $ENV{N}, process.env.N, `printenv N` and [[ -v N ]].
_READ: Final = re.compile(r"""(?:\$|\$\{[#!]|["'{]|\benv[.:]|\bprintenv |-v )([A-Za-z_]\w*+)""")
_ARITHMETIC: Final = re.compile(r"\(\(([^\n]{1,500}?)\)\)")
_QUOTED_CAPITALS: Final = re.compile(r"""["']([A-Z_][A-Z\d_]*+)["']""")
_LOOKS_UP: Final = re.compile(r"environ|[gG]etenv|\bENV\b|\bprocess\.env\b")
# As in os.environ["N"] = ..., $ENV{N} = ..., process.env.N = ... and os.environ.update(...).
_SETS: Final = re.compile(
    r"""\b(?:environ|ENV|process\.env)(?:\[[^]\n]*+]|\{[^}\n]*+}|\.\w++)[ ]*+=(?![=~])"""
    r"|\benviron\.update\b|\bdel os\.environ\[[^]\n]*+]"
)
_STRING: Final = r"""'[^']*+'|"(?:[^"\\]|\\.)*+\""""
_VALUE: Final = rf"""(?:{_STRING}|\$\((?:[^()]|\([^()]*+\))*+\)|[^\s;&|()'"\\])*+"""
# The parts of shell code that tell whether an assignment is sure to hold for all that follows.
_SYNTAX: Final = re.compile(
    rf"""{_STRING}|\\.|(?<!\S)\#[^\n]*+|(?P<joint>(?:&&|\|)\s*+)
    |(?<!<)<<-?[ ]?['"]?(?P<end>\w++).*?(?:^[ \t]*+(?P=end)$|\Z)
    |(?:^|(?<=;[ ]))(?:export[ ]|readonly[ ])?(?P<name>[A-Za-z_]\w*+)={_VALUE}
        (?=[ \t]*+(?:;|$|&&|[ ]?\#)|(?:[ ]\w++={_VALUE}){{1,20}}+$)
    |(?P<open>(?<![\w$./-])(?:if|case|do)(?=\s)|\{{(?=\s)|\()
    |(?P<close>(?:^|;)[ \t]*+(?:fi|esac|done|\}})(?![\w=])|\))""",
    re.MULTILINE | re.VERBOSE | re.DOTALL,
)
_NAME: Final = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# What a login, a terminal, a scheduler or Jobyard sets differs by the day and by the node.
_AMBIENT: Final = re.compile(
    r"_|HOME|USER|USERNAME|LOGNAME|UID|SHELL|SHLVL|(MAN|INFO)?PATH|(OLD)?PWD|HOST(NAME|TYPE)?|MAIL"
    r"|TMP(DIR)?|TEMP|(COLOR)?TERM|DISPLAY|LANG(UAGE)?|COLUMNS|LINES|PS\d|STY|TMUX(_PANE)?|IFS"
    r"|KRB5CCNAME|ENVIRONMENT|LOADEDMODULES|MODULE(PATH|SHOME)|JOB_(ID|NAME)|NSLOTS|\w+_NUM_THREADS"
    r"|\w+_VISIBLE_DEVICES|TERM(CAP|INFO(_DIRS)?)|WINDOW(ID)?|COLORFGBG|LS_?COLORS|WAYLAND_DISPLAY"
    r"|(TERM|ITERM|VTE|KITTY|KONSOLE|WEZTERM|ALACRITTY|GHOSTTY|GNOME_TERMINAL|VSCODE|ZELLIJ)_\w+"
    r"|WT_(SESSION|PROFILE_ID)|XAUTHORITY"
    r"|(LC|XDG|SSH|DBUS|BASH|LMOD|SLURMD?|SBATCH|SRUN|SALLOC|OAR|PBS|LSB|SGE|_CONDOR|JOBYARD)_\w+"
)


def is_users_variable(name: str) -> bool:
    """Whether this is a variable's name, and not one that a login or a scheduler sets."""
    return bool(_NAME.fullmatch(name)) and not _AMBIENT.fullmatch(name)


def names_read(code: str) -> set[str]:
    """List the variables that some code may read before it sets them."""
    code = COMMENT.sub("", code)
    first_read = {name: position for position, name in sorted(_reads(code), reverse=True)}
    for name, position in _sure_assignments(code) if "=" in code else ():
        if first_read.get(name, -1) >= position:
            del first_read[name]
    return set(first_read)


def variable_references(text: str, *, is_shell: bool) -> References:
    """List the variables that a script may read, with `ANY_KEY` if it looks any up.

    A file that does not may still hold a name that it hands to one that does.
    """
    if is_shell:
        names = {ANY_KEY, *names_read(text)}
    elif _LOOKS_UP.search(text := _SETS.sub("", COMMENT.sub("", text))):
        names = {ANY_KEY, *(name for _, name in _reads(text))}
    else:
        names = set(_QUOTED_CAPITALS.findall(text))
    return tuple(Reference(Role.VARIABLE, name) for name in sorted(names))


def _sure_assignments(code: str) -> Iterator[tuple[str, int]]:
    """Give the name and the end of each that is no prefix, and is in no branch, block or quotes."""
    blocks: list[str] = []
    joined_at = -1
    for match in _SYNTAX.finditer(code):
        if match["open"]:
            blocks.append(match["open"])
        elif match["close"]:
            if blocks and (match["close"] == ")") == (blocks[-1] == "("):  # not a pattern of `case`
                blocks.pop()
        elif match["joint"]:
            joined_at = match.end()
        elif match["name"] and not blocks and match.start() != joined_at:
            yield match["name"], match.end()


def _reads(code: str) -> Iterator[tuple[int, str]]:
    yield from ((match.start(), match[1]) for match in _READ.finditer(code))
    for match in _ARITHMETIC.finditer(code):
        yield from ((match.start(), name) for name in _NAME.findall(match[1]))
