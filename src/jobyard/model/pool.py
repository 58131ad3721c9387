"""A pool of fast storage, as `[pools.NAME]` describes it."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from jobyard.model.tables import Duration, Size


class SiteCommands(Struct, frozen=True, omit_defaults=True):
    """Shell commands that stand in for Jobyard's own steps."""

    validate: str = ""
    create: str = ""
    destroy: str = ""
    start_stage_in: str = ""
    stop_stage_in: str = ""
    start_stage_out: str = ""
    stop_stage_out: str = ""
    state: str = ""
    status: str = ""


class Terms(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The settings that are the same for all users of a pool."""

    capacity: Size
    granularity: Size = Size(1)
    on_overrun: Literal["report", "end"] = "report"
    allow_users: tuple[str, ...] = ()
    deny_users: tuple[str, ...] = ()
    user_limit: Size | None = None
    user_limits: dict[str, Size] = {}
    account_limit: Size | None = None
    account_limits: dict[str, Size] = {}


class Pool(Terms, frozen=True, kw_only=True):
    name: str
    path: str
    defined_in: str = ""  # the settings file that gives its capacity
    read_at: float = 0.0  # when that was read
    default: bool = False
    node_local: bool = False
    share_inputs: bool = True  # between the jobs on a node, if it is node-local
    ahead: int = 10  # jobs of one run that may be staged before they start
    transfers: int = 4  # of those, how many are copied at once
    threads: int = 4  # files that one job copies at once
    validate_timeout: Duration = Duration(300)
    stage_in_timeout: Duration = Duration(86400)
    stage_out_timeout: Duration = Duration(86400)
    other_timeout: Duration = Duration(300)
    sweep_interval: Duration = Duration(300)
    account: str = ""  # for jobs whose site names none
    private: bool = True
    commands: SiteCommands = SiteCommands()

    def rounded(self, size: int) -> int:
        return -(-size // self.granularity) * self.granularity

    def admits_user(self, user: str) -> bool:
        return user not in self.deny_users and (not self.allow_users or user in self.allow_users)

    def limit(self, kind: str, name: str) -> int | None:
        """The most space that one holder may have. `kind` is user or account."""
        if kind == "user":
            return self.user_limits.get(name, self.user_limit)
        return self.account_limits.get(name, self.account_limit) if name else None
