"""What `jobyard run` and `Workflow.run` have in common."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Final, cast

from msgspec import structs

from jobyard.cli import console
from jobyard.cli.progress import Lines
from jobyard.config.cache import read_cache_setting
from jobyard.config.policy import read_policy
from jobyard.config.resources import memory_size, whole_number
from jobyard.config.settings import Settings, read_settings
from jobyard.control.options import Options, Summary
from jobyard.control.site_choice import fit_rules, sites_of, unknown_rules
from jobyard.formats.set_resources import set_resources
from jobyard.model import layout
from jobyard.model.cache import CacheSettings
from jobyard.model.errors import JobyardError, abridge, count
from jobyard.model.job import LOCAL, Blueprint
from jobyard.model.question import Choice, Unanswered
from jobyard.model.records import IN_FLIGHT, Source, State
from jobyard.model.units import parse_duration, parse_size
from jobyard.plan.graph import Graph
from jobyard.plan.resolve import resolve
from jobyard.system.process_id import typed_command

_ADOPT: Final = "Running jobs go on. Run the same command again to adopt them."
_NO_RECORDS: Final = (
    "Jobs that were running may still be writing their outputs, and no run can adopt them now. "
    "Stop them, or let them end.\n  The next run then asks which outputs to keep."
)


def read_options(
    *,
    cores: object,
    memory: object,
    resources: Mapping[str, object],
    force: Iterable[str],
    policy: Mapping[str, object],
    notify: Mapping[str, Any],
    output_wait: object = None,
    grace: object = None,
    on: str | None = None,
    site_options: Mapping[str, object] | None = None,
    local_cores: object = None,
    pilots: object = None,
    disk: object = None,
    order: object = None,
    cache: object = None,
    keep: bool = False,
    remake: bool = False,
    **switches: Any,
) -> Options:
    def read(flag: str, reader: Callable[[object], Any], value: object) -> Any:
        try:
            return None if value is None else reader(value)
        except JobyardError as error:
            raise error.at(flag) from None

    if disk is not None and switches.get("submit_all"):
        remedy = "Leave it out, and use --detach to keep the controller running in the background."
        raise JobyardError("--submit-all leaves no controller to keep to --disk", remedy)
    if keep and remake:
        remedy = "To make only some results again, name those with --force, beside --keep."
        raise JobyardError("--keep and --remake do not go together", remedy)
    on = on or switches.get("controller")
    durations = {"output_wait": output_wait, "grace": grace}
    return Options(
        cores=read("-j", lambda value: whole_number(value, 1), None if cores == "all" else cores),
        memory=read("--memory", memory_size, memory),
        resources={
            name: read(f"--resource {name}", memory_size if name == "memory" else whole_number, n)
            for name, n in resources.items()
        },
        force=tuple(force),
        command=typed_command(),
        answer=Choice.KEEP if keep else Choice.REMAKE if remake else None,
        on=on or LOCAL,
        has_site=bool(on),
        pilots=None if pilots is None else str(pilots),
        site_options=dict(site_options or {}),
        local_cores=read("--local-cores", lambda value: whole_number(value, 1), local_cores),
        disk=read("--disk", parse_size, disk),
        order=read("--order", _order, order) or "time",
        cache=CacheSettings(
            **read("--cache", partial(read_cache_setting, "location"), cache) or {}
        ),
        policy=read_policy(policy),
        notify={name: os.fspath(path) for name, path in notify.items() if path},
        **{
            name: read(f"--{name.replace('_', '-')}", parse_duration, value)
            for name, value in durations.items()
            if value is not None
        },
        **switches,
    )


def _cache(settings: Settings, options: Options) -> CacheSettings:
    """Combine the settings with `--cache`. A limit that was meant for another cache is dropped."""
    cache = CacheSettings(**settings.cache)
    if (location := options.cache.location) and location != cache.location:
        cache = structs.replace(
            cache, location=location, size=None if cache.location else cache.size
        )
    if cache.location:
        from jobyard.control.cache import open_cache

        open_cache(cache.location)
    return cache


def _order(value: object) -> str:
    if (order := str(value).strip().lower()) not in ("time", "disk"):
        raise JobyardError(f"{value!r} is not an order", "Choose time or disk.")
    return order


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Make garbage collection rare: it would keep walking the millions of objects of a graph."""
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def launch(
    blueprint: Blueprint,
    source: Source,
    options: Options,
    *,
    dry_run: bool = False,
    touch: bool = False,
    quiet: bool = False,
    verbose: bool = False,
    as_json: bool = False,
    live: bool = True,
    on_begin: Callable[[], None] | None = None,
) -> tuple[int, dict[str, int]]:
    """Carry out a run, dry run or touch. Returns the exit status and each state's job count."""
    settings = read_settings()
    if own := blueprint.options:
        options = structs.replace(options, **{**own, "force": options.force + own.get("force", ())})
    if options.resumes:  # what was forced is on record
        options = structs.replace(options, force=(), restarts_failed=False)
    options = structs.replace(options, cache=_cache(settings, options))
    set_resources(blueprint, source.set_resources)
    sites = sites_of(blueprint, settings.sites, options)
    offered = ChainMap(dict(options.resources), cast(Any, blueprint.limits))  # which may grow
    options = structs.replace(options, sites=sites, resources=offered)
    if blueprint.keep_going:
        options = structs.replace(options, keep_going=True)
    fit_rules(blueprint, options)
    for text in unknown_rules(blueprint, sites) if sites else ():
        console.warn(text)
    if options.cores and options.on != LOCAL and not source.remote:
        console.warn(
            "-j is for local runs. Here, -o max_queued=N and --local-cores set the limits."
        )
    graph = resolve(blueprint, source.targets)
    if not graph.jobs and blueprint.rules and not source.targets and not blueprint.default_paths:
        raise JobyardError(
            "every rule has wildcards, and no target says which files to make",
            "Add wf.target(...), or name the files on the command line.",
            blueprint.place,
        )
    if dry_run:
        from jobyard.cli.dry_run import dry_run as show

        return 0, show(graph, options, quiet=quiet, as_json=as_json)

    from jobyard.cli.summary import print_summary
    from jobyard.control.run import run
    from jobyard.store.lease import LeaseLost
    from jobyard.store.store import StoreError

    if options.controller and not touch:
        from jobyard.control.controller_job import check_start

        check_start(options.controller, source, options)
    try:
        if touch:
            counts = _touch(graph, source, settings, options)
            if on_begin:
                on_begin()
            return 0, counts
        with contextlib.closing(_reporter(quiet, verbose, live, on_begin)) as reporter:
            summary = run(blueprint, graph, source, settings, options, reporter)
    except (StoreError, LeaseLost) as error:
        console.error(f"{error}\n  {_ADOPT if os.path.exists(layout.DATABASE) else _NO_RECORDS}")
        return 1, {}
    if summary.questions:
        if summary.troubled:
            print_summary(summary, quiet=quiet)
        raise Unanswered(summary.questions)
    if summary.handed_over:
        _print_handover(summary)
    if summary.exit_status or not summary.handed_over:
        print_summary(summary, quiet=quiet)
    return summary.exit_status, {state.value: n for state, n in summary.counts.items()}


