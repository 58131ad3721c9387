"""Write the shell command of one process, from the functions that starter.sh defines."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from shlex import join, quote
from typing import Final

from jobyard.formats.htcondor.commands import MATCHED, SANDBOX
from jobyard.formats.htcondor.getenv import inherited_names
from jobyard.formats.htcondor.program import FETCHERS, URL, Program
from jobyard.model.delegation import MATCH_ATTRIBUTE, UPLOAD, WORK_FOLDER, Delegation
from jobyard.model.extra_files import ExtraFiles, arrival
from jobyard.model.files import STATE_FOLDER
from jobyard.model.job import Setting

LIBRARY: Final = Path(__file__).with_suffix(".sh").read_bytes()
# Its exit codes, which are 200 more than HTCondor's codes for these holds.
NO_OUTPUT: Final = 212
NO_INPUT: Final = 213
_SCRATCH: Final = "///"  # starts a path in HTCondor's scratch folder
_LATE_VALUE: Final = re.compile(f"({SANDBOX}|{MATCHED.format('[0-9]+')})")


def delegation_of(program: Program, matches: Sequence[str]) -> Delegation:
    """What an HTCondor site does for the program."""
    remapped = program.remaps.values() if program.outputs is None else ()
    places = program.output, program.error, *(path for _, path in program.outputs or ()), *remapped
    streams = {getattr(program, name): name for name in reversed(program.streamed)}
    return Delegation(
        tuple(path for path, _ in program.inputs if URL.match(path)),
        tuple(dict.fromkeys(filter(URL.match, places))),
        tuple(matches),
        {name: path for path, name in streams.items() if path and not URL.match(path)},
        program.checkpoint is not None,
        program.saves_on_eviction,
        program.kill_signal,
    )


class Starter:
    """Builds the `command` of one attempt, and the `extra_files` that it needs and returns."""

    def __init__(
        self,
        program: Program,
        setting: Setting,
        library: str,
        ad: Mapping[str, object],
        delegation: Delegation | None = None,
        *,
        in_container: bool = False,
        enter: str = "",
    ) -> None:
        """`delegation` is given, if only as an empty one, when the job is one of HTCondor's.

        With `enter`, the command opens a shell in place of the program, and returns no file.
        """
        self._program = program
        self._folder = setting.extras_folder
        self._delegation = delegation or Delegation()
        self._inherits = program.getenv is True or in_container  # an image's variables count
        self._needs: dict[str, None] = {}
        self._places: dict[str, int] = {}
        codes = [
            "" if code is None else str(code) for code in (program.success, program.checkpoint)
        ]
        summary = " ".join(str(program)[:500].splitlines())
        work = setting.scratch if self._delegation == Delegation() else _SCRATCH + WORK_FOLDER
        attributes = (f"{name} = {value}" for name, value in ad.items())
        lines = [f"# {summary}", f". {library}", join(["begin", work, *codes, *attributes])]
        if delegation:
            lines += self._delegating()
        sandboxed = program.sandboxed or bool(self._folder)
        if program.saves and not enter:
            lines += self._saving(setting.checkpoint or work, sandboxed)
        if sandboxed:
            lines += self._fetching()
        else:
            lines.append(join(["enter", program.initialdir]))
            lines += [join(["use_program", program.executable])] * program.is_own
        lines.append(self._entering(enter) if enter else self._running())
        if sandboxed and not enter:
            lines += self._returning()
        self.command = "\n".join([*lines, "finish"])
        self.extra_files = ExtraFiles(
            setting.extras_folder, tuple(self._needs), tuple(self._places)
        )

    def _delegating(self) -> Iterator[str]:
        yield "add_pool_ad"
        for number in range(len(self._delegation.matches)):
            yield f"read_match {MATCH_ATTRIBUTE.format(number)}"
        for name, path in self._delegation.streams.items() if self._folder else ():
            yield f'[ ! -e "$work/{name}" ] || ' + join(["stream", name, self._place(path)])

    def _saving(self, folder: str, sandboxed: bool) -> Iterator[str]:
        program, names = self._program, self._program.checkpoint_files
        if names is None and program.outputs is not None:
            names = [name for name, _ in program.outputs]
        paths = map(os.path.normpath, names or ())
        keeping = join(["keep", *(one for one in paths if not one.startswith(("/", "../")))])
        if not sandboxed:  # its files outlast it where they are
            keeping = "true"
        elif names is None:
            keeping = "keep_new"
        yield f"keep_state() {{ {keeping}; }}"
        yield join(["use_checkpoints", folder, str(program.saves_on_eviction).lower()])

    def _fetching(self) -> Iterator[str]:
        program = self._program
        for path, name in program.inputs:
            if path in self._delegation.downloads:
                yield join(["take_download", _SCRATCH + name])
            elif url := URL.match(path):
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
        return " ".join([*self._start(streams), *self._invocation()])

    def _entering(self, enter: str) -> str:
        """As `_running`, with the terminal's streams. The standard input is for the program."""
        words = ["again=; exec 9<&0;", *self._start(["", "", ""]), 'JOBYARD_JOB="$JOBYARD_JOB"']
        words += 'TERM="${TERM:-dumb}"', """sh -c 'exec "$@" <&9' sh""", enter
        if path := self._program.input:
            words += """sh -c 'exec "$@" <"$0"'""", quote(os.path.abspath(path))
        return " ".join([*words, *self._invocation()])

    def _start(self, streams: Sequence[str]) -> list[str]:
        program = self._program
        words = [join(["run", str(self._inherits).lower(), *streams])]
        if isinstance(program.getenv, list):
            words += (f'${{{name}+"{name}=${name}"}}' for name in inherited_names(program.getenv))
        words += (_word(f"{name}={value}") for name, value in program.environment.items())
        return words

    def _invocation(self) -> list[str]:
        program, words = self._program, []
        if self._folder or "=" in program.executable + os.getcwd():
            words.append("""sh -c 'exec "$@"' sh""")  # env would take a path with = for a variable
        is_input = any(name == program.executable for _, name in program.inputs)
        words.append(
            '"$program"' if program.is_own else "./" * is_input + quote(program.executable)
        )
        return [*words, *map(_word, program.arguments)]

    def _returning(self) -> Iterator[str]:
        program = self._program
        condition = '[ "$status" != "$success" ] || ' * program.only_on_success
        for name, path in program.outputs or ():
            yield condition + join(["give", name, self._place(path)])
        if program.outputs is None:
            pairs = (
                word for old, new in program.remaps.items() for word in (old, self._place(new))
            )
            yield condition + join(["give_new", self._place(program.destination), *pairs])

    def _source(self, path: str) -> str:
        self._needs[path] = None
        return arrival(self._folder, path) if self._folder else path

    def _place(self, path: str) -> str:
        if path in (uploads := self._delegation.uploads):
            return _SCRATCH + UPLOAD.format(uploads.index(path))
        number = self._places.setdefault(path, len(self._places))
        return f"{self._folder}/{number}" if self._folder else path


def _word(text: str) -> str:
    """One word for the shell, with the values that are known only on the node."""
    pieces = _LATE_VALUE.split(text)
    pieces[::2] = map(quote, pieces[::2])
    variables = ("$work/sandbox" if one == SANDBOX else f"${one[1:-1]}" for one in pieces[1::2])
    pieces[1::2] = (f'"{variable}"' for variable in variables)
    return "".join(pieces)
