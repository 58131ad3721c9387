"""What the back ends that drive a system through its commands have in common."""

from __future__ import annotations

import os
import re
import shlex
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from jobyard.backends.base import Backend, OptionsT, Submission, Unavailable
from jobyard.backends.transport import NoAnswer, Reply
from jobyard.model.errors import JobyardError
from jobyard.model.files import folders_above

T = TypeVar("T")

_MISSING = "missing:"  # marks our lines among those that a login script prints
_LIST_MISSING = f'for name do command -v "$name" >/dev/null || echo "{_MISSING}$name"; done'


class CommandBackend(Backend[OptionsT]):
    commands: tuple[str, ...] = ()  # those without which the site cannot work

    def check(self) -> None:
        if missing := self.missing_commands(self.commands):
            raise JobyardError(
                f"cannot find {', '.join(missing)}",
                "Put the scheduler's commands on PATH, or set `host` to a machine that has them.",
            )

    def missing_commands(self, names: Iterable[str]) -> list[str]:
        lines = self.output(["sh", "-c", _LIST_MISSING, "sh", *names]).splitlines()
        return [line.removeprefix(_MISSING) for line in lines if line.startswith(_MISSING)]

    def run(self, argv: Sequence[str], *, stdin: str = "", timeout: float = 180) -> Reply:
        """Run a command, and return its reply whatever its status. Raises `Unavailable` if none."""
        try:
            return self.transport.run(argv, stdin=stdin, timeout=timeout)
        except NoAnswer as error:
            raise Unavailable(str(error)) from None

    def output(self, argv: Sequence[str], *, stdin: str = "", timeout: float = 180) -> str:
        """Run a command, and return what it prints. Raises `Unavailable` unless it succeeds."""
        reply = self.run(argv, stdin=stdin, timeout=timeout)
        if reply.status != 0:
            raise Unavailable(f"{argv[0]} failed: {complaint(reply)}")
        return reply.stdout

    def read(self, path: str) -> str:
        """A small file's text, or nothing if there is no such file."""
        return self.output(["sh", "-c", '[ ! -e "$1" ] || cat "$1"', "sh", path])

    def write(self, path: str, text: str, *, executable: bool = False) -> None:
        try:
            self.transport.write(path, text, executable=executable)
        except NoAnswer as error:
            raise Unavailable(str(error)) from None

    def write_script(self, submission: Submission[OptionsT], index: str = "0") -> str:
        """Put the `job_script` in the spool, and return its path."""
        path = script_path(submission)
        self.write(path, job_script(submission, index), executable=True)
        return path


def bash(command: str) -> list[str]:
    """Wrap a command in bash with pipefail, or a failed `qstat awk` would show an empty queue."""
    return ["bash", "--norc", "-o", "pipefail", "-c", command]


def script_path(submission: Submission[Any]) -> str:
    return f"{submission.spool}/{submission.token}.sh"


def ssh_command(host: str, config: str | None, argv: Sequence[str], *, terminal: bool) -> list[str]:
    """The command that runs `argv` on a host, for a person."""
    own = ["-F", os.path.expanduser(config)] if config else []
    return ["ssh", *own, "-t" if terminal else "-T", "--", host, shlex.join(argv)]


def job_script(submission: Submission[Any], index: str = "0") -> str:
    """The whole script for a node that shares our files. `index` is a shell word, such as `$1`.

    It sets its own folder and output, because schedulers give meanings to characters in such
    paths, and some fall back silently to another folder. First it opens the folders on the way, as
    the node may remember one as missing.
    """
    directives = "#SBATCH hetjob\n".join(
        "".join(f"{line}\n" for line in lines) for lines in submission.directives
    )
    folders = shlex.join(sorted(folders_above(submission.spool)))
    return (
        f"#!/bin/sh\n{directives}"
        f'for jobyard_path in {folders}; do true <"$jobyard_path"; done 2>/dev/null\n'
        f"JOBYARD_INDEX={index}\n"
        "export JOBYARD_INDEX\n"
        f'exec >>{shlex.quote(submission.spool)}/"$JOBYARD_INDEX".out 2>&1\n'
        f"cd {shlex.quote(submission.folder)} || exit 1\n"
        f"{submission.script}\n"
    )


def safe_name(text: str, longest: int = 40) -> str:
    """Make a name that every scheduler takes: a letter, then letters, digits, `_` and `-`."""
    unaccented = "".join(
        char for char in unicodedata.normalize("NFKD", text) if not unicodedata.combining(char)
    )
    name = "-".join(re.findall(r"\w+", unaccented, re.ASCII))
    return (name if name[:1].isalpha() else f"job-{name}")[:longest].rstrip("-")


def job_name(submission: Submission[Any]) -> str:
    """A name that people can read and `token_in` can undo, such as `count-book-isles.k3x9`."""
    return f"{safe_name(submission.name)}.{submission.token}"


def token_in(name: str) -> str:
    return name.rpartition(".")[2]


def complaint(reply: Reply) -> str:
    """A failed command's own words, on one line."""
    lines = (reply.stderr.strip() or reply.stdout).splitlines()
    text = "; ".join(dict.fromkeys(filter(None, map(str.strip, lines))))
    return text or f"exit code {reply.status}"


def chunks(items: Iterable[T], size: int = 1000) -> Iterator[list[T]]:
    """Split items into lists that fit a command line: Linux limits an argument to 128 KiB."""
    whole = list(items)
    return (whole[start : start + size] for start in range(0, len(whole), size))
