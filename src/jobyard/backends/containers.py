"""Scripts for back ends that run a submission in a container."""

from __future__ import annotations

from typing import Final

WORK_FOLDER: Final = "JOBYARD_WORK_FOLDER"  # with `storage`: where the job's folder is made

# Where a job's image has no Jobyard, a second container runs the submission's script with this
# variable set, and stages the files. The job's own container, the guest, runs `GUEST`. They share a
# working folder.
HAS_GUEST: Final = "JOBYARD_HAS_GUEST"
GATE: Final = ".jobyard-gate"  # a pipe, which the guest holds open for as long as it lives
NO_GATE: Final = 125  # its exit code if it cannot
START: Final = ".jobyard-start"
_OVER: Final = ".jobyard-over"
GUEST: Final = f"""mkfifo -m 666 {GATE}.new && exec 9<>{GATE}.new && mv {GATE}.new {GATE}
[ -p {GATE} ] || exit {NO_GATE}
until [ -e {START} ]; do [ ! -e {_OVER} ] || exit 0; sleep 0.2 || sleep 1; done
exec sh {START}"""

_INIT: Final = f"""trap 'kill "$!" 2>/dev/null || exit 143' TERM
sh -c "$1" &
while wait "$!"; status=$?; kill -0 "$!" 2>/dev/null; do :; done
[ -z "${{{HAS_GUEST}:-}}" ] || : >{_OVER}
exit "$status"
"""


def container_command(script: str) -> list[str]:
    """Wrap a script in a shell that passes on TERM, which a container's first process ignores."""
    return ["sh", "-c", _INIT, "jobyard", script]
