"""Submit and DAG files give the same files and the same verdict as under HTCondor itself."""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.htcondor_cases import CASES, assert_as_here, results, run_case
from support.project import Project, until
from support.site_runs import PATIENCE, on

_ROOM = 40  # jobs in the queue; the pool allows 60, and DAGMan is slow to try again
# To save time: these differ only in what the controller does, which is the same for every site.
_ONLY_HERE = (
    *("functions", "conditions", "queue_in", "queue_from", "several_queues", "windows_script"),
    *("local_universe", "retries_end", "on_exit_remove", "hold_and_release", "deferral"),
)
_ON_THE_POOL = [
    name for name, case in CASES.items() if ".sub" in case.main and name not in _ONLY_HERE
]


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
    """Each is run by HTCondor and by Jobyard here, and most submit files on the pool too."""

    def under_jobyard(run):
        name, site = run
        (root := tmp_path / site / name).mkdir(parents=True)
        project = Project(root)
        reply = run_case(CASES[name], project, *(on(site, poll=2) if site != "local" else ()))
        return reply.status, results(project.path)

    runs = [(name, "htcondor") for name in _ON_THE_POOL] + [(name, "local") for name in CASES]
    labelled, accepted = "Case =!= undefined", {}
    try:
        for case in sorted(CASES.values(), key=lambda case: not case.main.endswith(".dag")):
            until(lambda: len(condor("condor_q", "-af", "ProcId").stdout.split()) < _ROOM, 200, 0.5)
            accepted[case.name] = submit(case, tmp_path / "real" / case.name)
        with ThreadPoolExecutor(6) as threads:
            ours = dict(zip(runs, threads.map(under_jobyard, runs), strict=True))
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
    differences = {}
    for (name, site), (status, files) in ours.items():
        if CASES[name].needs_htcondor and site == "local":
            agrees = status == 2 and files.keys() == CASES[name].files.keys()
        else:
            agrees = (status == 0, files) == real[name]
        if not agrees:
            differences[name, site] = status, real[name][0], files.items() ^ real[name][1].items()
    assert not differences, str(differences)
    assert {name: real[name][0] for name in CASES} == {n: c.succeeds for n, c in CASES.items()}


@pytest.mark.parametrize(
    ("name", "options", "pilots"),
    [
        ("new_files_return", {"python": "none"}, "off"),
        ("queue_folders", {}, "1"),
        ("written_at_run_time", {}, "off"),
        ("one_fails", {"transfer_files": "false"}, "off"),
        ("checkpoint_files", {"python": "none"}, "off"),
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
    assert "warning" not in project.run("job.sub", *on("htcondor", poll=5)).text
    for site in "SiteA", "SiteC":
        expected = f'carried\nMachine = "{site.lower()}.test"\n'
        assert (tmp_path / f"{site}.out").read_text() == expected
    found = until(lambda: ads("condor_history", f'Tag == "{tag} $(x)"'), pause=1)
    assert found[0]["RequestDisk"] == 2048


def test_urls_are_transferred_for_a_job_that_shares_our_files(project):
    site = on("htcondor", poll=2, transfer_files="false")
    reply = run_case(CASES["transfer_plugin"], project, *site)
    assert reply.status == 0, reply.text
    assert (project.read("vault/joined"), project.read("note")) == ("big\nsmall\n", "done\n")
    assert "Nothing to do" in project.run("job.sub", *site).text


@pytest.mark.parametrize("transfer_files", ["true", "false"])
@pytest.mark.parametrize(
    ("commands", "saving", "seen"),
    [
        ("checkpoint_exit_code = 85", "[ $n = 2 ] || exit 85", ["0", "1", "2", "2"]),
        (
            "when_to_transfer_output = ON_EXIT_OR_EVICT\nkill_sig = SIGUSR2",
            "trap 'echo 5 > count; exit 0' USR2",
            ["0", "5"],
        ),
    ],
    ids=["on exit", "on eviction"],
)
def test_a_checkpoint_survives_an_eviction(project, transfer_files, commands, saving, seen):
    tag = f"{os.getpid()}-{time.time()}"
    project.write(
        "step.sh",
        f"""#!/bin/sh
        n=$(cat count 2>/dev/null || echo 0); echo $n | tee -a "$1/seen"
        [ ! -e "$1/waiting" ] || exit 0
        echo $((n + 1)) > count
        {saving}
        touch "$1/waiting"
        while :; do sleep 0.1; done
        """,
    )
    project.write(
        "job.sub",
        f'executable = step.sh\narguments = {project.path}\noutput = out\n+Tag = "{tag}"\n'
        f"should_transfer_files = YES\n{commands}\nqueue",
    )
    run = project.start("job.sub", *on("htcondor", poll=2, transfer_files=transfer_files))
    until((project / "waiting").exists, PATIENCE)
    assert condor("condor_vacate_job", "-constraint", f'Tag == "{tag}"').returncode == 0
    run.finish()
    assert project.lines("seen") == seen
    assert project.lines("out") == list(dict.fromkeys(seen))
    assert project.read("count") == f"{seen[-1]}\n"


def test_a_stream_is_seen_while_the_job_runs(project):
    project.write(
        "job.sub",
        f"""
        shell = echo early; until test -e {project.path}/go; do sleep 0.1; done; echo late
        output = new/out
        stream_output = true
        queue
        """,
    )
    run = project.start("job.sub", *on("htcondor", poll=2))
    until(lambda: project.lines("new/out") == ["early"], PATIENCE)
    project.write("go")
    run.finish()
    assert project.lines("new/out") == ["early", "late"]
