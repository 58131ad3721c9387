"""Chat and webhooks, through Apprise."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Sequence

from jobyard.model.errors import JobyardError
from jobyard.model.event import Event
from jobyard.notify.channel import DeliveryError
from jobyard.notify.message import compose
from jobyard.notify.recipient import Recipient
from jobyard.notify.settings import NotifySettings

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_SCHEME = re.compile(r"\s*(\w+)://")
_TRY_IT = "`apprise -vv -b test URL` says why"


class Chat(Recipient):
    """Sends to one URL. Any part of it but the scheme may be a secret, so none is ever shown."""

    def __init__(self, written: str, settings: NotifySettings, title: str) -> None:
        try:
            import apprise
        except ImportError:
            raise JobyardError(
                "urls needs Apprise", "Install it: pip install 'jobyard[apprise]'"
            ) from None
        url = _VARIABLE.sub(_from_environment, written)
        scheme = _SCHEME.match(url)
        service = apprise.Apprise.instantiate(url)
        if scheme is None or service is None:
            which = f"number {settings.urls.index(written) + 1}"
            raise JobyardError(
                f"urls: Apprise cannot use {which}" + (f" ({scheme[1]}://)" if scheme else ""),
                f"For a plain webhook, write jsons://HOST/PATH. Otherwise, {_TRY_IT}.",
            )
        if service.overflow_mode == apprise.OverflowMode.UPSTREAM:
            # A service that refuses a long message would refuse it for ever.
            service.overflow_mode = apprise.OverflowMode.TRUNCATE
        self._service = service
        # Of the URL as written, so that a renewed token in the environment inherits the backlog.
        mark = hashlib.sha256(os.fsencode(written)).hexdigest()[:8]
        super().__init__(f"url:{scheme[1].lower()}:{mark}", settings, title)

    def send(self, events: Sequence[Event]) -> None:
        from apprise import NotifyFormat, NotifyType

        message = compose(self.title, events)
        try:
            # Apprise.notify would use a pool of threads that the process waits for at exit.
            taken = self._service.notify(
                title=message.subject,
                body=message.body,
                body_format=NotifyFormat.TEXT,
                notify_type=NotifyType.FAILURE if message.troubled else NotifyType.SUCCESS,
            )
        except OSError:  # its text may quote the URL
            taken = False
        if not taken:
            raise DeliveryError(f"the service is unreachable or refused the message; {_TRY_IT}")


def _from_environment(variable: re.Match[str]) -> str:
    if value := os.environ.get(variable[1]):
        return value
    raise JobyardError(f"urls: {variable[1]} is not set", "Set it in the environment.")
