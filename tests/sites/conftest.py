import contextlib
import shlex
import sys
from pathlib import Path

import psutil
import pytest
from support.site_runs import on, watch

SITE = """
[sites.fake]
backend = "cluster"
submit = "fake-submit --name {name} {flags} {script}"
status = "fake-status"
cancel = "fake-cancel {ids}"
array_flag = "--array {size}"
task_id = "{id}_{task}"
task_variable = "FAKE_TASK"
after_flag = "--after {after}"
memory_flag = "--memory {memory_mb}"
time_flag = "--time {seconds}"
busy_pattern = "too many"
submit_rate = 20
poll = 1
"""


@pytest.fixture
def queue(project, tmp_path):
    """The state folder of a fake scheduler, which the project knows as the site `fake`."""
    queue = tmp_path / "queue"
    queue.mkdir()
    program = [sys.executable, "-IS", str(Path(__file__).with_name("fake_scheduler.py"))]
    for verb in "submit", "status", "cancel":
        (queue / f"fake-{verb}").write_text(f'#!/bin/sh\nexec {shlex.join(program)} {verb} "$@"\n')
        (queue / f"fake-{verb}").chmod(0o755)
    project.env |= {"FAKE_QUEUE": str(queue), "PATH": f"{queue}:{project.env['PATH']}"}
    watch(project, "fake-submit", "fake-status", "fake-cancel")
    project.write("jobyard.toml", SITE)
    yield queue
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("FAKE_QUEUE") == str(queue):
                process.kill()


@pytest.fixture
def site(queue):
    return on("fake")
