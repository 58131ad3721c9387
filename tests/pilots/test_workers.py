"""Pilots that are started by hand, which needs no scheduler."""

import os
import shutil
import signal
import time

import psutil
import pytest
from support.faults import frozen
from support.pilot_runs import (
    assert_each_ran_once,
    journals,
    offers,
    pid_of,
    short_jobs,
    with_pilots,
)
from support.project import until
from support.site_runs import await_events, causes, gated, ran_once

SITE = with_pilots("workers")


def begin(project, *arguments):
    run = project.start(*SITE, *arguments)
    until(lambda: "Waiting for workers" in run.text)
    return run


def join(project, *arguments):
    before = len(journals(project))
    worker = project.start(*arguments, command="worker")
    until(lambda: len(journals(project)) > before)
    return worker


def test_the_same_pilots_serve_four_controllers_and_every_body_runs_once(project):
    short_jobs(project, 400, pause=0.02)
    run = begin(project)
    workers = [join(project, "-j", 2) for _ in range(2)]
    for reached in 40, 140, 240:
        until(lambda: len(project.lines("bodies")) >= reached)  # noqa: B023
        run.kill()
        run = project.start(*SITE)
    run.finish()
    assert_each_ran_once(project, 400)
    assert len(journals(project)) == 2
    for worker in workers:
        worker.finish()
    assert not (project / ".jobyard/contact.json").exists()


def test_pilots_find_a_controller_that_listens_on_another_port(project):
    project.workflow(f"""
        wf.job("first", shell={gated(project, "first")!r})
        wf.job("second", shell="true", after=["first"])
    """)
    run = begin(project)
    worker = join(project)
    await_events(project, "start first")
    assert (project / ".jobyard/contact.json").stat().st_mode & 0o777 == 0o600
    run.kill()
    run = project.start(*with_pilots("workers", listen="127.0.0.3"))
    until(lambda: any(c.status == "ESTABLISHED" for c in psutil.Process(run.pid).net_connections()))
    project.write("first.go")
    run.finish()
    worker.finish()
    assert ran_once(project, "first")


def test_a_frozen_pilots_job_is_not_started_elsewhere(project):
    project.workflow(f"""
        wf.job("frozen", shell={gated(project, "frozen")!r}, priority=1)
        for n in range(5):
            wf.job(f"other{{n}}", shell="true")
    """)
    run = begin(project, "-o", "poll=0.2")
    first = join(project, "-j", 1)
    await_events(project, "start frozen")
    with frozen(first.pid):
        join(project, "-j", 1)
        until(lambda: list(project.states().values()).count("done") == 5)
        assert project.states()["frozen"] == "running"
        project.write("frozen.go")
    run.finish()
    assert ran_once(project, "frozen")


def test_a_dead_pilots_job_reruns_elsewhere_and_spends_no_retry(project):
    project.workflow(f"""
        wf.job("done", shell="echo ran >> done")
        wf.job("lost", shell={gated(project, "lost")!r}, after=["done"])
    """)
    run = begin(project)
    join(project)
    await_events(project, "start lost")
    os.kill(pid_of(offers(project)[0]), signal.SIGKILL)
    join(project)
    await_events(project, "start lost", "start lost")
    project.write("lost.go")
    run.finish()
    assert causes(project, "lost") == ["node_lost", "success"]
    assert (project.lines("done"), project.lines("events").count("end lost")) == (["ran"], 1)


def test_jobs_that_wait_behind_a_long_one_are_taken_back_for_an_idle_pilot(project):
    commands = [f"true {n}" for n in range(300)]
    commands[40] = gated(project, "long")
    project.write("commands.txt", "\n".join(commands))
    run = begin(project, "commands.txt")
    join(project, "-j", 1)
    await_events(project, "start long")
    until(lambda: "queued" in project.states().values())
    join(project, "-j", 1)
    until(lambda: list(project.states().values()).count("done") == 299)
    project.write("long.go")
    run.finish()
    assert {job["attempts"] for job in project.jobs().values()} == {1}


