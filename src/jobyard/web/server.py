"""The dashboard's server."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Iterator
from typing import Final

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from jobyard.control import requests, steering
from jobyard.control.options import Reporter
from jobyard.model import layout
from jobyard.model.errors import JobyardError, abridge, count
from jobyard.model.records import Attempt, State
from jobyard.queries.view import StateView
from jobyard.queries.waits import check_release
from jobyard.store import database, logs
from jobyard.store.lease import Lease, LeaseLost
from jobyard.store.store import StoreError
from jobyard.web.guard import Guard
from jobyard.web.job_table import PAGE, Query
from jobyard.web.pages import Pages, Selection
from jobyard.web.provenance import making
from jobyard.web.snapshot import Snapshot

_PAUSE_FACTOR: Final = 4  # times as long as a reading took, before the next: a login node is shared
_MOST_SELECTIONS: Final = 12


class ActionRequest(msgspec.Struct, forbid_unknown_fields=True):
    action: requests.Action
    jobs: list[str]  # the ids that the person has confirmed
    reason: str = ""
    resources: dict[str, str] = {}


class Dashboard:
    """Answers requests from one shared snapshot. A search never waits for a newer one."""

    def __init__(self, working: str) -> None:
        self._working = working
        self._lock = threading.RLock()
        self._selections: dict[str, Selection] = {}  # those that pages may be showing
        self._read()

    def page(self, _: Request) -> Response:
        return HTMLResponse(self._current().whole())

    def sections(self, _: Request) -> Response:
        return _json(self._current().sections())

    def jobs(self, request: Request) -> Response:
        query, pages = msgspec.convert(dict(request.query_params), Query, strict=False), self._pages
        found, selection = pages.search(query)
        page = max(0, min(query.page, (len(found) - 1) // PAGE))
        rows = list(map(pages.table.row, found[page * PAGE : (page + 1) * PAGE]))
        actions = {action: sum(map(len, jobs.values())) for action, jobs in selection.items()}
        key = str(hash(msgspec.json.encode(selection)))
        self._selections.pop(key, None)
        self._selections[key] = selection
        for old in list(self._selections)[:-_MOST_SELECTIONS]:
            self._selections.pop(old, None)
        return _json(
            {"total": len(found), "page": page, "rows": rows, "actions": actions, "selection": key}
        )

    def selection(self, request: Request) -> Response:
        """The jobs behind a button's count as it was shown, whatever has become of them since."""
        asked = request.query_params
        jobs = self._selections.get(asked.get("key", ""), {}).get(asked.get("action", ""))
        return _json(jobs and list(jobs.items()))

    def job(self, request: Request) -> Response:
        pages = self._pages
        record = pages.snapshot.jobs.get(request.query_params.get("id", ""))
        traced, run = None, pages.snapshot.run
        if record and record.state is State.DONE:
            traced = making(record.id, record.token, run.number if run else 0)
        return _json(record and pages.job(record, traced))

    def text(self, request: Request) -> Response:
        """The whole of an attempt's output or command."""
        asked, snapshot = request.query_params, self._current().snapshot
        record = snapshot.jobs.get(asked.get("id", ""))
        for attempt in snapshot.history(record) if record else ():
            if str(attempt.order.token) == asked.get("attempt"):
                if asked.get("part") == "command":
                    return PlainTextResponse(
                        attempt.order.executable.shown.encode(errors="replace")
                    )
                return StreamingResponse(_whole_output(attempt), media_type="text/plain")
        return PlainTextResponse("The latest run has no such attempt.", 404)

    async def steer(self, request: Request) -> Response:
        order = msgspec.json.decode(await request.body(), type=ActionRequest)
        return _json(await run_in_threadpool(self._steer, order))

    def _steer(self, order: ActionRequest) -> str:
        changes = steering.read_changes(order.resources)
        reason = steering.reason_for(order.action, order.reason)
        with self._lock:
            before = self._read()
            chosen = [before.jobs[name] for name in order.jobs if name in before.jobs]
            jobs = steering.applicable(order.action, chosen, before.unjudged)
            if not jobs:
                return f"Nothing to {order.action}."
            hint = ""
            if order.action == "release":
                held = map(before.jobs.__getitem__, jobs)
                hint = check_release(held, changes, before.runs)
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
        return f"{text} {hint}".strip()

    def _current(self) -> Pages:
        with self._lock:
            unchanged = self._pages.snapshot.is_idle and self._stamp == _stamp()
            if not unchanged and time.monotonic() >= self._next_read:
                self._read()
            return self._pages

    def _read(self) -> Snapshot:
        began, stamp = time.monotonic(), _stamp()
        pages = Pages(Snapshot(), self._working, live=True)
        pages.sections()
        self._pages, self._stamp = pages, stamp
        self._next_read = time.monotonic() + _PAUSE_FACTOR * (time.monotonic() - began)
        return pages.snapshot


def serve(dashboard: Dashboard, listener: socket.socket, token: str) -> None:
    """Serve the dashboard until a signal ends the process."""
    routes = [
        Route("/", dashboard.page),
        Route("/sections", dashboard.sections),
        Route("/jobs", dashboard.jobs),
        Route("/job", dashboard.job),
        Route("/selection", dashboard.selection),
        Route("/text", dashboard.text),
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


def _whole_output(attempt: Attempt) -> Iterator[bytes]:
    for chunk in logs.read_log(attempt):
        if not attempt.outcome and StateView.has_ended(attempt):  # another job may have its slot
            yield b"\n[The attempt has just ended. Reload for all of its output.]\n"
            return
        yield chunk


def _stamp() -> object:
    files = layout.DATABASE, layout.DATABASE + "-wal"
    return [*map(database.stamp, files), Lease.holder()]


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def _refuse(_: Request, error: Exception) -> Response:
    ours = isinstance(error, OSError | StoreError | LeaseLost)
    return PlainTextResponse(str(error).encode(errors="replace"), 503 if ours else 400)
