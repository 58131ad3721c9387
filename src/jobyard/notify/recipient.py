"""A channel that a person reads, and that therefore hears only what `when` asks for."""

from __future__ import annotations

from jobyard.model.event import Event, EventKind
from jobyard.notify.channel import Channel
from jobyard.notify.message import TROUBLE, is_trouble
from jobyard.notify.settings import NotifySettings, When

_KINDS = {
    When.ERROR: TROUBLE,
    When.EACH: {EventKind.DONE, EventKind.FAILED, EventKind.HELD, EventKind.REMOVED},
    When.END: {EventKind.RUN_SUCCEEDED, EventKind.RUN_FAILED},
}


class Recipient(Channel):
    def __init__(self, name: str, settings: NotifySettings, title: str) -> None:
        self.name = name
        self.title = title
        self.interval = settings.interval
        self.kinds = frozenset(kind for when in settings.when for kind in _KINDS[when])
        self._when = settings.when

    def wants(self, event: Event) -> bool:
        return any(asks_for(when, event) for when in self._when)


def asks_for(when: When, event: Event) -> bool:
    return is_trouble(event) if when is When.ERROR else event.kind in _KINDS[when]
