"""examples/variants on real reads, on a real Slurm whose nodes share a network file system."""

import contextlib
import shutil

import pytest
from support.examples import EXAMPLES, real_data, require_tools, variants
from support.pilot_runs import journals
from support.project import Project, until

pytestmark = [pytest.mark.sharedfs, pytest.mark.timeout(900)]

WORKFLOW = EXAMPLES / "variants/workflow.py"
JOBS = ["call", "index", "map[sample=a.chr21]", "map[sample=b.chr21]"]
PATIENCE = 600


@pytest.mark.parametrize("flags", [[], ["--pilots", "off"]], ids=["pilots", "direct"])
def test_two_kills_of_the_controller_repeat_no_job_and_change_no_variant(project, tmp_path, flags):
    require_tools("bwa", "samtools", "bcftools")
    data = shutil.copytree(real_data("chr21"), project.path.parent / "reads")
    command = WORKFLOW, "--set", f"data={data}"
    with contextlib.closing(Project(tmp_path)) as local:
        local.run(*command, seconds=PATIENCE)
        expected = variants(local.lines("calls.vcf"))
    assert len(expected) > 10

    # Each job calls one of these once. A gate holds it, so that the kills find it unfinished.
    for tool in "bwa", "bcftools":
        (script := tmp_path / "bin" / tool).parent.mkdir(exist_ok=True)
        script.write_text(
            f"#!/bin/sh\ncase $1 in index | mem | call)\n"
            f'    echo "$JOBYARD_JOB" >>{tmp_path}/starts\n'
            f"    until [ -e {tmp_path}/$1.go ]; do sleep 0.2; done\nesac\n"
            f'exec {shutil.which(tool)} "$@"\n'
        )
        script.chmod(0o755)
    project.env["PATH"] = f"{tmp_path / 'bin'}:{project.env['PATH']}"
    (starts := tmp_path / "starts").touch()
    command = *command, "--on", "slurm", *flags

    run = project.start(*command)
    until(lambda: "index" in starts.read_text(), PATIENCE)
    run.kill()
    (tmp_path / "index.go").touch()  # it ends with no controller
    until((project / "reference/genome.fa.fai").exists, PATIENCE)

    run = project.start(*command)
    until(lambda: "map" in starts.read_text(), PATIENCE)
    run.kill()
    run = project.start(*command)
    until(lambda: "adopted" in run.text.lower(), PATIENCE)  # it ends under the next
    (tmp_path / "mem.go").touch()
    (tmp_path / "call.go").touch()
    run.finish(seconds=PATIENCE)

    assert variants(project.lines("calls.vcf")) == expected
    assert "Nothing to do" in project.run(*command).stdout
    assert sorted(starts.read_text().splitlines()) == JOBS
    ended = sorted((one["job"], one["cause"]) for one in project.history())
    assert ended == [(job, "success") for job in JOBS]
    assert bool(journals(project)) == (not flags)
