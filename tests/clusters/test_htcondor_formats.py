"""Submit and DAG files give the same files and the same verdict as under HTCondor itself."""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.htcondor_cases import CASES, assert_as_here, results, run_case
from support.project import Project, until
from support.site_runs import on

_ROOM = 40  # jobs in the queue; the pool allows 60, and DAGMan is slow to try again


def condor(*words, **options):
    return subprocess.run(words, capture_output=True, text=True, timeout=120, **options)


def ads(command, constraint):
    wanted = "Case,JobStatus,ExitCode,PeriodicRelease,Tag,Requirements,RequestDisk"
    reply = condor(command, "-constraint", constraint, "-json", "-attributes", wanted)
    assert reply.returncode == 0, reply.stderr
    return json.loads(reply.stdout or "[]")


def submit(case, folder):
    case.write(folder)
    tool = "condor_submit_dag" if case.main.endswith(".dag") else "condor_submit"
    label = "-append", f'+Case = "{case.name}"'
    environment = os.environ | case.environment(folder)

    def unless_full():
        reply = condor(tool, *label, case.main, cwd=folder, env=environment)
        return "MAX_JOBS" not in reply.stderr and reply

    return until(unless_full, 200, 0.5).returncode == 0


def is_at_rest(ad):
    return ad["JobStatus"] == 5 and not ad.get("PeriodicRelease")


@pytest.mark.exclusive
@pytest.mark.timeout(600)
def test_every_case_ends_as_under_htcondor(tmp_path):
    def under_jobyard(case):
        (tmp_path / case.name).mkdir()
        project = Project(tmp_path / case.name)
        return run_case(case, project).status == 0, results(project.path)

    labelled, accepted = "Case =!= undefined", {}
    try:
        for case in sorted(CASES.values(), key=lambda case: not case.main.endswith(".dag")):
            until(lambda: len(condor("condor_q", "-af", "ProcId").stdout.split()) < _ROOM, 200, 0.5)
            accepted[case.name] = submit(case, tmp_path / "real" / case.name)
        with ThreadPoolExecutor(3) as threads:
            ours = dict(zip(CASES, threads.map(under_jobyard, CASES.values()), strict=True))
        until(lambda: all(map(is_at_rest, ads("condor_q", labelled))), 200, 1)
        ended = ads("condor_q", labelled) + ads("condor_history", labelled)
    finally:
        condor("condor_rm", "-constraint", labelled)
    until(lambda: not ads("condor_q", labelled), pause=0.5)
    failed = {ad["Case"] for ad in ended if (ad["JobStatus"], ad.get("ExitCode")) != (4, 0)}
    assert {ad["Case"] for ad in ended} == {name for name in CASES if accepted[name]}
    real = {
        name: (accepted[name] and name not in failed, results(tmp_path / "real" / name))
        for name in CASES
    }
    for name in CASES:
        assert (name, ours[name]) == (name, real[name])
    assert {name: real[name][0] for name in CASES} == {n: c.succeeds for n, c in CASES.items()}


@pytest.mark.parametrize(
    ("name", "options", "pilots"),
    [
        ("new_files_return", {"python": "none"}, "off"),
        ("queue_folders", {}, "1"),
        ("written_at_run_time", {}, "off"),
        ("one_fails", {"transfer_files": "false"}, "off"),
    ],
)
def test_on_the_pool_as_on_this_machine(project, name, options, pilots):
    assert_as_here(name, project, *on("htcondor", poll=5, **options), "--pilots", pilots)


def test_other_commands_reach_the_pool(project, tmp_path):
    tag = f"{os.getpid()}-{time.time()}"
    (tmp_path / "outside").write_text("carried\n")
    project.write(
        "job.sub",
        f"""
        executable = /bin/sh
        arguments = "-c 'cat outside; grep ^Machine.= $(DOLLAR)_CONDOR_MACHINE_AD'"
        transfer_input_files = ../outside
        output = ../$(site).out
        requirements = GLIDEIN_ResourceName == "$(site)"
        request_disk = 2MB
        +Tag = "{tag} $(DOLLAR)(x)"
        queue site in SiteA SiteC
        """,
    )
    assert "ignored" not in project.run("job.sub", *on("htcondor", poll=5)).text
    for site in "SiteA", "SiteC":
        expected = f'carried\nMachine = "{site.lower()}.test"\n'
        assert (tmp_path / f"{site}.out").read_text() == expected
    found = until(lambda: ads("condor_history", f'Tag == "{tag} $(x)"'), pause=1)
    assert found[0]["RequestDisk"] == 2048
