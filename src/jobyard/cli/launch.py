"""What `jobyard run` and `Workflow.run` have in common."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

from msgspec import structs

from jobyard.cli import console
from jobyard.cli.progress import Lines
from jobyard.control.options import Options, Summary
from jobyard.control.sites.run_sites import fit_rules, sites_of, unknown_rules
from jobyard.formats.policy_settings import read_policy
from jobyard.formats.resource_settings import memory_size, whole_number
from jobyard.formats.settings import Settings, read_settings
from jobyard.model.errors import JobyardError, abridge, count
from jobyard.model.job import LOCAL, Blueprint
from jobyard.model.records import IN_FLIGHT, Source, State
from jobyard.model.units import parse_duration, parse_size
from jobyard.plan.graph import Graph
from jobyard.plan.resolve import resolve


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
    durations = {"output_wait": output_wait, "grace": grace}
    return Options(
        cores=read("-j", lambda value: whole_number(value, 1), None if cores == "all" else cores),
        memory=read("--memory", memory_size, memory),
        resources={
            name: read(f"--resource {name}", memory_size if name == "memory" else whole_number, n)
            for name, n in resources.items()
        },
        force=tuple(force),
        on=on or LOCAL,
        pilots=None if pilots is None else str(pilots),
        site_options=dict(site_options or {}),
        local_cores=read("--local-cores", lambda value: whole_number(value, 1), local_cores),
        disk=read("--disk", parse_size, disk),
        order=read("--order", _order, order) or "time",
        policy=read_policy(policy),
        notify={name: os.fspath(path) for name, path in notify.items() if path},
        **{
            name: read(f"--{name.replace('_', '-')}", parse_duration, value)
            for name, value in durations.items()
            if value is not None
        },
        **switches,
    )


def _order(value: object) -> str:
    if (order := str(value).strip().lower()) not in ("time", "disk"):
        raise JobyardError(f"{value!r} is not an order", "Choose time or disk.")
    return order


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """A graph is millions of objects and no garbage; collecting would walk it again and again."""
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
    as_json: bool = False,
    live: bool = True,
    on_begin: Callable[[], None] | None = None,
) -> tuple[int, dict[str, int]]:
    """The exit status, and the number of jobs in each state."""
    settings = read_settings()
    if own := blueprint.options:
        options = structs.replace(options, **{**own, "force": options.force + own.get("force", ())})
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

    try:
        if touch:
            counts = _touch(graph, source, settings, options)
            if on_begin:
                on_begin()
            return 0, counts
        with contextlib.closing(_reporter(quiet, live, on_begin)) as reporter:
            summary = run(blueprint, graph, source, settings, options, reporter)
    except (StoreError, LeaseLost) as error:
        console.error(f"{error}\n  Running jobs go on. Run the same command again to adopt them.")
        return 1, {}
    if summary.handed_over:
        _print_handover(summary)
    if summary.exit_status or not summary.handed_over:
        print_summary(summary, quiet=quiet)
    return summary.exit_status, {state.value: n for state, n in summary.counts.items()}


def _print_handover(summary: Summary) -> None:
    out = sum(summary.counts.get(state, 0) for state in IN_FLIGHT)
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


def _reporter(quiet: bool, live: bool, on_begin: Callable[[], None] | None) -> Lines:
    if live and not quiet and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        from jobyard.cli.live import Display

        return Display(on_begin)
    return Lines(quiet=quiet, on_begin=on_begin)


def _touch(graph: Graph, source: Source, settings: Settings, options: Options) -> dict[str, int]:
    from jobyard.control.run import touch

    touched, plan = touch(graph, source, settings, options, Lines(quiet=True))
    console.say(f"Marked {count(touched, 'job')} as up to date.")
    if left := plan.assessment.pending:
        reasons = abridge(f"{job.id} ({reason})" for job, reason in left.items())
        console.warn(f"Still to run: {reasons}.")
    return {"waiting": len(left), "done": len(graph.jobs) - len(left)}
