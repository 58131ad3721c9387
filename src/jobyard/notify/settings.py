"""The `[notify]` table of jobyard.toml."""

from __future__ import annotations

from enum import StrEnum

from msgspec import Struct

from jobyard.model.tables import Duration

PASSWORD_VARIABLE = "JOBYARD_SMTP_PASSWORD"


class When(StrEnum):
    NEVER = "never"
    ERROR = "error"
    EACH = "each"
    END = "end"


class NotifySettings(Struct, frozen=True, kw_only=True):
    events: str = ""  # the path of a JSON Lines stream
    user_log: str = ""  # the path of an HTCondor user log
    mail: tuple[str, ...] = ()
    urls: tuple[str, ...] = ()  # for Apprise; ${NAME} is taken from the environment
    when: tuple[When, ...] = (When.ERROR, When.END)  # for mail and urls; files get everything
    interval: Duration = Duration(900)  # the least time between messages to one recipient
    smtp_host: str = "localhost"
    smtp_port: int | None = None  # 587 with STARTTLS, else 25
    smtp_user: str = ""
    smtp_sender: str = ""
    smtp_starttls: bool | None = None  # on, unless the host is this machine and there is no user
