"""Find out what works on a site, by running one tiny job there."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Final, Literal

from msgspec import Struct, structs

from jobyard.config.policy import read_policy
from jobyard.config.settings import Settings
from jobyard.control.options import Options, Reporter
from jobyard.control.run import run
from jobyard.formats import command_list
from jobyard.model.errors import JobyardError
from jobyard.model.job import LOCAL
from jobyard.model.records import Attempt, Source, State
from jobyard.model.units import format_duration
from jobyard.plan.resolve import resolve
from jobyard.queries.view import StateView
from jobyard.sites.settings import SiteSettings
from jobyard.store import logs
from jobyard.system import mounts

TOLERATED_SKEW: Final = 5.0  # seconds


class Finding(Struct):
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str


def examine(
    site: SiteSettings | None, options: Options, patience: float, reporter: Reporter
) -> list[Finding]:
    """Run one job on the site, and report what works.

    It runs in a folder of its own inside this one, so it meets the same file system.
    """
    storage = site.common.storage if site else ""
    with _own_folder():
        with open("marker", "w"):
            pass
        blueprint = command_list.parse(_probe(), "doctor")
        limits = {"periodic": {"remove": {"idle": patience}}, "max_starts": 1}
        options = structs.replace(
            options, policy=read_policy(limits), sites={site.name: site} if site else {}
        )
        began = time.time()
        try:
            summary = run(blueprint, resolve(blueprint), Source(), Settings(), options, reporter)
        except JobyardError as error:
            return [Finding("submission", "failed", f"{error.problem}. {error.remedy}".strip())]
        if summary.exit_status > 1:
            raise KeyboardInterrupt
        if summary.troubled:
            record, attempt = summary.troubled[0]
            detail = f"{record.reason}\n{logs.tail(attempt) if attempt else ''}".strip()
            if not attempt and record.state is State.CANCELLED:
                detail = f"the job was queued, but never started: {detail}. See --timeout."
            return [Finding("submission", "failed", detail)]
        with StateView.open() as view:
            attempt = list(view.attempts())[-1]
        return _findings(attempt, options.on, storage, began, time.time())


def _probe() -> str:
    python = f"python{sys.version_info.major}.{sys.version_info.minor}"
    return "; ".join(
        [
            f"[ ! -e {shlex.quote(os.path.abspath('marker'))} ] || echo visible=yes",
            "[ ! -e marker ] || echo shared=yes",
            'echo "bash=${BASH_VERSION:-}"',
            f'echo "python=$(command -v {python} || true)"',
            'echo "clock=$(date +%s)"',
        ]
    )


def _findings(
    attempt: Attempt, site: str, storage: str, began: float, ended: float
) -> list[Finding]:
    facts = dict(line.split("=", 1) for line in logs.tail(attempt).splitlines() if "=" in line)
    named = f" as {attempt.native_id}" if site != LOCAL else ""
    took = format_duration(ended - began)
    return [
        Finding("submission", "ok", f"a job ran on {attempt.node}{named}, in {took} all told"),
        _file_system(),
        _files(facts, storage),
        _python(attempt, facts),
        Finding("shell", "ok", f"bash {facts['bash']}")
        if facts.get("bash")
        else Finding("shell", "warning", "the node has no bash, so commands run under `sh -eu`"),
        _clock(float(facts.get("clock") or 0), began, ended),
    ]


def _file_system() -> Finding:
    device = os.stat(".").st_dev
    kind = mounts.file_system_type(device)
    if not mounts.is_network(device):
        detail = f"this folder is on a local disk{f' ({kind})' if kind else ''}"
    elif kind:
        detail = f"this folder is on {kind}, a network file system, so its caches are bypassed"
    else:
        detail = "its kind is unknown, so it is treated as a network file system"
    return Finding("file system", "ok", detail)


def _files(facts: dict[str, str], storage: str) -> Finding:
    if storage:
        return Finding("shared files", "ok", f"none are needed: files travel through {storage}")
    if "shared" in facts:
        return Finding("shared files", "ok", "the node works in this folder")
    detail = "the node works in a copy, so only declared inputs and outputs travel"
    if "visible" in facts:
        detail += "; it can see this folder, so the copying could be turned off"
    return Finding("shared files", "warning", detail)


def _python(attempt: Attempt, facts: dict[str, str]) -> Finding:
    if attempt.outcome and attempt.outcome.peak_memory:
        return Finding("python", "ok", "the node runs Jobyard's worker")
    functions = f"use {facts['python']}" if facts.get("python") else "cannot run"
    detail = (
        f"the node has no Jobyard: usage is not measured, and function jobs {functions}. "
        "Install it there, and name its Python with the site option `python`"
    )
    return Finding("python", "warning", detail)


def clock_skew(theirs: float, began: float, ended: float) -> float:
    """The least skew of a node's clock that was read, in whole seconds, between these times."""
    return theirs - ended if theirs > ended else min(0.0, theirs + 1 - began)


def _clock(theirs: float, began: float, ended: float) -> Finding:
    skew = clock_skew(theirs, began, ended)
    if abs(skew) <= TOLERATED_SKEW:
        within = format_duration(round(max(abs(theirs - began), abs(theirs - ended))) + 1)
        return Finding("clock skew", "ok", f"the node's clock is within {within} of ours")
    detail = (
        f"the node's clock is at least {format_duration(abs(skew))} "
        f"{'ahead' if skew > 0 else 'behind'}. That reruns nothing, but shifts the times in history"
    )
    return Finding("clock skew", "warning", detail)


@contextlib.contextmanager
def _own_folder() -> Iterator[None]:
    folder = tempfile.TemporaryDirectory(
        prefix="jobyard-doctor-", dir=".", ignore_cleanup_errors=True
    )
    with folder as name, contextlib.chdir(name):
        yield
