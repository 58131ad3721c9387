"""What a process runs, and which files go with it."""

from __future__ import annotations

import os
import re
import shlex
import signal
from functools import partial
from typing import Final

from msgspec import Struct

from jobyard.formats.htcondor import words
from jobyard.formats.htcondor.commands import Commands, truth
from jobyard.formats.htcondor.reading import MissingFile
from jobyard.model.errors import JobyardError
from jobyard.model.files import normal_path

URL: Final = re.compile(r"([a-z][a-z0-9+.-]*)://", re.I)
FETCHERS: Final = {
    **dict.fromkeys(("http", "https", "ftp"), "curl -fsSL {url} -o {name}"),
    **dict.fromkeys(("osdf", "pelican", "stash"), "pelican object get {url} {name}"),
}
ON_SUBMIT_HOST: Final = ("local", "scheduler")
_UNIVERSES: Final = ("vanilla", "container", "docker", "java", "standard", *ON_SUBMIT_HOST)
_INSTALLED: Final = ("/bin/", "/sbin/", "/usr/")  # every node has its own
# The fields of a `Program` that do not decide its result.
HANDLING: Final = ("checkpoint_files", "saves_on_eviction", "kill_signal", "streamed")
_TRANSFERS: Final = (
    *("transfer_input_files", "transfer_output_files", "transfer_output_remaps"),
    *("when_to_transfer_output", "output_directory", "output_destination"),
)


class Program(Struct, frozen=True, omit_defaults=True):
    """A process's command, streams, environment and transfers.

    Paths are relative to the project's folder, except those in the sandbox.
    """

    executable: str
    arguments: list[str] = []
    universe: str = ""
    is_own: bool = True  # the executable is the user's file, and not one that the node has
    initialdir: str = "."
    input: str = ""
    output: str = ""
    error: str = ""
    environment: dict[str, str] = {}
    getenv: bool | list[str] = False
    sandboxed: bool = False
    inputs: list[tuple[str, str]] = []  # each path or URL, and its name in the sandbox
    outputs: list[tuple[str, str]] | None = None  # the reverse; None for every new file
    remaps: dict[str, str] = {}
    destination: str = "."  # of new files
    success: int = 0
    only_on_success: bool = False
    checkpoint: int | None = None  # the exit code that asks to be started again
    # The rest are those in HANDLING, which do not decide the result.
    checkpoint_files: list[str] | None = None  # None for the outputs
    saves_on_eviction: bool = False
    kill_signal: str = ""  # its name without SIG, unless it is TERM
    streamed: list[str] = []  # `output` and `error`, if they are to be seen while it runs

    def __str__(self) -> str:
        return shlex.join([self.executable, *self.arguments])

    def needs(self) -> list[str]:
        """The local files that it reads."""
        sources = [path for path, _ in self.inputs if not URL.match(path)]
        return list(filter(None, [self.executable * self.is_own, self.input, *sources]))

    def written(self) -> list[str]:
        """The files and folders that it may write to."""
        returned = (path for _, path in self.outputs or ())
        places = self.output, self.error, self.destination, *self.remaps.values(), *returned
        return [path for path in places if path and not URL.match(path)]

    @property
    def saves(self) -> bool:
        """Whether it can go on from a checkpoint after an eviction."""
        return self.saves_on_eviction or self.checkpoint is not None


