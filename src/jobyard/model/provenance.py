"""What is recorded only so that a result can be explained later."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Final

from msgspec import Struct

HIDDEN: Final = "(hidden)"
ALL_PARAMS: Final = "params"  # a Snakefile's, in one text that lacks their names
VARIABLES: Final = ("$", "env ")  # start the names under which a fingerprint has those
_SECRET: Final = (
    r"(?i)(?:pass(?:word|wd|phrase)|secret|token|credential"
    r"|(?:api|access|private|secret)[_-]?key|authorization|(?:db|smtp|ftp|user)[_.-]?(?:pass|pwd))s?"
)
_URL_PASSWORD: Final = r'(://[^\s/:@"]*+:)[^\s/@"]++(?=@)'
_URL_TOKEN: Final = (
    r"(?i)([?&](?:[\w-]{0,40}(?:token|password|secret|signature|api[_-]?key)|key|sig)=)"
    r"""[^\s&"'\\]++"""
)


def is_secret(name: str, value: object) -> bool:
    """Whether a setting's name says that it is a secret. A count, as in `max_tokens`, is none."""
    if not (match := re.search(_SECRET + r"\W*$", name)) or isinstance(value, bool | None):
        return False
    return not isinstance(value, int | float) or not match[0].lower().startswith("token")


def without_passwords(text: str) -> str:
    """Hide the password in each URL, and the tokens in its query."""
    for secret in (_URL_PASSWORD, _URL_TOKEN) if "://" in text else ():
        text = re.sub(secret, rf"\1{HIDDEN}", text)
    return text


def without_secret(name: str, described: str) -> str:
    """Hide a fingerprint's value if it is a secret, or is a table that has one."""
    is_named = is_secret(name.removesuffix(" of the function"), 0 if described.isdecimal() else "")
    has_one = re.search(_SECRET + r"""['"]: *['"]""", described)
    return HIDDEN if has_one or is_named else without_passwords(described)


def without_secret_words(words: Iterable[str]) -> Iterator[str]:
    """Hide the secrets in a command line, as in `api_key=VALUE` and `--api-key VALUE`."""
    flag = ""
    for word in words:
        shown = without_secret("" if word.startswith("--") else flag, word)
        # A word may be a command itself, so all that follows a secret's name goes.
        for match in re.finditer(r"(?<![\w.-])(?:([\w.-]+)\s*=|(--[\w.-]+)\s)", word):
            value = word[match.end() :]
            parts = (match[1] or match[2]).split(".")
            if shown != HIDDEN and any(without_secret(part, value) == HIDDEN for part in parts):
                shown = without_passwords(word[: match.end()]) + HIDDEN
                break
        yield shown
        flag = word if re.fullmatch(r"--?[\w.-]+", word) else ""


def without_secret_change(reason: str) -> str:
    """Drop a parameter's old and new values from a reason, if either may be a secret."""
    if " changed " not in reason:
        return reason
    reason = reason.partition(": Union of exclusive params")[0]  # Snakemake lists them unnamed
    if match := re.search(r"(?s)parameter (.+?) changed( from (.*?) to (.*))", reason):
        name, values = match[1], match.group(3, 4)
        is_hidden = any(without_secret(name, value) != value for value in values)
        if is_hidden or name == ALL_PARAMS or name.startswith(VARIABLES):
            return reason[: match.start(2)]
    return reason


class WorkflowVersion(Struct, omit_defaults=True):
    """The workflow as a run read it. Each digest is a key of the store's `texts`."""

    version: str  # Jobyard's
    files: dict[str, str] = {}  # path to digest, with the main file first
    config: str = ""  # the digest of a JSON object, whose keys are dotted names


class Origin(Struct, omit_defaults=True):
    """The attempt that first made the outputs which a job took from a cache."""

    project: str = ""
    user: str = ""
    job: str = ""
    command: str = ""
    node: str | None = None
    started: float | None = None
    seconds: float | None = None
    software: dict[str, str] = {}  # see `Rule.software_names`
