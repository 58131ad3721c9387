"""Any scheduler that has a DRMAA 1.0 library."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jobyard.backends import drmaa_call
from jobyard.backends.base import (
    Busy,
    Phase,
    Refused,
    Report,
    Submission,
    Survey,
    Ticket,
    Unavailable,
)
from jobyard.backends.commands import CommandBackend, complaint, job_name, script_path
from jobyard.backends.templates import (
    GRID_ENGINE_FLAGS,
    Flags,
    check_flags,
    check_gpus,
    request_flags,
    task_script,
    with_preset,
)
from jobyard.backends.transport import LocalTransport, Transport
from jobyard.model.errors import JobyardError
from jobyard.model.resources import Resources

# Grid Engine's library pulls in jemalloc, which ctypes cannot load without this.
_TUNABLE = "glibc.rtld.optional_static_tls=8192"
_PHASES = {
    "queued_active": Phase.QUEUED,
    "system_on_hold": Phase.QUEUED,  # as when it waits for its parents
    "user_on_hold": Phase.HELD,
    "user_system_on_hold": Phase.HELD,
    "done": Phase.ENDED,
    "failed": Phase.ENDED,
    "absent": Phase.ABSENT,
}
_REFUSALS = re.compile(r"DeniedByDrm|Authorization|Invalid(Attribute|Argument)|Conflicting")
_REMEDIES = {
    "NoPackage": "Install it with: pip install 'jobyard[drmaa]'",
    "NoLibrary": "Set DRMAA_LIBRARY_PATH, or the site's `library`, to the path of libdrmaa.so.",
}


class DrmaaOptions(Flags, frozen=True):
    preset: Literal["gridengine", "none"] = "gridengine"
    library: str = ""
    largest_array: int = 1000

    def completed(self) -> DrmaaOptions:
        return with_preset(self, GRID_ENGINE_FLAGS if self.preset == "gridengine" else {})


class DrmaaBackend(CommandBackend[DrmaaOptions]):
    options_type = DrmaaOptions
    passes_environment = True

    def __init__(self, options: DrmaaOptions, transport: Transport) -> None:
        super().__init__(options, transport)
        self.has_dependencies = bool(options.completed().after_flag)

    def check(self) -> None:
        if not isinstance(self.transport, LocalTransport):
            raise JobyardError(
                "DRMAA works only on the machine where Jobyard runs",
                "Remove `host`, or use the cluster back end.",
            )
        check_flags(self.options.completed())
        answer = self._call("load")
        if error := answer.get("error"):
            raise JobyardError(f"cannot load DRMAA: {answer['text']}", _REMEDIES[error])

    def check_request(self, resources: Resources, options: DrmaaOptions) -> None:
        super().check_request(resources, options)
        check_flags(options.completed())
        check_gpus(options.completed(), resources)

    def largest_submission(self) -> int:
        return max(1, self.options.largest_array) if self.options.completed().task_variable else 1

    def submit(self, submission: Submission[DrmaaOptions]) -> list[str]:
        options = submission.options.completed()
        parents = [native_id.partition(".")[0] for native_id in submission.after]
        native = request_flags(options, submission.resources, parents)
        if options.preset == "gridengine":
            native = ["-w", "e", "-r", "n", "-V", "-shell", "no", *native]
        self.write(script_path(submission), task_script(options, submission))
        record = _record_path(submission.spool, submission.token)
        answer = self._call(
            "submit",
            script=script_path(submission),
            name=job_name(submission),
            size=submission.size,
            native=shlex.join(native),
            record=record,
        )
        if "error" in answer and not os.path.exists(record):
            if answer["error"] == "TryLaterException":
                raise Busy(answer["text"])
            if _REFUSALS.match(answer["error"]):
                raise Refused(answer["text"])
        return list(_result(answer))

    def poll(self, tickets: Sequence[Ticket]) -> Mapping[Ticket, Report]:
        states = _result(self._call("states", ids=[ticket.native_id for ticket in tickets]))
        return {
            ticket: Report(_PHASES.get(state, Phase.RUNNING), reason=state.replace("_", " "))
            for ticket in tickets
            if (state := states[ticket.native_id]) != "undetermined"
        }

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        _result(self._call("terminate", ids=[ticket.native_id for ticket in tickets]))

    def find(self, token: str, submitted: float, spool: str) -> Mapping[int, str]:
        ids = json.loads(self.read(_record_path(spool, token)) or "[]")
        if ids:  # the submission may have been cut short before it let them go
            _result(self._call("release", ids=ids))
        return dict(enumerate(ids))

    def survey(self) -> Survey:
        return Survey()  # DRMAA 1.0 can list neither nodes nor jobs

    def _call(self, action: str, **arguments: Any) -> dict[str, Any]:
        tunables = ":".join(filter(None, [os.environ.get("GLIBC_TUNABLES"), _TUNABLE]))
        settings = [f"GLIBC_TUNABLES={tunables}"]
        if self.options.library:
            settings.append(f"DRMAA_LIBRARY_PATH={self.options.library}")
        # -P: otherwise `import drmaa` would find this file.
        reply = self.run(
            ["env", *settings, sys.executable, "-P", drmaa_call.__file__],
            stdin=json.dumps({"action": action, "arguments": arguments}),
        )
        try:
            return dict(json.loads(reply.stdout.splitlines()[-1]))
        except (IndexError, ValueError):
            raise Unavailable(f"the DRMAA library gave no answer: {complaint(reply)}") from None


def _result(answer: dict[str, Any]) -> Any:
    if "error" in answer:
        raise Unavailable(f"DRMAA: {answer['text']}")
    return answer["result"]


def _record_path(spool: str, token: str) -> str:
    return f"{spool}/{token}.ids"
