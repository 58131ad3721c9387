"""The command of one process, in the words that starter.sh defines."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from shlex import join, quote
from typing import Final

from jobyard.formats.htcondor.commands import SANDBOX
from jobyard.formats.htcondor.program import FETCHERS, URL, Program
from jobyard.model.cargo import Cargo, arrival
from jobyard.model.files import STATE_FOLDER
from jobyard.model.job import Setting

LIBRARY: Final = Path(__file__).with_suffix(".sh").read_bytes()
# Its exit codes, which are 200 more than HTCondor's codes for these holds.
NO_OUTPUT: Final = 212
NO_INPUT: Final = 213


class Starter:
    def __init__(self, program: Program, setting: Setting, library: str, ad: list[str]) -> None:
        self._program = program
        self._folder = setting.cargo
        self._needs: dict[str, None] = {}
        self._places: dict[str, int] = {}
        codes = [
            "" if code is None else str(code) for code in (program.success, program.checkpoint)
        ]
        summary = " ".join(str(program)[:500].splitlines())
        lines = [f"# {summary}", f". {library}", join(["begin", setting.scratch, *codes, *ad])]
        if program.sandboxed or setting.cargo:
            lines += *self._fetching(), self._running(), *self._returning()
        else:
            lines.append(join(["enter", program.initialdir]))
            lines += [join(["use_program", program.executable])] * program.is_own
            lines.append(self._running())
        self.command = "\n".join([*lines, "finish"])
        self.cargo = Cargo(setting.cargo, tuple(self._needs), tuple(self._places))

    def _fetching(self) -> Iterator[str]:
        program = self._program
        for path, name in program.inputs:
            if url := URL.match(path):
                fetcher = FETCHERS[url[1].lower()]
                yield "fetch " + fetcher.format(url=quote(path), name=quote(f"./{name}"))
            elif path == ".":  # but for the state folder, which holds the sandbox
                children = sorted(set(os.listdir()) - {STATE_FOLDER})
                yield from (join(["take", self._source(child), "."]) for child in children)
            else:
                source = self._source(path) + "/." * (name == ".")
                yield join(["take", source, f"./{os.path.dirname(name)}"])
        if program.input:
            yield join(["take", self._source(program.input), "."])
        if program.is_own:
            yield join(["take_program", self._source(program.executable)])
        if program.outputs is None:
            yield "note_inputs"

    def _running(self) -> str:
        program = self._program
        streams = [program.input and self._source(program.input)]
        streams += (path and self._place(path) for path in (program.output, program.error))
        words = [join(["run", str(program.getenv is True).lower(), *streams])]
        if isinstance(program.getenv, list):
            words += (f'${{{name}+"{name}=${name}"}}' for name in _matching(program.getenv))
        words += (_word(f"{name}={value}") for name, value in program.environment.items())
        if self._folder or "=" in program.executable + os.getcwd():
            words.append("""sh -c 'exec "$@"' sh""")  # env would take a path with = for a variable
        is_input = any(name == program.executable for _, name in program.inputs)
        words.append(
            '"$program"' if program.is_own else "./" * is_input + quote(program.executable)
        )
        return " ".join([*words, *map(_word, program.arguments)])

    def _returning(self) -> Iterator[str]:
        program = self._program
        proviso = '[ "$status" != "$success" ] || ' * program.only_on_success
        for name, path in program.outputs or ():
            yield proviso + join(["give", name, self._place(path)])
        if program.outputs is None:
            pairs = (
                word for old, new in program.remaps.items() for word in (old, self._place(new))
            )
            yield proviso + join(["give_new", self._place(program.destination), *pairs])

    def _source(self, path: str) -> str:
        self._needs[path] = None
        return arrival(self._folder, path) if self._folder else path

    def _place(self, path: str) -> str:
        number = self._places.setdefault(path, len(self._places))
        return f"{self._folder}/{number}" if self._folder else path


def _word(text: str) -> str:
    return '"$work/sandbox"'.join(map(quote, text.split(SANDBOX)))


def _matching(patterns: list[str]) -> list[str]:
    wanted = [pattern.upper() for pattern in patterns if not pattern.startswith("!")] or ["*"]
    barred = [pattern[1:].upper() for pattern in patterns if pattern.startswith("!")]
    return [
        name
        for name in sorted(os.environ)
        if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)
        and any(fnmatch(name.upper(), pattern) for pattern in wanted)
        and not any(fnmatch(name.upper(), pattern) for pattern in barred)
    ]
