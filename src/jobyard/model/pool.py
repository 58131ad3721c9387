"""A pool of fast storage, as `[pools.NAME]` describes it."""

from __future__ import annotations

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


class Pool(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    path: str
    capacity: Size
    granularity: Size = Size(1)
    default: bool = False
    node_local: bool = False
    ahead: int = 10  # jobs of one run that may be staged before they start
    transfers: int = 4  # of those, how many are copied at once
    threads: int = 4  # files that one job copies at once
    validate_timeout: Duration = Duration(300)
    stage_in_timeout: Duration = Duration(86400)
    stage_out_timeout: Duration = Duration(86400)
    other_timeout: Duration = Duration(300)
    sweep_interval: Duration = Duration(300)
    allow_users: tuple[str, ...] = ()
    deny_users: tuple[str, ...] = ()
    user_limit: Size | None = None
    user_limits: dict[str, Size] = {}
    account_limit: Size | None = None
    account_limits: dict[str, Size] = {}
    account: str = ""  # for jobs whose site names none
    private: bool = True
    commands: SiteCommands = SiteCommands()

    def rounded(self, size: int) -> int:
        return -(-size // self.granularity) * self.granularity

    def admits_user(self, user: str) -> bool:
        return user not in self.deny_users and (not self.allow_users or user in self.allow_users)

    def limit(self, kind: str, name: str) -> int | None:
        """`kind` is user or account."""
        if kind == "user":
            return self.user_limits.get(name, self.user_limit)
        return self.account_limits.get(name, self.account_limit) if name else None
