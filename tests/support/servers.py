"""Real mail and HTTP servers on loopback, for tests of what reaches the outside world."""

from __future__ import annotations

import asyncio
import email
import email.policy
import json
import socket
import ssl
import threading
import time
from collections.abc import Callable
from email.message import EmailMessage
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self, TypeVar

from aiosmtpd.smtp import SMTP, AuthResult

T = TypeVar("T")

HOST = "127.0.0.1"


def wait_for(condition: Callable[[], T], timeout: float = 30) -> T:
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def server_certificate(authority_file: Path, name: str = HOST) -> ssl.SSLContext:
    """Clients trust it if SSL_CERT_FILE names `authority_file`, which is written here."""
    import trustme

    authority = trustme.CA()
    authority.cert_pem.write_to_path(str(authority_file))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    return context


class _Server:
    """Owns its port at once, but refuses connections until `start` or `with`."""

    def __init__(self) -> None:
        self._socket = socket.socket()
        self._socket.bind((HOST, 0))
        self.port: int = self._socket.getsockname()[1]

    @property
    def url(self) -> str:
        """For Apprise."""
        return f"json://{HOST}:{self.port}/hook"

    @property
    def smtp_settings(self) -> dict[str, Any]:
        return {"smtp_host": HOST, "smtp_port": self.port}

    def start(self) -> None:
        self._socket.listen()

    def stop(self) -> None:
        self._socket.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class SilentServer(_Server):
    """Lets clients connect, and never says a word."""


class MailServer(_Server):
    """With `tls` it offers STARTTLS; with `password` it takes mail only after a login."""

    def __init__(self, tls: ssl.SSLContext | None = None, password: str | None = None) -> None:
        super().__init__()
        self.mails: list[EmailMessage] = []
        self.refused: list[EmailMessage] = []
        self.refusals = 0  # how many of the next mails to turn away
        self.unknown_addresses: set[str] = set()
        self.logins: list[tuple[str, str]] = []  # every try, even in clear
        self._tls = tls
        self._password = password

    def start(self) -> None:
        super().start()
        self._stopping = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        server = await self._loop.create_server(self._session, sock=self._socket)
        await self._stopping.wait()
        server.close()

    def _session(self) -> SMTP:
        return SMTP(
            self,
            hostname="localhost",
            tls_context=self._tls,
            authenticator=self._authenticate,
            auth_require_tls=False,
        )

    def _authenticate(self, server, session, envelope, mechanism, login) -> AuthResult:
        self.logins.append((login.login.decode(), login.password.decode()))
        return AuthResult(success=login.password.decode() == self._password, handled=False)

    async def handle_RCPT(self, server, session, envelope, address, options) -> str:
        if self._password and not session.authenticated:
            return "530 Log in first"
        if address in self.unknown_addresses:
            return "550 No such mailbox"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope) -> str:
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        if self.refusals:
            self.refusals -= 1
            self.refused.append(mail)
            return "451 Try again later"
        self.mails.append(mail)
        return "250 OK"


class HookServer(_Server):
    """Takes what Apprise posts to `url`: JSON with `title`, `message` and `type`."""

    def __init__(self) -> None:
        super().__init__()
        self.posts: list[dict[str, Any]] = []  # each also has the request's `path`
        self.refusals = 0  # how many of the next posts to turn away

    def start(self) -> None:
        super().start()
        owner = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body = self.rfile.read(int(self.headers["Content-Length"]))
                self.send_response(owner._receive({**json.loads(body), "path": self.path}))
                self.end_headers()

            def log_message(self, *_: object) -> None:
                pass

        self._http = ThreadingHTTPServer((HOST, self.port), Handler, bind_and_activate=False)
        self._http.socket.close()
        self._http.socket = self._socket
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self) -> None:
        self._http.shutdown()
        super().stop()

    def _receive(self, post: dict[str, Any]) -> int:
        if self.refusals:
            self.refusals -= 1
            return 503
        self.posts.append(post)
        return 200