def test_jobs_share_a_pilot_within_its_memory_gpus_and_the_runs_named_resources(project):
    project.workflow("""
        def alone(name):
            return f"mkdir {name}; sleep 0.1; rmdir {name}"
        for n in range(4):
            wf.job(f"big{n}", shell=alone("big"), memory="600M")
            wf.job(f"db{n}", shell=alone("db"), resources={"db": 1})
            note = "; echo $CUDA_VISIBLE_DEVICES >> gpus"
            wf.job(f"gpu{n}", shell=alone("gpu$CUDA_VISIBLE_DEVICES") + note, gpus=1)
    """)
    run = begin(project, "--resource", "db=1")
    join(project, "-j", 2, "--memory", "100M")
    project.env["CUDA_VISIBLE_DEVICES"] = "3,5"
    join(project, "-j", 6, "--memory", "1G")
    run.finish()
    assert set(project.lines("gpus")) == {"3", "5"}


def test_a_pilot_that_sees_no_files_gets_them_through_the_channel(project, tmp_path):
    project.write("in put/é.txt", "carried")
    project.workflow("""
        wf.job("copy", input="in put/é.txt", output=directory("made"),
               shell="pwd; mkdir made; cp {input} made/copy")
    """)
    run = begin(project)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    shutil.copy(project / ".jobyard/contact.json", elsewhere)
    worker = project.start("-C", elsewhere, "--contact", "contact.json", command="worker")
    run.finish()
    worker.finish()
    assert project.read("made/copy") == "carried"
    assert project.jobyard("logs", "copy").stdout.startswith(str(elsewhere))
    assert os.listdir(elsewhere) == ["contact.json"]


def test_an_abandoned_pilot_finishes_its_job_and_leaves_its_receipt(project):
    project.workflow(f"wf.job('only', shell={gated(project, 'only')!r})")
    run = begin(project, "-o", "poll=1")
    worker = join(project, "--wait", "5s")
    await_events(project, "start only")
    run.kill()
    project.write("only.go")
    worker.finish()
    project.run(*SITE)
    assert ran_once(project, "only")


def test_workers_may_come_and_go_before_the_run_starts(project):
    project.workflow(f"wf.job('only', shell={gated(project, 'only')!r})")
    begin(project).kill()
    project.jobyard("worker", "--wait", "0.001s")
    early = join(project)
    run = project.start(*SITE, "-o", "poll=0.2")
    until(lambda: project.lines("events"), 20)
    early.kill()
    until(lambda: "Waiting for workers" in run.text, 20)
    project.write("only.go")
    join(project)
    run.finish()
    assert causes(project) == ["node_lost", "success"]


def test_a_pilot_that_is_leaving_is_not_sent_the_same_job_again_and_again(project):
    stubborn = f"trap 'touch told' TERM; set +e; {gated(project, 'stubborn')}"
    project.workflow(f"""
        wf.job("stubborn", shell={stubborn!r})
        wf.job("gate", shell={gated(project, "gate")!r}, local=True)
        wf.job("late", shell="true", after=["gate"])
    """)
    run = begin(project)
    leaving = join(project, "-j", 2)
    await_events(project, "start stubborn")
    leaving.signal(signal.SIGTERM)
    until((project / "told").exists)
    project.write("gate.go")
    join(project, "-j", 1)
    until(lambda: project.states()["late"] == "done")
    project.write("stubborn.go")
    run.finish()
    entries = [entry for each in journals(project).values() for entry in each]
    assert sum(entry["type"] == "returned" for entry in entries) <= 1


def test_an_allocation_that_can_run_nothing_more_is_not_waited_out(project):
    project.env |= {"SLURM_JOB_ID": "1", "SLURM_CPUS_ON_NODE": "1", "SLURMD_NODENAME": "here"}
    project.env["SLURM_JOB_END_TIME"] = str(int(time.time()) + 3600)
    project.workflow("""
        wf.job("wide", shell="true", cores=2)
        wf.job("narrow", shell="true")
    """)
    reply = project.run(*with_pilots("allocation", pilot_idle="1s"), expect=1, seconds=60)
    assert "No worker has the room or time for wide" in reply.stderr
    assert project.states() == {"wide": "waiting", "narrow": "done"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["worker"], "nothing has run in"),
        (["worker", "--time", "soon"], "'soon' is not a duration"),
        (["run", "--on", "slurm", "--pilots", "many"], "Give auto, off or a number"),
        (["run", "--on", "workers", "--pilots", "off"], "has only pilots"),
        (["run", "--on", "allocation"], "not running inside an allocation"),
    ],
)
def test_bad_usage(project, arguments, words):
    project.workflow('wf.job("only", shell="true")')
    assert words in project.jobyard(*arguments, expect=2).stderr
