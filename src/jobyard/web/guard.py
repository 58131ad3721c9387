"""Keep out the machine's other users, and other sites that the browser has open.

The token is never put in a cookie: a browser sends those to every port of a host, and so to
the other users' servers.
"""

from __future__ import annotations

import re
from secrets import compare_digest
from typing import Final

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jobyard.web.pages import policy

# Any port, since an SSH tunnel may end on another.
_LOOPBACK: Final = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)


class Guard:
    """Middleware that checks each request's host, origin and token, and adds security headers."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()
        self._headers = {
            "Cache-Control": "no-store",
            "Content-Security-Policy": f"{policy()}; frame-ancestors 'none'",
            "Cross-Origin-Resource-Policy": "same-origin",
            "Referrer-Policy": "same-origin",
            "X-Content-Type-Options": "nosniff",
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(self._headers)
            await send(message)

        refusal = self._refusal(Request(scope))
        app = PlainTextResponse(refusal + "\n", 403) if refusal else self._app
        await app(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> str:
        host = request.headers.get("host", "")
        if not _LOOPBACK.fullmatch(host):
            return "This server answers only as 127.0.0.1 or localhost."
        if request.headers.get("origin", f"http://{host}") != f"http://{host}":
            return "This server takes no requests from other sites."
        given = request.headers.get("authorization", "").removeprefix("Bearer ")
        if not given and request.method in ("GET", "HEAD"):
            given = request.query_params.get("token", "")
        if not compare_digest(given.encode(errors="replace"), self._token):
            return "Open the whole address that `jobyard web` printed. Each start has a new token."
        return ""
