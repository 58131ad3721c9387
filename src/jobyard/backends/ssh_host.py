"""One host of an SSH pool. The other half is `ssh_host.sh`, which runs there."""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Iterable, Sequence
from importlib.resources import files

from msgspec import Struct

from jobyard.backends.ssh_transport import SshTransport
from jobyard.backends.transport import NoAnswer
from jobyard.model.resources import Resources
from jobyard.model.tables import Size

_AGENT = files(__package__).joinpath("ssh_host.sh").read_text()
_AGENT_NAME = f"agent-{hashlib.sha256(_AGENT.encode()).hexdigest()[:8]}.sh"
_PREPARE = """
umask 077 && mkdir -p -- "$1" && CDPATH= cd -- "$1" && pwd && getconf _NPROCESSORS_ONLN &&
    awk '/^MemTotal:/ { print $2 }' /proc/meminfo && command -v setsid
"""
_REST = 30  # seconds for which a host that refused a login is left alone


class HostOptions(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    cores: int | None = None
    memory: Size | None = None
    gpus: int = 0


class Booking(Struct, frozen=True):
    cores: int
    memory: int
    gpus: tuple[str, ...]  # device numbers


class HostState(Struct):
    """A host's jobs, by token."""

    running: dict[str, Booking] = {}  # those of every controller
    ended: dict[str, tuple[str, str]] = {}  # status and cause, of those that were asked about
    sandboxes: set[str] = set()


class _Facts(Struct, frozen=True):
    root: str
    cores: int
    memory: int


class Host:
    """Starts, lists and cancels jobs on one host. Whatever fails, its methods raise `NoAnswer`."""

    def __init__(self, name: str, config_file: str | None, work_folder: str) -> None:
        self.name = name
        self.transport = SshTransport(name, config_file)
        # Hosts may share a home folder.
        self._work_folder = f"{work_folder.removeprefix('~/')}/{name}"
        self._known: _Facts | None = None
        self._failure, self._resting_until = "", 0.0

    def size(self, options: HostOptions) -> Resources:
        cores = self._facts().cores if options.cores is None else options.cores
        memory = self._facts().memory if options.memory is None else options.memory
        return Resources(cores, int(memory), options.gpus)

    def folder(self, token: str) -> str:
        return f"{self._facts().root}/{token}"

    def sees(self, path: str) -> bool:
        self._facts()
        # Listing the folder refreshes a network file system's cache.
        look = 'ls -- "${1%/*}" >/dev/null 2>&1; [ ! -e "$1" ] || echo yes'
        return bool(self._output(["sh", "-c", look, "sh", path]))

    def state(self, tokens: Iterable[str] = ()) -> HostState:
        state = HostState()
        for line in self._output(self._agent("state", *tokens)).splitlines():
            match line.split():
                case ["running", token, cores, memory, *gpus]:
                    devices = tuple(gpus[0].split(",")) if gpus else ()
                    state.running[token] = Booking(int(cores), int(memory), devices)
                case ["ended", token, status, *cause]:
                    state.ended.setdefault(token, (status, "".join(cause)))
                case ["sandbox", token]:
                    state.sandboxes.add(token)
        return state

    def start(self, token: str, booking: Booking, size: Resources, seconds: float | None) -> bool:
        """Run the script in the job's folder, unless another controller has taken the room."""
        booked = f"{booking.cores} {booking.memory} {','.join(booking.gpus)}"
        limits = map(str, (size.cores, size.memory, math.ceil(seconds or 0)))
        start = self._agent("start", token, booked, *limits)
        return "full" not in self._output(["env", f"JOBYARD_POOL_TOKEN={token}", *start])

    def cancel(self, tokens: Iterable[str]) -> None:
        self._output(self._agent("cancel", *tokens))

    def discard(self, token: str) -> None:
        self._output(self._agent("discard", token))

    def _agent(self, *arguments: str) -> list[str]:
        return ["sh", f"{self._facts().root}/{_AGENT_NAME}", *arguments]

    def _facts(self) -> _Facts:
        if self._known is None:
            if time.monotonic() < self._resting_until:
                raise NoAnswer(self._failure)
            try:
                answer = self._output(["sh", "-c", _PREPARE, "sh", self._work_folder])
                root, cores, kibibytes, _ = answer.splitlines()
                self.transport.write(f"{root}/{_AGENT_NAME}", _AGENT)
            except NoAnswer as error:
                self._failure, self._resting_until = str(error), time.monotonic() + _REST
                raise
            self._known = _Facts(root, int(cores), int(kibibytes) * 1024)
        return self._known

    def _output(self, argv: Sequence[str]) -> str:
        known, self._known = self._known, None  # a host that fails may have lost its agent too
        reply = self.transport.run(argv)
        if reply.status != 0:
            said = reply.stderr.strip() or "it needs Linux, with awk and setsid"
            raise NoAnswer(f"{self.name}: {said}")
        self._known = known
        return reply.stdout
