"""`jobyard run`."""

from __future__ import annotations

import re
import shlex
import sys
from functools import partial
from typing import Any

import click

from jobyard.cli import launch, sources
from jobyard.cli.common import disk_options, folder_option, read_site_options
from jobyard.cli.script_words import ScriptWords, TakesScriptWords
from jobyard.formats.config import split_setting
from jobyard.model.layout import STDIN
from jobyard.model.question import Unanswered


@click.command(cls=TakesScriptWords)
@click.argument(
    "arguments",
    nargs=-1,
    type=click.Path(readable=False),
    metavar="[FILE] [TARGET]... [-- ARGUMENT...]",
)
@folder_option
@click.option("-j", "--cores", metavar="N", help="Cores to use on this machine.  [default: all]")
@click.option("--memory", metavar="SIZE", help="Memory to use on this machine.  [default: all]")
@click.option(
    "--resource", multiple=True, metavar="NAME=N", help="Offer a named resource, or gpus."
)
@click.option(
    "--set-resources", multiple=True, metavar="RULE:KEY=VALUE", help="Replace what a rule asks for."
)
@disk_options
@click.option("--cache", metavar="DIR|URL", help="Share the results of rules that have cache=True.")
@click.option("--on", metavar="SITE", help="A back end, such as slurm, or a site of jobyard.toml.")
@click.option("-o", "site_options", multiple=True, metavar="KEY=VALUE", help="Set a site option.")
@click.option("--local-cores", metavar="N", help="With --on, cores for local rules.  [default: 1]")
@click.option("--pilots", metavar="auto|off|N", help="Pack short jobs into this many allocations.")
@click.option("--submit-all", is_flag=True, help="Hand the whole graph to the scheduler, and exit.")
@click.option("--controller", metavar="SITE", help="Run the controller in batch jobs there; exit.")
@click.option("-n", "--dry-run", is_flag=True, help="Show what would run, and why.")
@click.option("--touch", is_flag=True, help="Take existing outputs as up to date; run nothing.")
@click.option("--force", multiple=True, metavar="RULE", help="Rerun a rule, job or pattern.")
@click.option("--until", multiple=True, metavar="JOB", help="Run only these, and what they need.")
@click.option("--keep", is_flag=True, help="Keep the results that a run asks about.")
@click.option("--remake", is_flag=True, help="Make again the results that a run asks about.")
@click.option("-k", "--keep-going", is_flag=True, help="Go on past a failure with other jobs.")
@click.option("--retries", metavar="N", help="Retries for rules that state none.")
@click.option(
    "--on-failure", metavar="ACTION", help="When retries are spent: fail, hold or remove."
)
@click.option("--enforce-memory", is_flag=True, help="End jobs that exceed their memory.")
@click.option("--wait", is_flag=True, help="Wait for held jobs to be released.")
@sources.config_options
@click.option("--snakemake", default="", metavar="OPTIONS", help="Options for Snakemake itself.")
@click.option("--output-wait", metavar="TIME", help="How long outputs may be late.  [default: 5s]")
@click.option("--grace", metavar="TIME", help="From TERM to KILL for a job.  [default: 5s]")
@click.option("--user-log", type=click.Path(), metavar="FILE", help="Append an HTCondor user log.")
@click.option("--events", type=click.Path(), metavar="FILE", help="Append events as JSON Lines.")
@click.option("-q", "--quiet", is_flag=True, help="Print only what goes wrong.")
@click.option("-v", "--verbose", is_flag=True, help="Print a line when each job starts and ends.")
@click.option("--detach", is_flag=True, help="Go on in the background.")
@click.option("--json", "as_json", is_flag=True, help="Print a dry run as JSON.")
def run(arguments: tuple[str, ...], script_words: ScriptWords, **given: Any) -> int:
    """Run whatever is out of date.

    FILE is a Python workflow (workflow.py by default), a Snakefile, batch scripts, an HTCondor
    submit or DAG file, a list of commands with one a line, or - for a list on standard input.
    A TARGET is a file, a rule or a job.

    A batch script gets the ARGUMENTs, and takes the options of sbatch, such as --array=1-9.
    """
    typed = sys.argv[1:]  # loading a workflow changes them
    modes = [name for name in ("dry_run", "touch", "detach") if given[name]]
    if len(modes) > 1:
        flags = " and ".join("--" + name.replace("_", "-") for name in modes)
        raise click.UsageError(f"{flags} do not go together.")
    if given["controller"] and given["detach"]:
        raise click.UsageError("--controller returns by itself. Leave out --detach.")
    if given["as_json"] and not given["dry_run"]:
        raise click.UsageError("--json goes with --dry-run. For a run, use --events FILE.")
    options = launch.read_options(
        resources=dict(split_setting(text, "--resource") for text in given["resource"]),
        site_options=read_site_options(given["site_options"]),
        set_resources=given["set_resources"],
        cache=given["cache"],
        on=given["on"],
        disk=given["disk"],
        order=given["order"],
        pilots=given["pilots"],
        local_cores=given["local_cores"],
        submit_all=given["submit_all"],
        controller=given["controller"] or "",
        keep=given["keep"],
        remake=given["remake"],
        policy={name: given[name] or None for name in ("retries", "on_failure", "enforce_memory")},
        notify={name: given[name] for name in ("user_log", "events")},
        **{
            name: given[name]
            for name in ("cores", "memory", "force", "keep_going", "wait", "output_wait", "grace")
        },
    )
    let_go = None
    if given["detach"]:
        from jobyard.cli.detach import detach

        let_go = detach()

    def on_begin() -> None:
        if source.file == STDIN:
            sources.keep_standard_input(blueprint)
        if let_go:
            let_go()

    with launch.without_collection():
        source, blueprint = sources.from_arguments(
            arguments,
            given["settings"],
            given["config_files"],
            options,
            given["snakemake"],
            script_words,
        )
        switches = {
            name: given[name] for name in ("dry_run", "touch", "quiet", "verbose", "as_json")
        }
        try:
            start = partial(
                launch.launch, source=source, options=options, live=not let_go, on_begin=on_begin
            )
            if not given["until"]:
                return start(blueprint, **switches)[0]
            from jobyard.cli.until import run_until

            is_single = bool(modes or given["submit_all"] or given["controller"])
            return run_until(
                given["until"], source, blueprint, lambda one: start(one, **switches)[0], is_single
            )
        except Unanswered as error:
            commands = _again(typed, "--keep"), _again(typed, "--remake")
            raise Unanswered(error.questions, *commands) from None


def _again(words: list[str], answer: str) -> str:
    """The command that was typed, as a real run with this answer."""
    end = words.index("--") if "--" in words else len(words)
    dropped = "-n", "--dry-run", "--json", "--keep", "--remake"
    own = [word for word in words[:end] if word not in dropped]
    own = [re.sub(r"^(-[kq]*)n", r"\1", word) for word in own]  # as in -nq
    return shlex.join(["jobyard", *own, answer, *words[end:]])
