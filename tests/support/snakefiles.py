"""Run `snakemake` and `jobyard` in processes forked from one that has imported both."""

import os
import re
from functools import partial

from support.forks import Forks
from support.project import complete, until

_FORKS = Forks("jobyard.formats.snakemake.warm", "jobyard.cli.run", "jobyard.control.run")


def forked(program, folder, *arguments, env=None, seconds=200):
    environment = {**(env or os.environ), "PWD": folder}
    argv = [program, *map(str, arguments)]
    return complete(partial(_FORKS.start, argv, cwd=folder, env=environment), seconds=seconds)


def assert_idle(reply):
    assert reply.status == 0 and re.search("Nothing to (be done|do)", reply.text), reply.text


def survives_being_killed(project, *site, seconds=120):
    """The controller dies while a shell job, a `run:` job and a half-written checkpoint run."""
    wait = "echo {rule} >> bodies; until [ -e go ]; do sleep 0.2; done"
    project.write(
        "Snakefile",
        f"""
def parts(wildcards):
    return expand("work/{{i}}", i=os.listdir(checkpoints.split.get().output[0] + "/all"))
rule all:
    input: parts, "plain", "python"
rule first:
    output: temp("first")
    shell: "echo first >> bodies; touch {{output}}"
rule plain:
    input: "first"
    output: "plain"
    shell: "echo half > {{output}}; {wait}; echo whole >> {{output}}"
rule python:
    output: "python"
    run:
        shell("{wait}; echo $JOBYARD_JOB > {{output}}")
checkpoint split:
    output: directory("parts")
    shell: "mkdir -p parts/all; touch parts/all/1; {wait}; touch parts/all/2"
rule work:
    output: "work/{{i}}"
    shell: "echo {{output}} | tee -a bodies > {{output}}"
""",
    )
    run = project.start(*site)
    until(lambda: len(project.lines("bodies")) == 4, seconds)
    run.kill()
    run = project.start(*site)
    until(lambda: "to run" in run.text, seconds)
    run.kill()
    project.write("go")
    project.start(*site).finish(seconds=seconds)
    ran = ["first", "plain", "python", "split", "work/1", "work/2"]
    assert sorted(project.lines("bodies")) == ran
    assert project.lines("plain") == ["half", "whole"] and project.lines("python") == ["python"]
    assert not (project / "first").exists()
    assert_idle(forked("snakemake", project.path, "--cores=1"))
