"""When a worker on another machine counts as ended."""

import os
import shutil
import time

import pytest

from jobyard.backends.base import Ticket
from jobyard.backends.local import LocalOptions
from jobyard.backends.transport import LocalTransport
from jobyard.backends.workers import WorkersBackend, native_id_of
from jobyard.model.messages import Offer
from jobyard.system.offer import slurm_job
from jobyard.system.process_id import ProcessId

ANSWERS = "echo 'ClusterName   = Ours'"


@pytest.mark.parametrize(
    ("scontrol", "job", "cluster", "ended"),
    [
        (ANSWERS, "8", "ours", True),
        (ANSWERS, "7", "ours", False),
        (ANSWERS, "8", "theirs", False),
        (ANSWERS, "", "", False),
        ("exit 1", "8", "ours", False),
        (None, "8", "ours", False),
    ],
)
def test_only_its_own_queue_ends_it(tmp_path, monkeypatch, scontrol, job, cluster, ended):
    for name, script in ("scontrol", scontrol), ("squeue", "echo JOBID; echo 7"):
        if script:
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
    (tmp_path / "env").symlink_to(shutil.which("env"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", job)
    monkeypatch.setenv("SLURM_CLUSTER_NAME", cluster)
    elsewhere = " ".join(["elsewhere", "boot", *str(ProcessId.of(os.getpid())).split()[2:]])
    deadline = time.time() - 10_000  # it may be frozen, so even this proves nothing
    offer = Offer(1, 0, deadline=deadline, process=elsewhere, slurm_job=slurm_job())
    ticket = Ticket("token", 0, native_id_of(offer), 0.0, str(tmp_path))
    reports = WorkersBackend(LocalOptions(), LocalTransport()).poll([ticket])
    assert (ticket in reports) == ended
