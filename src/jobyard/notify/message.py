"""Put any number of events into one message of bounded length."""

from __future__ import annotations

import hashlib
import heapq
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from jobyard.model.errors import count
from jobyard.model.event import Event, EventKind
from jobyard.model.outcome import Outcome
from jobyard.model.units import format_duration, format_size
from jobyard.notify.text import one_line

TROUBLE = frozenset({EventKind.FAILED, EventKind.HELD, EventKind.REMOVED, EventKind.RUN_FAILED})
_IN_FULL = 5
_MOST_GROUPS = 12
_OUTPUT_LINES = 10
_WIDTH = 300


class NoticeText(Struct, frozen=True):
    id: str  # the same for the same events
    subject: str
    body: str
    troubled: bool


def is_trouble(event: Event) -> bool:
    """Whether the event is a failure, hold or removal that the user did not ask for."""
    return event.kind in TROUBLE and not event.by_user


def compose(title: str, events: Sequence[Event]) -> NoticeText:
    """Write the message. What matters most comes first, as chat services cut long ones short."""
    identity = _identify(title, events)
    shown = heapq.nsmallest(_IN_FULL, events, key=lambda e: (bool(e.job), not is_trouble(e)))
    sections = [_in_full(event) for event in shown]
    if len(events) > 1:
        span = f"{count(len(events), 'event')}, from {events[0].id} to {events[-1].id}"
        sections = [[f"Digest {identity}: {span}"], _groups(events), *sections]
    if rest := len(events) - len(shown):
        sections.append([f"{rest:,} more not shown; `jobyard history` lists every attempt."])
    paragraphs = ("\n".join(one_line(line, _WIDTH) for line in lines) for lines in sections)
    return NoticeText(
        id=identity,
        subject=one_line(f"[{one_line(title, 60)}] {_summary(events)}", 160),
        body="\n\n".join(filter(None, paragraphs)) + "\n",
        troubled=any(map(is_trouble, events)),
    )


def _identify(title: str, events: Iterable[Event]) -> str:
    # Two projects may have the same event ids, and mailboxes drop a repeated Message-ID.
    digest = hashlib.sha256(ascii(title).encode())
    for event in events:
        digest.update(f"\n{event.id} {event.time}".encode())
    return digest.hexdigest()[:24]


def _summary(events: Sequence[Event]) -> str:
    if len(events) == 1:
        return _headline(events[0])
    if runs := [event for event in events if not event.job]:
        return _headline(runs[-1])
    return f"jobs: {_tally(Counter(str(event.kind) for event in events))}"


def _headline(event: Event) -> str:
    if not event.job:
        headline = f"run {event.run} {event.kind.removeprefix('run_')}"
        return f"{headline}: {jobs}" if (jobs := _tally(event.counts)) else headline
    return f"{one_line(event.job, 80)} {_verdict(event)}"


def _verdict(event: Event) -> str:
    """Say how a job ended, without details, so that jobs that ended alike can be grouped."""
    if not event.outcome or event.kind is EventKind.DONE:
        return event.kind
    cause = Outcome(event.outcome.cause, event.outcome.exit_code, event.outcome.signal)
    return f"{event.kind} ({cause})"


def _tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {state}" for state, number in counts.items() if number)


def _groups(events: Iterable[Event]) -> list[str]:
    groups = Counter((not is_trouble(e), e.rule, _verdict(e)) for e in events if e.job)
    ranked = sorted(groups.items(), key=lambda item: (item[0][0], -item[1]))
    lines = [
        f"{number:>9,}  {one_line(rule, 80)} {verdict}"
        for (_, rule, verdict), number in ranked[:_MOST_GROUPS]
    ]
    if others := sum(number for _, number in ranked[_MOST_GROUPS:]):
        lines.append(f"{others:>9,}  with other rules or causes")
    return lines


def _in_full(event: Event) -> list[str]:
    facts = {
        "event": event.id,
        "time": time.strftime("%Y-%m-%d %H:%M:%S %z", time.localtime(event.time)),
        "reason": event.reason,
        "outcome": event.outcome,
        "attempt": event.attempt,
        "node": event.node,
        "used": event.outcome and _used(event.outcome),
        "command": event.command,
    }
    lines = [_headline(event), *(f"  {name}: {fact}" for name, fact in facts.items() if fact)]
    if output := event.output.splitlines()[-_OUTPUT_LINES:]:
        lines += ["  last output:", *(f"    {line}" for line in output)]
    return lines


def _used(outcome: Outcome) -> str:
    if not outcome.wall:
        return ""
    cpu = format_duration(outcome.user_cpu + outcome.system_cpu)
    memory = f", {format_size(outcome.peak_memory)} of memory" if outcome.peak_memory else ""
    return f"{format_duration(outcome.wall)}, {cpu} of CPU{memory}"
