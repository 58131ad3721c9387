"""`jobyard exercise`."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from shlex import join
from typing import TYPE_CHECKING, Any

import click

from jobyard.cli import console
from jobyard.cli.common import folder_option, json_option, read_site_options
from jobyard.cli.progress import Lines
from jobyard.model.errors import JobyardError, abridge, count
from jobyard.model.job import LOCAL, Blueprint
from jobyard.model.layout import CONTROLLER_LOG
from jobyard.model.units import parse_duration
from jobyard.schedule.task import Moved

if TYPE_CHECKING:
    from jobyard.exercise.history import SweepReport
    from jobyard.exercise.probes import Limits
    from jobyard.exercise.records import SweepRequest
    from jobyard.exercise.sweep import SweepSettings
    from jobyard.sites.settings import SiteSettings

_FORMATS = click.Choice(["table", "json", "junit", "prometheus"], case_sensitive=False)
_option = click.option


@click.command()
@click.argument("names", nargs=-1, metavar="[TEST]...")
@folder_option
@_option("--on", metavar="SITE", help="The site to test.  [default: local]")
@_option("-o", "site_options", multiple=True, metavar="KEY=VALUE", help="Set a site option.")
@_option("-cm", "--central-manager", metavar="HOST", help="The HTCondor collector to ask.")
@_option("--by", default="", metavar="NAME", help="A resource is a node, partition or attribute.")
@_option("-r", "--resource-sample-size", "fraction", default="0.05", metavar="FRACTION",
         help="Of each resource's nodes, rounded up.  [default: 0.05]")  # fmt: skip
@_option("-t", "--test-dir", metavar="DIR", help="Holds a folder for each test.")
@_option("-w", "--working-dir", default="working", metavar="DIR", help="[default: working]")
@_option("--require", multiple=True, metavar="PROGRAM", help="For the `software` test.")
@_option("--timeout", metavar="TIME", help="Both of the next two.")
@_option("--max-idle", metavar="TIME", help="Remove a probe that waits so long.  [default: 4h]")
@_option("--max-running", metavar="TIME", help="Or that runs so long.  [default: 4h]")
@_option("--max-held", metavar="TIME", help="Or that is held so long.  [default: 0s]")
@_option("--max-starts", type=click.IntRange(0), metavar="N", help="Or more often.  [default: 10]")
@_option("-s", "--snapshot", is_flag=True, help="Only list the resources.")
@_option("-p", "--print-tests", is_flag=True, help="Only list the tests.")
@_option("-f", "--flush-all", is_flag=True, help="First delete all earlier sweeps.")
@_option("-d", "--flush-by-date", metavar="DATE", help="Or those before YYYY[-MM-DD_hh-mm].")
@_option("-b", "--block-run", is_flag=True, help="Submit nothing.")
@_option("--detach", is_flag=True, help="Go on in the background, as from cron.")
@_option("--show", metavar="TIME", help="Only show the sweep of YYYY[-MM-DD_hh-mm], even if live.")
@_option("--last", is_flag=True, help="Only show the latest sweep again.")
@_option("--format", "form", type=_FORMATS, default="table", help="[default: table]")
@_option("-q", "--quiet", is_flag=True, help="Show no progress.")
@json_option
def exercise(names: tuple[str, ...], on: str | None, working_dir: str, **given: Any) -> int:
    """Send tests to a sample of each of a site's resources, and show which of them work.

    A TEST is a built-in one, or a folder with one .sub file or one batch script.
    """
    from jobyard.cli import exercise_report
    from jobyard.exercise import folders, history, pool, tests
    from jobyard.exercise.records import SweepRequest
    from jobyard.exercise.sweep import SweepSettings

    form = "json" if given["as_json"] else given["form"]
    if given["show"] is not None:
        return exercise_report.show(_report_of(working_dir, given["show"]), form)
    if given["last"]:
        if not (report := history.latest_report(working_dir, on)):
            raise JobyardError(f"'{working_dir}' holds no finished sweep", "Leave out --last.")
        return exercise_report.show(report, form)
    options = read_site_options(given["site_options"])
    if given["central_manager"]:
        on, options["pool"] = on or "htcondor", given["central_manager"]
    if given["snapshot"]:
        resources = pool.survey(_site(on or LOCAL, options), given["by"]).resources
        exercise_report.show_resources(resources, as_json=form == "json")
        return 0
    found = tests.find_tests(names, given["test_dir"])
    if given["print_tests"]:
        exercise_report.show_tests(found, as_json=form == "json")
        return 0
    site = _site(on or LOCAL, options)
    software = [name for word in given["require"] for name in word.split(",") if name]
    settings = SweepSettings(site, _limits(given), software, list(options))
    request = SweepRequest(
        on or LOCAL, options, found, given["by"], str(_fraction(given["fraction"]))
    )
    if given["flush_all"] or given["flush_by_date"] is not None:
        before = None if given["flush_all"] else folders.read_date(given["flush_by_date"])
        deleted, live = folders.flush(working_dir, before)
        kept = f" Kept {abridge(live)}: jobs may still be running." if live else ""
        console.warn(f"Deleted {count(len(deleted), 'sweep')}.{kept}")
    if given["block_run"]:
        return 0
    switches = {name: given[name] for name in ("quiet", "detach")}
    return _sweep(request, settings, os.path.abspath(working_dir), form, **switches)


def _report_of(working: str, time_text: str) -> SweepReport:
    from jobyard.exercise import folders, history
    from jobyard.exercise.sweep import Sweep, SweepSettings

    folder, plan = folders.find(working, time_text)
    if not (result := history.result_in(folder)):
        sweep = Sweep(folder, plan, SweepSettings(_site(plan.request.site, plan.request.options)))
        sweep.load()
        result = sweep.so_far()
        if not folders.is_running(folder, plan):
            console.warn("This sweep was cut short. The command that began it goes on with it.")
    return history.report_on(result, working)


def _sweep(
    request: SweepRequest,
    settings: SweepSettings,
    working: str,
    form: str,
    *,
    quiet: bool,
    detach: bool,
) -> int:
    from jobyard.cli import exercise_report
    from jobyard.cli.launch import without_collection
    from jobyard.control.interventions import DRAINED, INTERRUPTED
    from jobyard.exercise import folders, history, pool
    from jobyard.exercise.sweep import Sweep, plan_sweep
    from jobyard.store.lease import LeaseLost
    from jobyard.store.store import StoreError

    again = "Run the same command again to go on with this sweep."
    with without_collection():
        if earlier := folders.unfinished(working, request):
            (sweep := Sweep(*earlier, settings)).load()
        else:
            plan = plan_sweep(request, pool.survey(settings.site, request.by), working, settings)
            sweep = Sweep.begin(working, plan, settings)
        if earlier or not quiet:
            verb = "Resuming the sweep" if earlier else "Sweeping"
            console.warn(f"{verb} in {os.path.relpath(sweep.folder)}.")
        progress = _Progress(quiet, _detach(sweep.folder) if detach else None)
        sweep.take()
        try:
            status = sweep.run(progress)
        except (StoreError, LeaseLost) as error:
            console.error(f"{error}\n  {again}")
            return 1
        progress.close()
        if status == DRAINED:
            console.warn(again)
            return status
        report = history.report_on(sweep.conclude(progress.seen), working)
        failed = exercise_report.show(report, form)
    return INTERRUPTED if status == INTERRUPTED else failed


def _detach(folder: str) -> Callable[[], None]:
    from jobyard.cli.detach import detach

    place = os.path.relpath(folder)
    working, name = os.path.split(place)
    show = join(["jobyard", "exercise", *("-w", working) * (working != "working"), "--show", name])
    let_go = detach(f"{place}/{CONTROLLER_LOG}", f"`{show}` shows it, now or later.")
    return cache(let_go)  # each round of a sweep is a run


def _site(name: str, site_options: dict[str, object]) -> SiteSettings | None:
    from jobyard.config.settings import read_settings
    from jobyard.control.options import Options
    from jobyard.control.site_choice import sites_of

    options = Options(on=name, pilots="off", site_options=site_options)
    site = sites_of(Blueprint(), read_settings().sites, options).get(name)
    return site and site.for_any_folder()


def _fraction(text: str) -> Fraction:
    try:  # exactly, or 0.07 of 100 would be rounded up to 8
        if 0 < (number := float(text)) <= 1:
            return Fraction(str(number))
    except ValueError:
        pass
    raise JobyardError(f"'{text}' is not a fraction", "Give more than 0, and at most 1.", "-r")


def _limits(given: dict[str, Any]) -> Limits:
    from jobyard.exercise.probes import Limits

    limits: dict[str, Any] = {} if given["max_starts"] is None else {"starts": given["max_starts"]}
    for name in "idle", "running", "held":
        for key in ["max_held"] if name == "held" else ["timeout", f"max_{name}"]:
            try:
                limits |= {} if given[key] is None else {name: parse_duration(given[key])}
            except JobyardError as error:
                raise error.at(f"--{key.replace('_', '-')}") from None
    return Limits(**limits)


class _Progress(Lines):
    """Reports on standard error, since standard output is for the sweep's report."""

    def __init__(self, quiet: bool, on_begin: Callable[[], None] | None) -> None:
        super().__init__(quiet=quiet, verbose=True, on_begin=on_begin)
        self.seen: dict[str, float] = {}

    def moved(self, move: Moved) -> None:
        if move.outcome:
            self.seen[move.task.job.id] = time.time()
        super().moved(move)

    def write(self, text: str) -> None:
        if not self.quiet:
            print(console.printable(text), file=sys.stderr, flush=True)
