"""The public `Workflow`, which can also run itself."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from jobyard.config.lists import flatten
from jobyard.formats.builder import Builder, Handover, blueprint_of
from jobyard.formats.paths import PathLike, as_text
from jobyard.model.errors import JobyardError
from jobyard.model.question import Unanswered
from jobyard.model.records import Source


@dataclass(frozen=True)
class RunResult:
    exit_status: int  # as `jobyard run` would give
    counts: Mapping[str, int]  # jobs by state

    @property
    def ok(self) -> bool:
        return self.exit_status == 0


class RunFailed(SystemExit):
    """Uncaught, it ends a script with the run's exit status and no traceback."""

    def __init__(self, result: RunResult) -> None:
        super().__init__(result.exit_status)
        self.result = result


class Workflow(Builder):
    def run(
        self,
        *targets: PathLike | Iterable[PathLike],
        cores: int | None = None,
        memory: str | int | None = None,
        resources: Mapping[str, int] | None = None,
        set_resources: Mapping[str, Mapping[str, object]] | None = None,
        disk: str | int | None = None,
        order: str = "time",
        cache: PathLike | None = None,
        on: str | None = None,
        site_options: Mapping[str, object] | None = None,
        local_cores: int | None = None,
        pilots: str | int | None = None,
        submit_all: bool = False,
        dry_run: bool = False,
        touch: bool = False,
        force: str | Iterable[str] = (),
        keep: bool = False,
        remake: bool = False,
        keep_going: bool = False,
        retries: int | None = None,
        wait: bool = False,
        quiet: bool = False,
        user_log: PathLike | None = None,
        events: PathLike | None = None,
        check: bool = True,
    ) -> RunResult:
        """Do what `jobyard run` does, in the current folder.

        Unless all went well this raises `RunFailed`. With `check=False` it returns the result
        instead, and raises `JobyardError` for bad input.
        """
        if Builder._loading:
            raise Handover(self)
        from jobyard.cli import common, console, launch

        common.open_missing_streams()

        try:
            options = launch.read_options(
                cores=cores,
                memory=memory,
                resources=resources or {},
                disk=disk,
                order=order,
                cache=cache,
                on=on,
                site_options=site_options,
                local_cores=local_cores,
                pilots=pilots,
                submit_all=submit_all,
                force=flatten(force),
                keep=keep,
                remake=remake,
                keep_going=keep_going,
                wait=wait,
                policy={"retries": retries},
                notify={"user_log": user_log, "events": events},
            )
            source = _this_script(tuple(map(as_text, flatten(targets))))
            source.set_resources = tuple(
                f"{rule}:{key}={value}"
                for rule, values in (set_resources or {}).items()
                for key, value in values.items()
            )
            with launch.without_collection():
                status, counts = launch.launch(
                    blueprint_of(self), source, options, dry_run=dry_run, touch=touch, quiet=quiet
                )
        except JobyardError as error:
            if isinstance(error, Unanswered):
                error = Unanswered(error.questions, "run(..., keep=True)", "run(..., remake=True)")
            if not check:
                raise error from None
            console.error(str(error))
            status, counts = 2, {}
        result = RunResult(status, counts)
        if check and status:
            raise RunFailed(result)
        return result


def _this_script(targets: tuple[str, ...]) -> Source:
    """Only a script that was run directly can be loaded again, for `why` and `graph`."""
    main = sys.modules["__main__"]
    with contextlib.suppress(AttributeError):
        frame = sys._getframe(2)
        if frame.f_globals is vars(main) and main.__file__ and os.path.isfile(main.__file__):
            return Source(main.__file__, targets, script_arguments=tuple(sys.argv[1:]))
    return Source(targets=targets)
