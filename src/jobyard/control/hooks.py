"""Commands and functions that run in the controller when a run starts and ends."""

from __future__ import annotations

import inspect
import os
import subprocess
from collections.abc import Iterable, Mapping

from jobyard.formats.user_code import blame
from jobyard.model.job import Hook
from jobyard.model.outcome import signal_name
from jobyard.model.records import State
from jobyard.system.processes import BASH


def run_hooks(moment: str, hooks: Iterable[Hook], counts: Mapping[State, int]) -> str:
    """Run the hooks in order. Stops at the first that fails, and says how it did."""
    numbers = {state.value: counts.get(state, 0) for state in State}
    for hook in hooks:
        if isinstance(hook, str):
            variables = {f"JOBYARD_{name.upper()}": str(n) for name, n in numbers.items()}
            status = subprocess.call(
                [*BASH, "-c", "--", hook], stdin=subprocess.DEVNULL, env=os.environ | variables
            )
            if status < 0:
                return f"the {moment} hook `{hook}` was killed by {signal_name(-status)}"
            if status:
                return f"the {moment} hook `{hook}` ended with exit code {status}"
            continue
        try:
            hook(*[numbers][: len(inspect.signature(hook).parameters)])
        except SystemExit as stop:
            if stop.code:
                return f"the {moment} hook called sys.exit({stop.code!r})"
        except Exception as error:
            failure = blame(error, "")
            return f"the {moment} hook failed at {failure.place}: {failure.problem}"
    return ""