def _print_handover(summary: Summary) -> None:
    out = sum(summary.counts.get(state, 0) for state in IN_FLIGHT)
    if summary.controller_job:
        handed = f"The scheduler has {count(out, 'job')}. " * bool(out)
        console.say(
            f"{handed}The controller goes on as {summary.controller_job}, with output in "
            f"{layout.CONTROLLER_LOG}.\n"
            "Watch it with `jobyard status`; end it with `jobyard cancel --all`."
        )
        return
    if not out:
        console.say("The scheduler has no job of this run. To go on, run without --submit-all.")
        return
    console.say(
        f"The scheduler has {count(out, 'job')}. `jobyard status` follows them, and `jobyard run` "
        "with the same site collects the results and retries what failed."
    )
    if left := summary.counts.get(State.WAITING):
        console.say(
            f"That run will also start the {count(left, 'job')} that only a controller can."
        )


def _reporter(quiet: bool, verbose: bool, live: bool, on_begin: Callable[[], None] | None) -> Lines:
    if live and not quiet and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        from jobyard.cli.live import Display

        return Display(verbose=verbose, on_begin=on_begin)
    return Lines(quiet=quiet, verbose=verbose, on_begin=on_begin)


def _touch(graph: Graph, source: Source, settings: Settings, options: Options) -> dict[str, int]:
    from jobyard.control.run import touch

    touched, plan = touch(graph, source, settings, options, Lines(quiet=True))
    console.say(f"Marked {count(touched, 'job')} as up to date.")
    if left := plan.assessment.pending:
        reasons = abridge(f"{job.id} ({reason})" for job, reason in left.items())
        console.warn(f"Still to run: {reasons}.")
    return {"waiting": len(left), "done": len(graph.jobs) - len(left)}
