"""Print the summary at the end of a run."""

from __future__ import annotations

import shlex
import signal
import sys
from typing import Final

from jobyard.cli import console
from jobyard.cli.console import write_to_log
from jobyard.control.options import Summary
from jobyard.model.errors import abridge, count
from jobyard.model.records import Attempt, JobRecord, State
from jobyard.model.units import format_duration

MOST_SHOWN: Final = 20


def print_summary(summary: Summary, *, quiet: bool) -> None:
    """Say how the run has ended. A reader that has gone does not change its exit status."""
    try:
        _print_summary(summary, quiet)
        sys.stdout.flush()
    except BrokenPipeError:
        write_to_log()


def _print_summary(summary: Summary, quiet: bool) -> None:
    counts, total = summary.counts, sum(summary.counts.values())
    took = format_duration(summary.seconds)
    if not summary.exit_status and not summary.troubled:
        if quiet:
            return
        if not summary.ran:
            console.say(console.nothing_to_do(total))
        else:
            rest = f"; {total - summary.ran:,} needed no run" if total > summary.ran else ""
            hits = f", {summary.cache_hits:,} from the cache" * bool(summary.cache_hits)
            console.say(f"Ran {count(summary.ran, 'job')} in {took}{hits}{rest}.")
        return
    shown = [one for one in summary.troubled if one[0].state is not State.CANCELLED]
    print_troubled(shown)
    tally = console.describe_counts((state, counts.get(state, 0)) for state in reversed(State))
    console.warn(f"\nStopped after {took}: {tally}.")
    if held := [record.id for record, _ in shown if record.state is State.HELD]:
        which = shlex.quote(held[0]) if len(held) == 1 else "--all"
        console.warn(
            f"Held: {abridge(held)}. Release with `jobyard release {which}` (which can also "
            "change resources) and run again, or run with --wait."
        )
    if summary.halted and summary.exit_status == 1 and not summary.troubled:
        console.warn(f"It stopped because {summary.halted}.")  # another run has that job now
    if counts.get(State.FAILED) and summary.halted and counts.get(State.WAITING):
        console.warn("With --keep-going, jobs that do not depend on a failed one go on.")
    if not held and not summary.handed_over and counts.get(State.DONE, 0) < total:
        console.warn("Run the same command again to go on from here.")


def print_troubled(jobs: list[tuple[JobRecord, Attempt | None]]) -> None:
    from jobyard.queries.troubles import each_kind_first

    attempts = {record.id: attempt for record, attempt in jobs}
    for record in each_kind_first((record for record, _ in jobs), MOST_SHOWN):
        console.warn("\n" + describe_trouble(record, attempts[record.id]))
    if len(jobs) > MOST_SHOWN:
        console.warn(f"\n... and {len(jobs) - MOST_SHOWN:,} more; see `jobyard status --all`.")


def describe_trouble(record: JobRecord, attempt: Attempt | None) -> str:
    """Show a failed or held job in full: its reason, command and output."""
    from jobyard.queries import excerpts
    from jobyard.store import logs

    lines = [f"{record.state.upper()} {record.id}: {record.reason}"]
    if attempt:
        command, name = excerpts.of_command(attempt, 10, 10), shlex.quote(record.id)
        lines.append("  command: " + str(command).replace("\n", "\n           "))
        if command.hidden:
            lines.append(f"  `jobyard history --json {name}` has all of the command.")
        if attempt.outcome and "outlived the command" in attempt.outcome.detail:
            lines.append(
                "  Make the command end that process or `wait` for it, or raise --output-wait."
            )
        elif attempt.outcome and attempt.outcome.cause == "missing_output":
            lines.append(
                "  Make the command write each declared output, or correct the declaration. "
                "On a slow file system, raise --output-wait."
            )
        if attempt.outcome and attempt.outcome.exit_code == 128 + signal.SIGPIPE:
            way = "start the command with `set +o pipefail;`"
            way = "give the rule success_codes=[141]" if attempt.order.pipes else way
            lines.append(
                f"  A pipe fails if its reader, such as head, stops early. To allow that, {way}."
            )
        output, whole = str(excerpts.of_output(attempt, 5, 10)), f"`jobyard logs {name}`"
        if "\0" in output:
            lines.append(f"  Its output is not text; {whole} has it.")
        elif output:
            lines.append(f"  output ({whole} has all):")
            lines.append(console.indented(output, "  | "))
        for path, end in logs.log_ends(attempt, is_latest=True).items():
            lines += f"  end of {path}:", console.indented(end, "  | ")
        if attempt.aside:
            lines.append(f"  Its partial outputs are in {attempt.aside}.")
    return "\n".join(lines)
