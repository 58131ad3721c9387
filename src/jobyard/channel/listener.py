"""Open the listening socket, and find descriptors for thousands of connections."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import ipaddress
import resource
import socket
from typing import Final

from jobyard.model.errors import JobyardError

_BACKLOG: Final = 4096
_SELECTABLE: Final = 1024  # `select` fails on descriptors from here on
_FEW: Final = 256
_MOST_FILES: Final = 1 << 16


def listen_on(host: str, ports: list[int]) -> tuple[socket.socket, tuple[str, ...]]:
    """Listen on the first port that is free. Also returns the addresses for pilots to try."""
    name = host or socket.gethostname()
    try:
        found = socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise JobyardError(f"cannot find the address of '{name}': {error}") from None
    choices = [(family, ipaddress.ip_address(address[0])) for family, *_, address in found]
    choices.sort(key=lambda one: (one[1].is_loopback, one[1].is_link_local, one[1].version))
    failure = OSError(errno.EADDRNOTAVAIL, f"'{name}' has no address of its own")
    for port in ports:
        for family, address in choices:
            if address.is_unspecified and not host:
                continue
            try:
                server = socket.create_server((str(address), port), family=family, backlog=_BACKLOG)
            except OSError as error:
                failure = error
                if error.errno == errno.EADDRINUSE:
                    break  # another port is better than a worse address
                continue
            server.setblocking(False)
            if address.is_unspecified:
                return server, (socket.gethostname(),)
            return server, tuple(dict.fromkeys((str(address), name)))
    raise failure


def move_to_high_descriptor(connection: socket.socket, held: int) -> socket.socket | None:
    """Renumber a connection, if many are held, to leave the low descriptors to the controller.

    If descriptors would run short, it closes the connection and returns None.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if held < min(_FEW, soft // 4):
        return connection  # child processes inherit the limit, so it is raised only at need
    most = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    if soft < (wanted := min(most, 2 * (_SELECTABLE + held))):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    if soft <= _SELECTABLE and held < soft * 3 // 4:
        return connection
    with connection, contextlib.suppress(OSError):
        moved = fcntl.fcntl(connection, fcntl.F_DUPFD_CLOEXEC, _SELECTABLE)
        return socket.socket(fileno=moved)
    return None
