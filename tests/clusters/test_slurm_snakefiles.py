"""Snakefiles on a real Slurm."""

from support.pilot_runs import journals, with_pilots
from support.site_runs import PATIENCE, on
from support.snakefiles import survives_being_killed


def test_a_snakefile_survives_being_killed_on_pilots(project):
    survives_being_killed(project, *with_pilots("slurm", pilot_cores=4), seconds=PATIENCE)
    started = [one for each in journals(project).values() for one in each if "job" in one]
    assert {"plain", "python", "split"} <= {one["job"] for one in started}


def test_resources_groups_and_local_rules_reach_slurm(project):
    project.write(
        "Snakefile",
        """
localrules: here
rule here:
    input: "sized", "b.1", "b.2"
    output: "here"
    threads: 8
    shell: "echo {threads} ${{SLURM_JOB_ID:-none}} > {output}"
rule sized:
    output: "sized"
    threads: 3
    resources: mem_mb=lambda w, attempt: 524 * attempt, runtime=4, slurm_partition="short"
    run:
        shell("squeue -h -j $SLURM_JOB_ID -o '%P %C %m %l {threads}' > {output}")
rule a:
    output: "a.{n}"
    group: "pair"
    resources: mem_mb=100
    shell: "echo $SLURM_JOB_ID > {output}"
use rule a as b with:
    input: "a.{n}"
    output: "b.{n}"
""",
    )
    project.run(*on("slurm"), seconds=PATIENCE)
    assert project.read("here") == "1 none\n"
    assert project.read("sized") == "short 3 524M 4:00 3\n"
    ids = [project.read(name) for name in ("a.1", "b.1", "a.2", "b.2")]
    assert ids[0] == ids[1] != ids[2] == ids[3]
