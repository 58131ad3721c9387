"""What a process runs, and which files go with it."""

from __future__ import annotations

import os
import re
import shlex
from typing import Final

from msgspec import Struct

from jobyard.formats.htcondor import words
from jobyard.formats.htcondor.commands import Commands, truth
from jobyard.formats.htcondor.reading import Missing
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
_TRANSFERS: Final = (
    *("transfer_input_files", "transfer_output_files", "transfer_output_remaps"),
    *("when_to_transfer_output", "output_directory", "output_destination"),
)


class Program(Struct, frozen=True, omit_defaults=True):
    """Paths are from the project's folder, except those in the sandbox."""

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

    def __str__(self) -> str:
        return shlex.join([self.executable, *self.arguments])

    def needs(self) -> list[str]:
        sources = [path for path, _ in self.inputs if not URL.match(path)]
        return list(filter(None, [self.executable * self.is_own, self.input, *sources]))


def read_program(commands: Commands, folder: str) -> Program:
    universe = commands.choice("universe", _UNIVERSES)
    initialdir = normal_path(os.path.join(folder, commands.text("initialdir", ".")))

    def located(path: str) -> str:
        return path if URL.match(path) else normal_path(os.path.join(initialdir, path))

    def stream(name: str) -> str:
        path = commands.read(name, located, "")
        return "" if path == os.devnull else path

    executable = commands.text("executable")
    arguments = commands.parsed("arguments", words.arguments)
    inputs = commands.parsed("transfer_input_files", _sources)
    is_own = commands.switch("transfer_executable", True) and not executable.startswith(_INSTALLED)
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
    elsewhere = commands.read("output_destination", _not_url, ".")
    destination = located(commands.read("output_directory", _not_url, elsewhere))
    renamed = commands.parsed("transfer_output_remaps", _remaps)
    remaps = {name.rstrip("/"): _renamed(located(new), name, new) for name, new in renamed.items()}
    keeps_paths = commands.switch("preserve_relative_paths")
    outputs = None
    if commands.find("transfer_output_files"):
        outputs = []
        for path in commands.parsed("transfer_output_files", words.files):
            name = _arrival(path, keeps_paths)
            home = normal_path(os.path.join(destination, name))
            outputs.append((path, remaps.get(name) or remaps.get(path.rstrip("/")) or home))
    when = commands.choice("when_to_transfer_output", ("on_exit", "on_exit_or_evict", "on_success"))
    return Program(
        executable,
        arguments,
        universe,
        is_own,
        initialdir,
        stream("input"),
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
    )


def check_files(program: Program, *, allow_crlf: bool) -> None:
    """What condor_submit checks."""
    if not os.path.isdir(program.initialdir):
        raise Missing(f"initialdir: there is no folder '{program.initialdir}'", "Make it.")
    if not program.is_own:
        return
    if not os.path.isfile(program.executable):
        raise Missing(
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
    """The name that a transferred file gets. With a final slash, a folder is poured out."""
    if URL.match(path):
        return os.path.basename(path.partition("?")[0].rstrip("/"))
    if keeps_paths and not path.startswith("/") and ".." not in path.split("/"):
        return os.path.normpath(path)
    name = os.path.basename(path)
    return "." if name in ("", "..") else name


def _renamed(path: str, old: str, new: str) -> str:
    return os.path.join(path, os.path.basename(old.rstrip("/"))) if new.endswith("/") else path


def _sources(text: str) -> list[str]:
    paths = [path.removeprefix("file://") for path in words.files(text)]
    for path in paths:
        if (url := URL.match(path)) and url[1].lower() not in FETCHERS:
            raise JobyardError(f"Jobyard cannot fetch {path}", "Have the job fetch it.")
    return paths


def _remaps(text: str) -> dict[str, str]:
    return {name: _not_url(new) for name, new in words.remaps(text).items()}


def _not_url(text: str) -> str:
    if URL.match(path := text.removeprefix("file://")):
        raise JobyardError(
            f"Jobyard cannot upload to {text}", "Give a path, or have the job do it."
        )
    return path


def _getenv(text: str) -> bool | list[str]:
    if text.lower() in ("true", "false", "yes", "no", "t", "f", "1", "0"):
        return truth(text)
    return text.replace(",", " ").replace(";", " ").split()
