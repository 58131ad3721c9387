"""What a worker learns of its allocation, on systems that no testbed has."""

import os

import pytest

from jobyard.system import kernel, machine
from jobyard.system.offer import find_offer

STEP = "/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_batch"


@pytest.mark.parametrize(
    "files",
    [
        {
            "/proc/self/cgroup": f"0::{STEP}/user/task_0\n",
            f"/sys/fs/cgroup{STEP}/user/task_0/memory.max": "max\n",
            f"/sys/fs/cgroup{STEP}/user/memory.max": "5000\n",
            f"/sys/fs/cgroup{STEP}/memory.max": "7000\n",
            "/sys/fs/cgroup/system.slice/cpu.max": "50000 100000\n",
        },
        {
            "/proc/self/cgroup": "4:memory:/slurm/job_7/task_0\n2:cpu,cpuacct:/a/b\n0::/\n",
            "/sys/fs/cgroup/memory/slurm/job_7/memory.limit_in_bytes": "5000\n",
            "/sys/fs/cgroup/cpu/a/b/cpu.cfs_quota_us": "-1\n",
            "/sys/fs/cgroup/cpu/a/cpu.cfs_quota_us": "100000\n",
            "/sys/fs/cgroup/cpu/a/cpu.cfs_period_us": "100000\n",
        },
    ],
)
def test_the_limits_of_control_groups_above_ours_count(monkeypatch, files):
    monkeypatch.setattr(kernel, "_read", lambda path: files.get(path, ""))
    assert (machine.cores(), machine.memory()) == (1, 5000)
    assert kernel.has_own_control_group()


def test_openpbs_gives_its_cores_in_a_variable_and_its_time_through_qstat(tmp_path, monkeypatch):
    (tmp_path / "nodes").write_text("n1\n")
    (tmp_path / "qstat").write_text("#!/bin/sh\necho '    Resource_List.walltime = 100:00:00'")
    (tmp_path / "qstat").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("PBS_NODEFILE", f"{tmp_path}/nodes")
    monkeypatch.setenv("PBS_JOBID", "7.server")
    monkeypatch.setenv("NCPUS", "16")
    offer = find_offer()
    assert (offer.cores, round(offer.lifetime / 3600)) == (16, 100)