def read_program(commands: Commands, folder: str) -> Program:
    universe = commands.choice("universe", _UNIVERSES)
    initialdir = normal_path(os.path.join(folder, commands.text("initialdir", ".")))

    def located(path: str) -> str:
        return path if URL.match(path) else normal_path(os.path.join(initialdir, path))

    def target(name: str, text: str) -> str:
        if URL.match(path := _without_file_scheme(commands, text)):
            problem = f"only HTCondor can upload to {text}"
            commands.require_htcondor(name, problem, "Give a path")
        return located(path)

    def stream(name: str) -> str:
        path = commands.read(name, partial(target, name), "")
        return "" if path == os.devnull else path

    executable = commands.text("executable")
    arguments = commands.parsed("arguments", words.arguments)
    inputs = commands.parsed("transfer_input_files", partial(_sources, commands))
    is_own = commands.switch("transfer_executable", True) and not executable.startswith(_INSTALLED)
    if commands.image_command and os.path.isabs(executable) and not os.path.exists(executable):
        is_own = False  # it is in the image
    if not executable and (shell := commands.text("shell")):
        executable, arguments, is_own = "/bin/sh", ["-c", shell], False
    elif not executable:
        raise JobyardError("no executable is given", "Add `executable = PROGRAM` before `queue`.")
    elif is_own or os.path.exists(os.path.join(folder, executable)):
        executable = normal_path(os.path.join(folder, executable))
        executable = executable if is_own else os.path.abspath(executable)
    mode = commands.choice("should_transfer_files", ("yes", "no", "if_needed", "true", "false"))
    # Left to itself HTCondor may do either. A file that names transfers was written for them.
    names_transfers = any(map(commands.find, _TRANSFERS))
    sandboxed = mode in ("yes", "true") or (names_transfers and mode in ("", "if_needed"))
    sandboxed &= universe not in ON_SUBMIT_HOST
    if universe == "java":
        jars = commands.parsed("jar_files", words.files)
        code = [os.path.abspath(executable), *(os.path.abspath(located(jar)) for jar in jars)]
        inputs, sandboxed, is_own, executable = [*inputs, *code], True, False, "java"
        archives = [os.path.basename(path) for path in code if path.endswith(".jar")]
        arguments = ["-cp", ":".join([".", *archives]), *arguments]
    destination = initialdir
    for name in "output_destination", "output_directory":
        destination = commands.read(name, partial(target, name), destination)
    renamed = commands.parsed("transfer_output_remaps", words.remaps)
    remaps = {
        name.rstrip("/"): _renamed(target("transfer_output_remaps", new), name, new)
        for name, new in renamed.items()
    }
    keeps_paths = commands.switch("preserve_relative_paths")
    outputs = None
    if commands.find("transfer_output_files"):
        outputs = []
        for path in commands.parsed("transfer_output_files", words.files):
            name = _arrival(path, keeps_paths)
            home = _within(destination, name)
            outputs.append((path, remaps.get(name) or remaps.get(path.rstrip("/")) or home))
    elif URL.match(destination):
        problem = "Jobyard must know which files go to a URL"
        commands.refuse("output_destination", problem, "Name them in transfer_output_files.")
    if URL.match(stdin := commands.read("input", located, "")):
        remedy = "Put it in transfer_input_files, and have the job read that file."
        commands.refuse("input", "the standard input cannot be a URL", remedy)
    when = commands.choice("when_to_transfer_output", ("on_exit", "on_exit_or_evict", "on_success"))
    program = Program(
        executable,
        arguments,
        universe,
        is_own,
        initialdir,
        "" if stdin == os.devnull else stdin,
        stream("output"),
        stream("error"),
        commands.parsed("environment", words.environment),
        commands.read("getenv", _getenv, False),
        sandboxed,
        [(located(path), _arrival(path, keeps_paths)) for path in inputs],
        outputs,
        remaps,
        destination,
        commands.number("success_exit_code") or 0,
        when == "on_success",
        commands.number("checkpoint_exit_code"),
        commands.read("transfer_checkpoint_files", words.files, None),
        when == "on_exit_or_evict",
        commands.read("kill_sig", _signal_name, "").removeprefix("TERM"),
        [name for name in ("output", "error") if commands.switch(f"stream_{name}")],
    )
    if program.kill_signal and program.saves:
        problem = f"only HTCondor can warn of an eviction with SIG{program.kill_signal}"
        commands.require_htcondor("kill_sig", problem, "Have the job save on SIGTERM")
    places = program.output, program.error, destination, *remaps.values()
    if program.saves_on_eviction and any(map(URL.match, places)):
        # HTCondor would look for the uploads at each eviction, before they have been handed to it.
        problem = "Jobyard cannot have ON_EXIT_OR_EVICT and also upload to a URL"
        commands.refuse("when_to_transfer_output", problem, "Use checkpoint_exit_code.")
    return program


def check_files(program: Program, *, allow_crlf: bool) -> None:
    """Check the folder and the executable, as condor_submit does."""
    if not os.path.isdir(program.initialdir):
        raise MissingFile(f"initialdir: there is no folder '{program.initialdir}'", "Make it.")
    if not program.is_own:
        return
    if not os.path.isfile(program.executable):
        raise MissingFile(
            f"executable: there is no file '{program.executable}'",
            "Give its path from the current folder: PATH and initialdir are not searched.",
        )
    try:
        with open(program.executable, "rb") as file:
            first = file.readline(500)
    except OSError:
        return  # it may still be executable
    if first.startswith(b"#!") and first.endswith(b"\r\n") and not allow_crlf:
        raise JobyardError(
            f"executable: '{program.executable}' has Windows line ends, so it cannot start",
            "Convert it with dos2unix.",
        )


def _arrival(path: str, keeps_paths: bool) -> str:
    """The name that a transferred file gets. A folder with a final slash gives its contents."""
    if URL.match(path):
        return os.path.basename(path.partition("?")[0].rstrip("/"))
    if keeps_paths and not path.startswith("/") and ".." not in path.split("/"):
        return os.path.normpath(path)
    name = os.path.basename(path)
    return "." if name in ("", "..") else name


def _renamed(path: str, old: str, new: str) -> str:
    return os.path.join(path, os.path.basename(old.rstrip("/"))) if new.endswith("/") else path


def _within(folder: str, name: str) -> str:
    path = os.path.join(folder, name)
    return path if URL.match(path) else normal_path(path)


def _without_file_scheme(commands: Commands, text: str) -> str:
    """Turn a file URL into a path here, except for HTCondor, where it is one on the node."""
    commands.differs_on_htcondor |= text.startswith("file://")
    return text if commands.for_htcondor else text.removeprefix("file://")


def _sources(commands: Commands, text: str) -> list[str]:
    paths = [_without_file_scheme(commands, path) for path in words.files(text)]
    for path in paths:
        if not (url := URL.match(path)):
            continue
        if re.search(r"[?&]pack=", path):
            problem = f"Jobyard cannot tell which files {path} unpacks"
            commands.refuse("transfer_input_files", problem, "Have the job unpack it.")
        elif url[1].lower() not in FETCHERS or (path.endswith("recursive") and "?" in path):
            problem = f"only HTCondor can fetch {path}"
            commands.require_htcondor("transfer_input_files", problem, "Have the job fetch it")
    return paths


def _signal_name(text: str) -> str:
    names = {one.name[3:]: one for one in signal.Signals}
    word = text.upper().removeprefix("SIG")
    for name, number in names.items():
        if word in (name, str(number.value)):
            return name
    raise JobyardError(f"{text[:200]!r} is not a signal", "Write it like SIGTERM.")


def _getenv(text: str) -> bool | list[str]:
    if text.lower() in ("true", "false", "yes", "no", "t", "f", "1", "0"):
        return truth(text)
    return text.replace(",", " ").replace(";", " ").split()
