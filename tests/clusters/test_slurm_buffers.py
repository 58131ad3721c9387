"""Pools on a real Slurm, whose nodes each resolve a node-local pool's path for themselves."""

import os

import pytest
from support.pilot_runs import with_pilots
from support.pools import COPY, Pool
from support.project import until
from support.site_runs import PATIENCE, on

from jobyard.pools.ledger_file import FOLDER

pytestmark = pytest.mark.sharedfs


@pytest.mark.parametrize(
    "site", [on("slurm"), with_pilots("slurm", pilot_cores=2)], ids=["direct", "pilots"]
)
def test_node_local_and_shared_pools_and_a_stage_out_repeated_on_its_node(project, tmp_path, site):
    project.env["SERVER"] = str(project / "")
    is_refused = '[ "$JOBYARD_JOB" = "copy[n=0]" -a ! -e $SERVER/mended ]'
    refuses = f"if {is_refused}; then echo no room >&2; exit 1; fi"
    commands = {"start_stage_out": f"{refuses}; {COPY}"}
    Pool(project, tmp_path / "on-{node}", "node", commands, capacity="1M", node_local=True)
    shared = Pool(project, default=True)
    project.write("source", "data\n")
    project.workflow("""
        wf.rule("copy", input="source", output="a/{n}", scratch="1M", pool="node", time="1m",
                shell="echo {wildcards.n} >> $SERVER/ran; cp {input} {output}; "
                      "echo $SLURMD_NODENAME $(realpath {output}) >> {output}; "
                      "ls $JOBYARD_SCRATCH/../.. | grep -c job- >> {output}")
        wf.job("join", input=expand("a/{n}", n=range(4)), output="all", scratch="1M", time="1m",
               shell="cat {input} > {output}")
    """)
    run = project.start(*site, "-o", "account=lab", "--wait")
    until(lambda: "held copy[n=0]" in run.text, PATIENCE)
    held = until(lambda: (job := project.jobs()["copy[n=0]"])["state"] == "held" and job, PATIENCE)
    assert "no room" in held["reason"] and not (project / "a/0").exists()
    project.write("mended")
    project.jobyard("release", "copy[n=0]")
    run.finish(seconds=PATIENCE)
    assert sorted(project.lines("ran")) == list("0123")
    assert project.jobs()["copy[n=0]"]["node"] == held["node"]
    lines = project.lines("all")
    assert lines[::3] == ["data"] * 4 and lines[2::3] == ["1"] * 4  # one at a time on each node
    for node, path in map(str.split, lines[1::3]):
        assert path.startswith(f"{tmp_path}/on-{node}/job-")
    until(lambda: all(os.listdir(pool) == [FOLDER] for pool in tmp_path.glob("on-*")))
    (row,) = project.json("buffer", "usage", "--pool", "fast")["usage"]
    assert row["account"] == "lab" and shared.is_empty()
    (row,) = project.json("buffer", "usage", "--pool", "node")["usage"]
    assert row["account"] == "lab" and row["byte_hours"] > 0
