"""Route a run's events to their channels, and deliver them in the background."""

from __future__ import annotations

import os
import time
from collections import defaultdict, deque
from collections.abc import Collection
from typing import TypeVar

from jobyard.model.errors import JobyardError
from jobyard.model.event import Event, EventKind, Notice
from jobyard.notify.channel import Channel
from jobyard.notify.delivery_queue import DeliveryQueue
from jobyard.notify.logfile import LogFile
from jobyard.notify.recipient import asks_for
from jobyard.notify.settings import NotifySettings, When
from jobyard.notify.stream import EventStream
from jobyard.notify.userlog import JobLogs, UserLog

T = TypeVar("T")

_JOB_MAIL = "job_mail"  # to an address that a job names
_FILE_TYPES: dict[str, type[LogFile]] = {kind.prefix: kind for kind in (EventStream, UserLog)}


class Notifier:
    """Delivers notices at least once and in order, on a thread for each channel.

    Call it from one thread. Making one checks the settings and contacts no server.
    """

    def __init__(self, settings: NotifySettings, title: str) -> None:
        self._settings, self._title = settings, title
        channels = [*_recipients(settings, title), *_files(settings)]
        self._channels = {channel.name: channel for channel in channels}
        self._queues: dict[str, DeliveryQueue | None] = {}  # None for a channel that is gone
        self._delivered: deque[int] = deque()
        self._problems: deque[str] = deque()
        self.kinds: frozenset[EventKind] = frozenset(
            kind for channel in channels for kind in channel.kinds
        )

    def route(self, event: Event) -> list[str]:
        """Name the channels that must get this event."""
        names = [name for name, channel in self._channels.items() if channel.wants(event)]
        if (audience := event.audience) and audience.log:
            names.append(JobLogs.name)
        if audience and audience.mail and asks_for(When(audience.when), event):
            names.append(f"{_JOB_MAIL}:{audience.mail}")
        return names

    def is_of_folder(self, channel: str, overridden: Collection[str]) -> bool:
        """Whether a channel comes from the settings files, and not from one run's flags or jobs."""

        return channel in self._channels and channel.partition(":")[0] not in overridden

    def post(self, notices: list[Notice]) -> None:
        """Take committed notices, each once and in order. Never blocks."""
        by_channel: defaultdict[str, list[Notice]] = defaultdict(list)
        for notice in notices:
            by_channel[notice.channel].append(notice)
        for name, owed in by_channel.items():
            if name not in self._queues:
                self._queues[name] = self._open_queue(name)
            if queue := self._queues[name]:
                queue.post(owed)

    def delivered(self) -> list[int]:
        """The numbers of the notices that were delivered since the last call."""
        return _drain(self._delivered)

    def problems(self) -> list[str]:
        """Warnings for the user that are new since the last call."""
        return _drain(self._problems)

    def close(self, timeout: float) -> None:
        """Send everything now. What has not gone after `timeout` seconds stays undelivered."""
        deadline = time.monotonic() + timeout
        queues = [queue for queue in self._queues.values() if queue]
        self._queues.clear()
        for queue in queues:
            queue.start_closing()
        for queue in queues:
            queue.finish_closing(deadline)

    def _open_queue(self, name: str) -> DeliveryQueue | None:
        prefix, _, path = name.partition(":")
        if name in self._channels:
            channel = self._channels[name]
        elif name == JobLogs.name:
            channel = JobLogs()
        elif prefix == _JOB_MAIL:
            from jobyard.notify.mail import Mail

            try:
                channel = Mail(path, self._settings, self._title)
            except JobyardError as error:
                self._problems.append(f"{name}: {error.problem}")
                return None
        elif prefix in _FILE_TYPES:
            channel = _FILE_TYPES[prefix](path)
        else:
            self._problems.append(f"{name}: no longer configured; its notices wait until it is")
            return None
        return DeliveryQueue(channel, self._delivered.extend, self._problems.append)


def _recipients(settings: NotifySettings, title: str) -> list[Channel]:
    channels: list[Channel] = []
    if When.NEVER in settings.when:
        if set(settings.when) != {When.NEVER}:
            raise JobyardError("when: 'never' contradicts the other choices", "Use it alone.")
        return channels
    if settings.mail:
        from jobyard.notify.mail import Mail

        channels += [Mail(address, settings, title) for address in settings.mail]
    if settings.urls:
        from jobyard.notify.chat import Chat

        channels += [Chat(url, settings, title) for url in settings.urls]
    return channels


def _files(settings: NotifySettings) -> list[LogFile]:
    paths = {EventStream: settings.events, UserLog: settings.user_log}
    files = [kind(path) for kind, path in paths.items() if path]
    if len({os.path.realpath(file.path) for file in files}) < len(files):
        raise JobyardError("events and user_log are the same file", "Give each its own.")
    for file in files:
        file.check()
    return files


def _drain(items: deque[T]) -> list[T]:
    return [items.popleft() for _ in range(len(items))]
