import subprocess

import pytest
from support.project import until
from support.sweeps import Sweeps, standings, statuses, sweep, troubles


@pytest.fixture
def site():
    return "--on", "slurm", "-o", "poll=2"


class TestSweeps(Sweeps):
    faulty, resources = ("n2", "n2"), ("n1", "n2", "n3")

    @pytest.mark.exclusive
    def test_a_drained_node_is_unreached(self, project, site, as_root):
        as_root("node", "n3", "drain")
        try:
            self.check_drained(project, site, "n3")
        finally:
            as_root("node", "n3", "resume")


def test_a_partitions_samples_take_turns_and_gpus_are_looked_for(project, site):
    project.write("bin/nvidia-smi", '#!/bin/sh\necho "GPU 0: $CUDA_VISIBLE_DEVICES"\n')
    (project / "bin/nvidia-smi").chmod(0o755)
    project.env["PATH"] = f"{project / 'bin'}:{project.env['PATH']}"
    arguments = "gpu", *site, "--by", "partition", "-o", "partition=short", "-r", "0.5"
    cells = [cell for _ in range(2) for cell in sweep(project, *arguments)["results"]]
    assert [cell["resource"] for cell in cells] == ["short"] * 2
    assert sorted(one["node"] for cell in cells for one in cell["samples"]) == ["n1", "n2"]
    assert all(cell["output"] in ("GPU 0: 0", "GPU 0: 1") for cell in cells)


@pytest.mark.exclusive
def test_a_busy_node_a_missing_input_and_a_node_that_was_set_aside(project, site):
    hog = ["sbatch", "--parsable", "-o/dev/null", "-wn1", "--exclusive", "--wrap=sleep 200"]
    job = subprocess.check_output(hog, text=True).strip()
    try:
        until(lambda: "R" in subprocess.check_output(["squeue", "-hj", job, "-o%t"], text=True))
        project.write("tests/lacking/x.sub", "executable = /bin/cat\ninput = gone.h5\nqueue\n")
        project.write("tests/refused/x.sh", "#!/bin/sh\n#SBATCH --account=nobody\ntrue\n")
        project.jobyard("nodes", "exclude", "n3", *site[:2])
        tests = "software,clock,lacking,refused"
        report = sweep(project, tests, *site, "--max-idle", "12s", expect=1)
    finally:
        subprocess.run(["scancel", job], check=True)
    assert troubles(report) == {
        **{("n1", test): "unreached" for test in ("software", "clock")},
        **{(node, test): "error" for node in ("n1", "n2") for test in ("lacking", "refused")},
    }
    assert statuses(report)["n2", "software"] == "pass" and report["skipped"] == ["n3"]
    assert standings(project) == {"n3": "excluded"}
    until(lambda: not subprocess.check_output(["squeue", "-h", "--me"]))


def test_a_test_on_two_nodes_blames_only_the_bad_one(project, site):
    header = "#!/bin/bash\n#SBATCH -N 2 --ntasks-per-node=1 -t 1\n"
    project.write("tests/pair/t.sh", header + "srun sh -c 'test $SLURMD_NODENAME != n1'\n")
    report = sweep(project, "pair", *site, expect=1)
    assert troubles(report) == {("n1", "pair"): "fail"} and len(report["results"]) == 3
    assert standings(project) == {"n1": "suspect"}


@pytest.mark.exclusive
def test_a_sweep_keeps_to_what_the_options_allow(project, site, as_root):
    def swept(*options):
        return {node for node, _ in statuses(sweep(project, "software", *site, *options))}

    assert swept("-o", "extra=--exclude=n[1-2]") == {"n3"}
    as_root("reserve", "mine", "n2")
    try:
        assert swept("-o", "reservation=mine") == {"n2"}
    finally:
        as_root("unreserve", "mine")
