"""Turn a snapshot into HTML. The dashboard and the report are the same page."""

from __future__ import annotations

import os
import time
from base64 import b64encode
from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property
from hashlib import sha256
from heapq import nsmallest
from importlib.resources import files
from typing import Any, Final
from urllib.parse import quote

import jinja2
from markupsafe import Markup
from msgspec import structs

from jobyard import __version__
from jobyard.control import steering
from jobyard.control.buffers.pools import pool_reports
from jobyard.control.nodes.node_standing import NodeStanding, standings
from jobyard.control.queries import logs
from jobyard.control.queries.accounting import account
from jobyard.control.queries.view import View
from jobyard.model.errors import JobyardError, abridge, count
from jobyard.model.printable import printable
from jobyard.model.records import Attempt, JobRecord
from jobyard.model.units import format_size
from jobyard.schedule.periodic import moment
from jobyard.web import rule_graph
from jobyard.web.job_table import PAGE, JobTable, Query, brief_duration
from jobyard.web.pilots import pilots
from jobyard.web.progress import URGENCY, Progress, troubles
from jobyard.web.snapshot import Snapshot
from jobyard.web.sweeps import latest_matrix
from jobyard.web.timeline import Timeline

_COLOURS: Final = 8  # page.css has as many


class Pages:
    def __init__(self, snapshot: Snapshot, working: str, *, live: bool) -> None:
        """`working` is the folder of the exerciser's sweeps."""
        self._working = working
        self.snapshot = snapshot
        self.table = JobTable(snapshot)
        self.timeline = Timeline(snapshot)
        self._live = live
        self._searched: tuple[Query, list[JobRecord], dict[str, int]] | None = None
        self._colours = {rule: n % _COLOURS for n, rule in enumerate(snapshot.by_rule)}

    def whole(self, **data: object) -> str:
        """`data` is what a report carries in place of a server."""
        sections = {name: Markup(html) for name, html in self.sections().items()}
        assets = {"style": _asset("page.css"), "script": _asset("page.js"), "policy": policy()}
        return self._render("page", sections=sections, page_size=PAGE, data=data, **assets)

    def sections(self) -> dict[str, str]:
        """By the id of the element that each fills. One with nothing to say is empty."""
        return self._sections_of_run | {
            "pools": self._beside_run("pools", pool_reports),
            "exerciser": self._beside_run("exerciser", lambda: latest_matrix(self._working)),
            "nodes": self._beside_run("nodes", self._standings),
        }

    def job(self, record: JobRecord, log_lines: int, log_bytes: int) -> str:
        return self._render(
            "job",
            job=record,
            attempts=self.snapshot.attempts.get(record.id, []),
            actions=self._actions([record]),
            log=lambda attempt: _log(attempt, log_lines, log_bytes),
        )

    def search(self, query: Query) -> tuple[list[JobRecord], dict[str, int]]:
        """The last answer is kept, since an open page asks the same again and again."""
        query, last = structs.replace(query, page=0), self._searched
        if not last or last[0] != query:
            found = self.table.matching(query)
            self._searched = last = query, found, self._actions(found)
        return last[1:]

    def _actions(self, records: list[JobRecord]) -> dict[str, int]:
        """To how many of them each request would apply."""
        return {
            action: len(steering.applicable(action, records, self.snapshot.unjudged))
            for action in ("hold", "release", "cancel")
            if self._live
        }

    @cached_property
    def _sections_of_run(self) -> dict[str, str]:
        snapshot, render = self.snapshot, self._render
        progress = Progress(snapshot)
        return {
            "summary": render("summary", progress=progress),
            "attention": render("attention", groups=troubles(self.table.jobs), log=_log),
            "rules": render("rules", rules=progress.rules, graph=rule_graph.draw_rules(snapshot)),
            "timeline": render("timeline", timeline=self.timeline),
            "resources": render("resources", rules=snapshot.usage, waste=_waste(snapshot)),
            "pilots": render("pilots", found=pilots(snapshot)),
        }

    def _beside_run(self, name: str, read: Callable[[], object]) -> str:
        """These change without the store. A fault in one leaves the rest of the page working."""
        try:
            return self._render(name, **{name: read()})
        except (JobyardError, OSError) as error:
            return self._render("fault", title=name.capitalize(), problem=str(error))

    def _standings(self) -> list[NodeStanding]:
        run, matrix = self.snapshot.run, latest_matrix(self._working)
        sites = [run.on, *run.sites] if run else []
        return standings(dict.fromkeys([*sites, matrix.report.site] if matrix else sites))

    def _render(self, name: str, **values: Any) -> str:
        template = _templates().get_template(f"{name}.html")
        common = {"snapshot": self.snapshot, "live": self._live, "colours": self._colours}
        return template.render(common | values).strip()


@cache
def policy() -> str:
    """The browser runs our one script, and fetches nothing but from the server itself."""
    digest = b64encode(sha256(_asset("page.js").encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'"
    )


def _log(attempt: Attempt, lines: int = 6, size: int = 2048) -> str:
    text = logs.tail(attempt, lines, size)
    if text and not attempt.outcome and View.has_ended(attempt):
        return ""  # its slot may hold another job's output by now
    return text


def _waste(snapshot: Snapshot) -> list[tuple[str, float]]:
    """Wasted core time by cause."""
    causes: dict[str, float] = defaultdict(float)
    for one in snapshot.accounts:
        if one.cause and one.wasted:
            causes[one.cause] += one.wasted_core_seconds
    return sorted(causes.items(), key=lambda pair: -pair[1])


@cache
def _asset(name: str) -> Markup:
    return Markup(files(__package__).joinpath(name).read_text(encoding="utf-8"))


def _shown(value: object) -> object:
    return printable(value) if type(value) is str else value


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "abridge": abridge,
        "account": account,
        "duration": brief_duration,
        "moment": moment,
        "number": "{:,}".format,
        "of": count,
        "percent": lambda part, whole: f"{min(100, 100 * part / whole) if whole else 0:.4g}%",
        "quoted": lambda text: quote(text, safe=""),
        "sentence": lambda text: text[:1].upper() + text[1:],
        "size": format_size,
        "most_urgent": lambda jobs, most: nsmallest(most, jobs, lambda job: URGENCY[job.state]),
    }
    environment.globals |= {
        "folder": os.getcwd(),
        "project": os.fsencode(os.path.basename(os.getcwd())).decode(errors="replace"),
        "version": __version__,
        "zone": time.strftime("%Z"),
    }
    return environment
