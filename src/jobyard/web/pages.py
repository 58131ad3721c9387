"""Turn a snapshot into HTML. The dashboard and the report are the same page."""

from __future__ import annotations

import os
import re
import shlex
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
from markupsafe import Markup, escape
from msgspec import structs

from jobyard.buffers.pool_admin import pool_reports
from jobyard.control import steering
from jobyard.control.requests import Action
from jobyard.model.accounting import account
from jobyard.model.errors import JobyardError, abridge, count
from jobyard.model.printable import printable
from jobyard.model.records import Attempt, JobRecord
from jobyard.model.units import format_size
from jobyard.model.version import VERSION
from jobyard.queries import excerpts
from jobyard.queries.excerpts import Excerpt
from jobyard.queries.troubles import kind_of_trouble, troubles
from jobyard.queries.view import StateView
from jobyard.schedule.periodic import moment
from jobyard.sites.node_standing import NodeStanding, standings
from jobyard.store import logs
from jobyard.web import rule_graph
from jobyard.web.job_table import PAGE, JobTable, Query, brief_duration
from jobyard.web.pilots import pilots
from jobyard.web.progress import URGENCY, Progress
from jobyard.web.provenance import Making
from jobyard.web.snapshot import Snapshot
from jobyard.web.sweeps import latest_matrix, open_sweep
from jobyard.web.timeline import Timeline

_COLOURS: Final = 8  # page.css has as many
_ACTIONS: Final[tuple[Action, ...]] = ("hold", "release", "cancel")

Selection = dict[str, dict[str, list[str]]]  # for each action, the ids of its jobs by rule


class Pages:
    """Renders the page and its parts from one snapshot."""

    def __init__(self, snapshot: Snapshot, working: str, *, live: bool) -> None:
        """`working` is the folder of the exerciser's sweeps."""
        self._working = working
        self.snapshot = snapshot
        self.table = JobTable(snapshot)
        self.timeline = Timeline(snapshot)
        self._live = live
        self._searched: tuple[Query, list[JobRecord], Selection] | None = None
        self._colours = {rule: n % _COLOURS for n, rule in enumerate(snapshot.by_rule)}

    def whole(self, **data: object) -> str:
        """Render the whole page. `data` is what a report carries in place of a server."""
        sections = {name: Markup(html) for name, html in self.sections().items()}
        assets = {"style": _asset("page.css"), "script": _asset("page.js"), "policy": policy()}
        return self._render("page", sections=sections, page_size=PAGE, data=data, **assets)

    def sections(self) -> dict[str, str]:
        """Render each section, by the id of the element that it fills. It may be empty."""
        sweep, progress = open_sweep(self._working), self._progress
        return self._sections_of_run | {
            "summary": self._render(
                "summary", progress=progress, timeline=self.timeline, sweep=sweep
            ),
            "pools": self._outside_section("pools", pool_reports),
            "exerciser": self._outside_section("exerciser", lambda: latest_matrix(self._working)),
            "nodes": self._outside_section("nodes", self._standings),
        }

    def job(self, record: JobRecord, making: Making | None, *, is_one_of_many: bool = False) -> str:
        first, last = (10, 30) if is_one_of_many else (30, 200)
        return self._render(
            "job",
            job=record,
            making=making,
            attempts=self.snapshot.history(record),
            actions=self._selection([record]),
            command=lambda attempt: excerpts.of_command(attempt, 20, 20),
            output=lambda attempt: _output(attempt, first, last, is_one_of_many=is_one_of_many),
            is_deleted=logs.is_deleted,
            log_ends=logs.log_ends,
        )

    def search(self, query: Query) -> tuple[list[JobRecord], Selection]:
        """The jobs that match, and those of them that each action applies to.

        The last answer is kept, since an open page asks the same again and again.
        """
        query, last = structs.replace(query, page=0), self._searched
        if not last or last[0] != query:
            found = self.table.matching(query)
            self._searched = last = query, found, self._selection(found)
        return last[1:]

    def _selection(self, records: list[JobRecord]) -> Selection:
        found: Selection = {}
        for action in _ACTIONS if self._live else ():
            found[action] = defaultdict(list)
            for name in steering.applicable(action, records, self.snapshot.unjudged):
                found[action][self.snapshot.jobs[name].rule].append(name)
        return found

    @cached_property
    def _progress(self) -> Progress:
        return Progress(self.snapshot)

    @cached_property
    def _sections_of_run(self) -> dict[str, str]:
        snapshot, render = self.snapshot, self._render
        return {
            "attention": render("attention", groups=troubles(self.table.jobs), output=_output),
            "rules": render(
                "rules", rules=self._progress.rules, graph=rule_graph.draw_rules(snapshot)
            ),
            "timeline": render("timeline", timeline=self.timeline),
            "resources": render("resources", rules=snapshot.usage, waste=_waste(snapshot)),
            "pilots": render("pilots", found=pilots(snapshot)),
        }

    def _outside_section(self, name: str, read: Callable[[], object]) -> str:
        """Render a section that changes without the store. If that fails, show the error there."""
        try:
            return self._render(name, **{name: read()})
        except (JobyardError, OSError) as error:
            return self._render("fault", title=name.capitalize(), problem=str(error))

    def _standings(self) -> list[NodeStanding]:
        snapshot, matrix = self.snapshot, latest_matrix(self._working)
        runs = filter(None, (snapshot.run, snapshot.main_run, *snapshot.runs.live))
        sites = [site for run in runs for site in (run.on, *run.sites)]
        return standings(dict.fromkeys([*sites, matrix.report.site] if matrix else sites))

    def _render(self, name: str, **values: Any) -> str:
        template = _templates().get_template(f"{name}.html")
        common = {"snapshot": self.snapshot, "live": self._live, "colours": self._colours}
        return template.render(common | values).strip()


@cache
def policy() -> str:
    """The Content-Security-Policy: run only our script, and fetch only from our server."""
    digest = b64encode(sha256(_asset("page.js").encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'"
    )


def _output(attempt: Attempt, first: int, last: int, *, is_one_of_many: bool = False) -> Excerpt:
    found = excerpts.of_output(attempt, first, last, is_one_of_many=is_one_of_many)
    if found.end and not attempt.outcome and StateView.has_ended(attempt):
        return Excerpt()  # its slot may hold another job's output by now
    return found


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


def _with_code(text: str) -> Markup:
    """Set what one of our own sentences has in backticks as code."""
    return Markup(re.sub("`(.*?)`", r"<code>\1</code>", str(escape(text))))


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
        "code": _with_code,
        "duration": brief_duration,
        "kind": kind_of_trouble,
        "moment": moment,
        "number": "{:,}".format,
        "of": count,
        "percent": lambda part, whole: f"{min(100, 100 * part / whole) if whole else 0:.4g}%",
        "quoted": lambda text: quote(text, safe=""),
        "sentence": lambda text: text[:1].upper() + text[1:],
        "shell_word": shlex.quote,
        "shortened": rule_graph.shortened,
        "size": format_size,
        "most_urgent": lambda jobs, most: nsmallest(most, jobs, lambda job: URGENCY[job.state]),
    }
    environment.globals |= {
        "folder": os.getcwd(),
        "project": os.fsencode(os.path.basename(os.getcwd())).decode(errors="replace"),
        "version": VERSION,
        "zone": time.strftime("%Z"),
    }
    return environment
