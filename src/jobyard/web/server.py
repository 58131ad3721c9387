"""The dashboard's server."""

from __future__ import annotations

import socket
import threading
import time
from typing import Final

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from jobyard.control import requests, steering
from jobyard.control.options import Reporter
from jobyard.model import layout
from jobyard.model.errors import JobyardError, abridge, count
from jobyard.store import database
from jobyard.store.lease import Lease, LeaseLost
from jobyard.store.store import StoreError
from jobyard.web.guard import Guard
from jobyard.web.job_table import PAGE, Query
from jobyard.web.pages import Pages
from jobyard.web.snapshot import Snapshot

_REST: Final = 4  # times as long as a reading took, before the next: a login node is shared
_LOG_LINES: Final = 200
_LOG_BYTES: Final = 1 << 16


class Order(msgspec.Struct, forbid_unknown_fields=True):
    action: requests.Action
    jobs: str | Query  # one by its id, or all that match
    reason: str = ""
    resources: dict[str, str] = {}


class Dashboard:
    """All requests share one snapshot. A search never waits for a newer one."""

    def __init__(self, working: str) -> None:
        self._working = working
        self._lock = threading.RLock()
        self._read()

    def page(self, _: Request) -> Response:
        return HTMLResponse(self._current().whole())

    def sections(self, _: Request) -> Response:
        return _json(self._current().sections())

    def jobs(self, request: Request) -> Response:
        query, pages = msgspec.convert(dict(request.query_params), Query, strict=False), self._pages
        found, actions = pages.search(query)
        page = max(0, min(query.page, (len(found) - 1) // PAGE))
        rows = list(map(pages.table.row, found[page * PAGE : (page + 1) * PAGE]))
        return _json({"total": len(found), "page": page, "rows": rows, "actions": actions})

    def job(self, request: Request) -> Response:
        pages = self._pages
        record = pages.snapshot.jobs.get(request.query_params.get("id", ""))
        return _json(record and pages.job(record, _LOG_LINES, _LOG_BYTES))

    async def steer(self, request: Request) -> Response:
        order = msgspec.json.decode(await request.body(), type=Order)
        return _json(await run_in_threadpool(self._steer, order))

    def _steer(self, order: Order) -> str:
        changes = steering.read_changes(order.resources)
        reason = steering.reason_for(order.action, order.reason)
        with self._lock:
            if isinstance(order.jobs, Query):  # those that the person saw, whatever they are now
                names = [job.id for job in self._pages.search(order.jobs)[0]]
            else:
                names = [order.jobs]
            before = self._read()
            chosen = [before.jobs[name] for name in names if name in before.jobs]
            jobs = steering.applicable(order.action, chosen, before.unjudged)
            if not jobs:
                return f"Nothing to {order.action}."
            request = requests.Request(order.action, jobs, reason, changes)
            if not steering.deliver(request, before.run, Reporter(), offline=True):
                return "The controller has not answered. The request stays until one takes it."
            after = self._read()
        text = f"{steering.PAST[order.action].capitalize()} {abridge(jobs)}."
        if before.controller:
            return text
        if stopping := [job for job in jobs if job in after.jobs and after.jobs[job].intent]:
            return (
                f"No controller is running, and this page never calls a scheduler. To stop "
                f"{count(len(stopping), 'job')} now, use `jobyard {order.action}` or `jobyard run`."
            )
        hint = " No controller is running; `jobyard run` starts them."
        return text + hint * (order.action == "release")

    def _current(self) -> Pages:
        with self._lock:
            unchanged = self._pages.snapshot.is_still and self._stamp == _stamp()
            if not unchanged and time.monotonic() >= self._rested:
                self._read()
            return self._pages

    def _read(self) -> Snapshot:
        began, stamp = time.monotonic(), _stamp()
        pages = Pages(Snapshot(), self._working, live=True)
        pages.sections()
        self._pages, self._stamp = pages, stamp
        self._rested = time.monotonic() + _REST * (time.monotonic() - began)
        return pages.snapshot


def serve(dashboard: Dashboard, listener: socket.socket, token: str) -> None:
    """Until a signal ends it."""
    routes = [
        Route("/", dashboard.page),
        Route("/sections", dashboard.sections),
        Route("/jobs", dashboard.jobs),
        Route("/job", dashboard.job),
        Route("/steer", dashboard.steer, methods=["POST"]),
    ]
    faults = JobyardError, msgspec.DecodeError, UnicodeError, OSError, StoreError, LeaseLost
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(faults, _refuse))
    config = uvicorn.Config(
        Guard(GZipMiddleware(app, compresslevel=3), token),
        access_log=False,  # it would hold the token
        log_level="error",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
    )
    uvicorn.Server(config).run([listener])


def _stamp() -> object:
    files = layout.DATABASE, layout.DATABASE + "-wal"
    return [*map(database.stamp, files), Lease.holder()]


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def _refuse(_: Request, error: Exception) -> Response:
    ours = isinstance(error, OSError | StoreError | LeaseLost)
    return PlainTextResponse(str(error).encode(errors="replace"), 503 if ours else 400)
