"""The closing words of a run."""

from __future__ import annotations

import shlex
import signal
from typing import Final

from jobyard.cli import console
from jobyard.control.options import Summary
from jobyard.control.queries import logs
from jobyard.model.errors import abridge, count
from jobyard.model.records import Attempt, JobRecord, State
from jobyard.model.units import format_duration

_MOST_SHOWN: Final = 20
_LONGEST_COMMAND: Final = 2000


def print_summary(summary: Summary, *, quiet: bool) -> None:
    counts, total = summary.counts, sum(summary.counts.values())
    took = format_duration(summary.seconds)
    if not summary.exit_status and not summary.troubled:
        if quiet:
            return
        if not summary.ran:
            console.say(console.nothing_to_do(total))
        else:
            rest = f"; {total - summary.ran:,} needed no run" if total > summary.ran else ""
            console.say(f"Ran {count(summary.ran, 'job')} in {took}{rest}.")
        return
    shown = [one for one in summary.troubled if one[0].state is not State.CANCELLED]
    for record, attempt in shown[:_MOST_SHOWN]:
        console.warn("\n" + _trouble(record, attempt))
    if len(shown) > _MOST_SHOWN:
        console.warn(f"\n... and {len(shown) - _MOST_SHOWN:,} more; see `jobyard status --all`.")
    tally = console.describe_counts((state, counts.get(state, 0)) for state in reversed(State))
    console.warn(f"\nStopped after {took}: {tally}.")
    if held := [record.id for record, _ in shown if record.state is State.HELD]:
        which = shlex.quote(held[0]) if len(held) == 1 else "--all"
        console.warn(
            f"Held: {abridge(held)}. Release with `jobyard release {which}` (which can also "
            "change resources) and run again, or run with --wait."
        )
    if counts.get(State.FAILED) and summary.halted and counts.get(State.WAITING):
        console.warn("With --keep-going, jobs that do not depend on a failed one go on.")
    if not held and not summary.handed_over and counts.get(State.DONE, 0) < total:
        console.warn("Run the same command again to go on from here.")


def _trouble(record: JobRecord, attempt: Attempt | None) -> str:
    lines = [f"{record.state.upper()} {record.id}: {record.reason}"]
    if attempt:
        command = attempt.order.gist or attempt.order.command
        command = command[:_LONGEST_COMMAND] + " ..." * (len(command) > _LONGEST_COMMAND)
        lines.append("  command: " + command.replace("\n", "\n           "))
        if attempt.outcome and attempt.outcome.cause == "missing_output":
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
        output, whole = logs.tail(attempt), f"`jobyard logs {shlex.quote(record.id)}`"
        if "\0" in output:
            lines.append(f"  Its last output is not text; {whole} has it.")
        elif output:
            lines.append(f"  last output ({whole} has all):")
            lines.append(console.indented(output, "  | "))
        if attempt.aside:
            lines.append(f"  Its partial outputs are in {attempt.aside}.")
    return "\n".join(lines)
